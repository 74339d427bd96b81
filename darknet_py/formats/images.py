"""Image files, as upright [height][width][channel] bytes in RGB order."""

import functools
import io
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from darknet_py.formats.paths import files_under
from darknet_py.formats.text import read_bytes
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import SIGNATURE

MOST_PIXELS, LONGEST_SIDE = 1 << 30, 1 << 20  # OpenCV's limits
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".dib", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".gif", ".jp2", ".avif"),
}
_COMPANIONS = {
    *(".txt", ".xml", ".json", ".csv", ".md", ".yaml", ".yml", ".db", ".ini", ".flo", ".cache", ".labels"),
    *(".cfg", ".data", ".names", ".weights", ""),
}
_ORIENTATION = 0x0112  # EXIF's tag
_JPEG_END = b"\xff\xd9"
_remark_once = functools.cache(remark)


class Header(NamedTuple):
    """Of the pixels as they are stored."""

    width: int
    height: int
    orientation: int  # EXIF's, from 1 (upright) to 8

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def read_header(content: bytes) -> Header | None:
    """Without decoding. Pillow's own `open` would refuse sizes that are within our limit."""
    from PIL import Image

    Image.init()
    for opener, accepts in Image.OPEN.values():
        if accepts and accepts(content[:16]) is True:
            try:
                image = opener(io.BytesIO(content), "")
                if image.format == "TIFF":  # Pillow gives its upright size
                    tags = image.getexif()
                    return Header(tags[256], tags[257], _orientation(tags.get(_ORIENTATION)))
                if image.format == "PNG" and b"eXIf" in content:  # it may follow the pixels
                    image.load()
                return Header(*image.size, _exif_orientation(image.info.get("exif", b"")))
            except (OSError, SyntaxError, ValueError, LookupError, struct.error, Image.DecompressionBombError):
                return None
    return None


def _orientation(value: object) -> int:
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _exif_orientation(block: bytes) -> int:
    from PIL import Image

    try:
        (tags := Image.Exif()).load(block)
        return _orientation(tags.get(_ORIENTATION))
    except (SyntaxError, struct.error):
        return 1


def _upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """The turn is a transposition from 5 up, and then mirrors."""
    image = image.swapaxes(0, 1) if orientation > 4 else image
    return np.ascontiguousarray(
        image[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    )


def upright_points(points: np.ndarray, orientation: int) -> np.ndarray:
    """The same for [...][x, y] in fractions of the stored image."""
    points = points[..., ::-1] if orientation > 4 else points
    return np.where([orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)], 1 - points, points)


def read_image(path: Path, channels: int = 3) -> np.ndarray:
    content, lacks_memory = b"", False
    try:
        image = _decode(content := read_bytes(path), path)
    except (cv2.error, MemoryError) as error:
        image, lacks_memory = None, isinstance(error, MemoryError) or "alloc" in str(error)
    if image is None:
        raise DarknetError(f"{path}: {_why_unreadable(content, lacks_memory)}")
    return with_channels(image, channels)


def _decode(content: bytes, path: Path) -> np.ndarray | None:
    encoded = np.frombuffer(content, np.uint8)
    if content.startswith(b"\xff\xd8"):  # JPEG has neither alpha nor 16 bits
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
        if image is None and _lacks_only_its_end(content := content.removesuffix(_JPEG_END[:1])):
            return cv2.imdecode(np.frombuffer(content + _JPEG_END, np.uint8), cv2.IMREAD_COLOR_RGB)
        return image
    image, kinds, metadata = cv2.imdecodeWithMetadata(encoded, flags=cv2.IMREAD_UNCHANGED)
    if image is None:
        return None
    if image.dtype != np.uint8:
        image = as_bytes(np.atleast_3d(image), path)
    conversions = {1: cv2.COLOR_GRAY2RGB, 3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}
    image = np.atleast_3d(image)
    image = image[..., [0, 0, 0, 1]] if image.shape[2] == 2 else cv2.cvtColor(image, conversions[image.shape[2]])
    image = without_alpha(image) if image.shape[2] == 4 else image
    exif = [
        block.tobytes()
        for kind, block in zip(np.ravel(kinds), metadata, strict=False)
        if kind == cv2.IMAGE_METADATA_EXIF
    ]
    return _upright(image, _exif_orientation(exif[0])) if exif else image


def _lacks_only_its_end(jpeg: bytes) -> bool:
    """Some cameras leave the end marker out. If no pixel is missing, nothing that follows the data changes one."""
    from PIL.JpegImagePlugin import JpegImageFile  # unlike OpenCV's decoder, it does not print about the noise

    noise = b"".join(b"\x55" * 32 + bytes([0xFF, restart]) for restart in (*range(0xD0, 0xD8), 0xD0))
    try:
        plain, noisy = (JpegImageFile(io.BytesIO(jpeg + tail + _JPEG_END)) for tail in (b"", noise))
        return plain.width * plain.height <= MOST_PIXELS and plain.tobytes() == noisy.tobytes()
    except (OSError, SyntaxError, ValueError):
        return False


