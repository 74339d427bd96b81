"""Pictures that are huge, deep, transparent or turned, and folders that lead back into themselves."""

import struct
import tracemalloc
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import run_cli
from PIL import Image, ImageOps
from projects import make_project, train_words

from darknet_py import DarknetError, Network
from darknet_py.formats import images
from darknet_py.formats.images import images_under, read_header, read_image
from darknet_py.tasks.task import FITS

pytestmark = pytest.mark.usefixtures("here")
PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_cameras_bits_in_a_16_bit_file(bits, suffix):
    cv2.imwrite(f"a{suffix}", PIXELS[..., ::-1].astype(np.uint16) << (bits - 8) | (bits > 8))
    assert np.array_equal(read_image(Path(f"a{suffix}")), PIXELS)


def test_a_dark_picture_widened_to_16_bits_stays_dark():
    cv2.imwrite("a.png", (PIXELS[..., ::-1] // 32).astype(np.uint16) * 257)
    assert np.array_equal(read_image(Path("a.png")), PIXELS // 32)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_ground_shows(mode, ink):
    drawing = np.full((12, 20, 4), (ink, ink, ink, 0), np.uint8)
    drawing[3:6, :, 3] = 255
    Image.fromarray(drawing).convert(mode).save("a.png")
    assert np.array_equal(read_image(Path("a.png"))[..., 0], np.where(drawing[..., 3], ink, 255 - ink))


def test_a_photo_with_alpha_is_read_as_in_darknet():
    Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0]])).save("a.png")
    assert np.array_equal(read_image(Path("a.png")), PIXELS)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_exif_turns_agree_with_pillow(orientation, suffix):
    (tags := Image.Exif())[0x0112] = orientation
    Image.fromarray(PIXELS).save(path := Path(f"a{suffix}"), exif=tags, lossless=True, subsampling=0)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)), int)
    assert np.abs(read_image(path) - expected).max() <= 3 and read_header(path.read_bytes()) == (20, 12, orientation)


def png_claiming(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + zlib.compress(bytes(99)), b"IEND")))


def test_a_limit_and_a_lack_of_memory_are_not_called_damage(monkeypatch):
    Path("a.png").write_bytes(png_claiming(40000, 40000))
    with pytest.raises(DarknetError, match="40000x40000 is past the limit"):
        read_image(Path("a.png"))
    Path("a.png").write_bytes(png_claiming(400, 400))
    with pytest.raises(DarknetError, match="damaged"):
        read_image(Path("a.png"))
    monkeypatch.setattr(images, "_decode", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(DarknetError, match="not enough memory to decode this 400x400"):
        read_image(Path("a.png"))


@pytest.mark.parametrize("fit", FITS)
def test_a_picture_of_over_2_gigabytes(fit):
    huge = np.zeros((28000, 28000, 3), np.uint8)  # pages that are never written take no memory
    huge[-900:, -900:] = 200
    small = FITS[fit](huge, 32, 32)
    assert small[-1, -1].min() > 0.7 * (255 if small.dtype == np.uint8 else 1) and not small[:16].any()


@pytest.mark.parametrize("kind", ["classifier", "detector"])
@pytest.mark.parametrize("shape", [(3, 40000), (40000, 3), (1, 1)])
def test_any_shape_trains(kind, shape):
    for image in make_project(kind, 3):
        cv2.imwrite(str(image), np.full((*shape, 3), 99, np.uint8))
    run_cli(*train_words("--max-batches", 1, "--set", "angle=10"))
    assert np.isfinite(np.fromfile("backup/net_final.weights", "<f4", offset=20)).all()


def test_many_large_photos_are_not_held_at_once():
    make_project("detector")
    cv2.imwrite("large.jpg", np.zeros((2000, 3000, 3), np.uint8))
    network = Network.load("net.cfg", "start.weights")
    network.detect("pictures/shot1.png")
    tracemalloc.start()
    assert len(network.detect(["large.jpg"] * 40)) == 40
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 18e6


def test_links_that_lead_back_add_nothing():
    expected = sorted(make_project("classifier"))
    for name, target in {"red/up": "..", "blue/top": "../..", "green/again": "../blue", "loop": "loop"}.items():
        Path("pictures", name).symlink_to(target)
    assert images_under(Path("pictures")) == expected