def as_bytes(image: np.ndarray, path: Path | str) -> np.ndarray:
    """A camera's 10, 12 or 14 bits are often stored in 16 as they are, and would be read as black."""
    if image.dtype.kind == "f" and 0 <= image.min() <= image.max() <= 1:
        return np.asarray(image * 255 + 0.5, np.uint8)
    if image.dtype != np.uint16:
        raise DarknetError(f"{path}: holds {image.dtype} values of no known range. Convert it to 8 or 16 bits.")
    colours = image[..., : 3 if image.shape[2] > 2 else 1]
    bits = next((bits for bits in (8, 10, 12, 14) if colours.max() < 1 << bits), 16)
    result = (image >> 8).astype(np.uint8)
    if bits < 16 and (colours % 257).any() and (colours % 256).any():  # else it is a dark picture, widened from 8 bits
        _remark_once(f"16-bit images with no value above {(1 << bits) - 1} are read as {bits}-bit.")
        result[..., : colours.shape[2]] = colours >> (bits - 8)
    return result


def without_alpha(image: np.ndarray) -> np.ndarray:
    """From RGBA. Alpha is dropped as in Darknet, unless that hides the picture, as with black ink on hidden black."""
    colours, alpha = cv2.cvtColor(image, cv2.COLOR_RGBA2RGB), image[..., 3]
    clear = (alpha < 128).astype(np.uint8)
    if not clear.any() or alpha.min() == alpha.max():
        return colours
    ground, variation = cv2.meanStdDev(colours, mask=clear)
    like_ground = cv2.inRange(colours, ground - 16, ground + 16) > 0
    if variation.max() > 16 or alpha.sum(where=like_ground) < alpha.sum() / 4:
        return colours
    paper = 255 if ground.mean() < 128 else 0
    _remark_once(f"Images that show only through their transparency are laid on {'white' if paper else 'black'}.")
    opacity = alpha[..., None].astype(np.uint16)
    return np.asarray((colours * opacity + paper * (255 - opacity) + 127) // 255, np.uint8)


def _why_unreadable(content: bytes, lacks_memory: bool) -> str:
    size = ""
    if header := read_header(content):
        size = f"{header.width}x{header.height} "
        if header.width * header.height > MOST_PIXELS or max(header[:2]) > LONGEST_SIDE:
            return f"{size}is past the limit of 2^30 pixels, or 2^20 a side. Shrink it, or cut it into tiles."
        try:  # a decoder that is refused memory says only that it failed. Progressive JPEG takes this much
            np.empty((header.height, header.width, 9), np.uint8)
        except MemoryError:
            lacks_memory = True
    if lacks_memory:
        return f"not enough memory to decode this {size}image. Free some, use fewer --threads, or shrink the image."
    return "not an image that can be read. It may be cut short or damaged: replace or remove it."


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """An RGB image as it is, or as grey."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if channels == 1 else image


def check_picture_name(path: Path) -> Path:
    if not cv2.haveImageWriter(f"image{path.suffix}"):
        raise DarknetError(f"{path}: cannot write this kind of picture. End the name with .jpg or .png.")
    return path


def encode_image(path: Path, image: np.ndarray) -> bytes:
    try:
        done, content = cv2.imencode(check_picture_name(path).suffix, image[..., ::-1])
    except cv2.error:
        done = False
    if not done:
        raise DarknetError(f"{path}: this format cannot hold the {image.shape[1]}x{image.shape[0]} picture. Use .png.")
    return content.tobytes()


def signed(picture: bytes) -> bytes:
    """A PNG file gets a comment before its end. Readers of the other formats stop before what is added."""
    if not picture.startswith(b"\x89PNG"):
        return picture + SIGNATURE
    chunk = b"tEXtComment\0" + SIGNATURE
    return (
        picture[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + picture[-12:]
    )


def write_picture(path: Path, image: np.ndarray) -> None:
    """One that we drew."""
    storage.write_atomically(path, [signed(encode_image(path, image))])


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def strange_files(paths: Iterable[str]) -> list[str]:
    """Those that are neither images nor the usual company of images."""
    known = SUFFIXES | _COMPANIONS
    return [path for path in paths if suffix_of(path) not in known]


def images_under(folder: Path) -> list[Path]:
    """Sorted, at any depth."""
    found = [entry.path for entry in files_under(folder)]
    if strange := strange_files(found):
        some = f"{len(strange)} files, such as {min(strange)},"
        remark(f"{folder}: {some} are left out for their suffix. Convert any images.")
    return sorted(Path(path) for path in found if suffix_of(path) in SUFFIXES)
