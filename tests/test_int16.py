"""The CPU's default precision: close to float64, safe for any finite input, and repeatable."""

from pathlib import Path

import numpy as np
import pytest
import reference
from guards import guarded
from helpers import arrays_of, engine_from_text, network_of, randomise, run_cli
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import edit, make_project, train_words

import darknet_py
from darknet_py import Network
from darknet_py.backends.cpu import shortening
from darknet_py.engine import verification
from darknet_py.engine.verification import Case
from darknet_py.export.onnx_model import own_outputs
from darknet_py.formats.images import images_under, read_image
from darknet_py.jit.simd import INT16_LANES
from darknet_py.tasks.resizing import stretch

pytestmark = pytest.mark.skipif(not INT16_LANES, reason="needs an x86 processor")
# Each is large enough for all three passes to be rounded.
ROUNDED = [
    Case(3, 64, 19, 21, 70, 3, 1, 1, 1, 1),
    Case(5, 300, 13, 13, 140, 3, 1, 1, 1, 1),
    Case(2, 67, 27, 25, 64, 3, 1, 2, 2, 1),
    Case(3, 70, 43, 39, 130, 3, 2, 1, 1, 1),
    Case(1, 530, 9, 15, 255, 1, 1, 1, 0, 1),
    Case(2, 128, 5, 33, 128, 2, 1, 1, 1, 1),
    Case(2, 260, 9, 9, 132, 1, 1, 1, 0, 2),
]
WIDE = """[net] width=26 height=22 channels=64 [convolutional] filters=64 size=3 pad=1 activation=leaky
[convolutional] filters=80 size=3 stride=2 pad=1 activation=mish [convolutional] filters=64 size=1 activation=leaky"""


def errors(backend, case, arrays):
    """Of each pass, as a fraction of its norm."""
    pairs = zip(verification.compute(backend, case, *arrays), verification.reference(case, *arrays), strict=True)
    return np.array([np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs])


def noise(case):
    return [np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(case.shapes)]


@pytest.mark.parametrize("case", ROUNDED, ids=str)
def test_every_pass_is_rounded_and_more_exact_than_bf16(cpu16, monkeypatch, case):
    with guarded(monkeypatch):
        found = errors(cpu16, case, noise(case))
    assert found.min() > 2e-5 and found.max() < (2e-3 if case.size == 3 else 3e-4)  # bf16's is 2.3e-3


@pytest.mark.parametrize(("size", "stride", "dilation"), [(1, 2, 1), (2, 3, 1), (3, 2, 2)])
def test_pixels_that_a_stride_skips(cpu16, monkeypatch, size, stride, dilation):
    case = Case(2, 64, 18, 18, 70, size, stride, dilation, 0, 1)
    with guarded(monkeypatch):
        assert errors(cpu16, case, noise(case)).max() < 3e-4


@settings(max_examples=20)
@given(data=st.data())
def test_any_geometry(cpu16, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    case = Case(
        draw(1, 3),
        draw(64, 140),
        draw(7, 30),
        draw(7, 30),
        draw(64, 140),
        draw(1, 3),
        draw(1, 2),
        draw(1, 2),
        draw(0, 2),
        1,
    )
    with pytest.MonkeyPatch.context() as patch, guarded(patch):
        assert errors(cpu16, case, noise(case)).max() < 2e-3


@pytest.mark.parametrize("case", ROUNDED[::4], ids=str)
@pytest.mark.parametrize("size", [1e-28, 1e-14, 1e19, 1e31])
def test_any_size_of_input(cpu16, case, size):
    x, weights, dy = noise(case)
    assert errors(cpu16, case, [x * np.float32(size), weights, dy]).max() < 2e-3


@pytest.mark.parametrize("case", ROUNDED[::4], ids=str)
@pytest.mark.parametrize("kind", ["equal", "one huge"])
def test_the_largest_sums_and_values_do_not_overflow(cpu16, case, kind):
    arrays = [np.full(shape, -3, np.float32) for shape in case.shapes]
    for array in arrays if kind == "one huge" else ():
        array[0, 0] = 1e6
    assert errors(cpu16, case, arrays).max() < 2e-3


@pytest.mark.parametrize("case", ROUNDED[::4], ids=str)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("which", range(3))
def test_nan_and_infinity_come_through(cpu16, case, fault, which):
    arrays = noise(case)
    arrays[which][0, 5, 0, 0] = fault
    with np.errstate(invalid="ignore"):
        pairs = zip(verification.compute(cpu16, case, *arrays), verification.reference(case, *arrays), strict=True)
        assert [np.isfinite(found).all() == np.isfinite(expected).all() for found, expected in pairs] == [True] * 3


@pytest.mark.parametrize("gain", [1, 1e-20, 1e20])
@pytest.mark.parametrize(("channels", "filters", "side"), [(256, 256, 7), (301, 235, 13), (1000, 70, 4)])
def test_many_weights_on_a_small_map(cpu16, monkeypatch, channels, filters, side, gain):
    text = f"[net] width={side} height={side} channels={channels} "
    text += f"[convolutional] filters={filters} size=3 pad=1 activation=linear"
    x = np.random.default_rng(0).standard_normal((6, channels, side, side), np.float32)
    with guarded(monkeypatch):
        engine = engine_from_text(cpu16, text)
        engine.values.write(0, engine.read_values() * np.float32(gain))
        together, alone = (network_of(engine).forward(images)[0] for images in (x, x[4:5]))
    expected = reference.forward(text, arrays_of(engine), x, training=False)
    assert 2e-5 < np.linalg.norm(together - expected) / np.linalg.norm(expected) < 2e-3
    assert np.array_equal(together[4:5], alone)


@pytest.mark.parametrize("sides", [(22, 26), (16, 16), (8, 8), (3, 5), (64, 80)], ids=str)
def test_an_image_does_not_depend_on_its_batch(cpu16, sides):
    network = network_of(randomise(engine_from_text(cpu16, WIDE)))
    x = (
        np.random.default_rng(0).random((5, 64, *sides), np.float32)
        * np.float32([1e6, 1, 1e-6, 1, np.nan])[:, None, None, None]
    )
    assert np.array_equal(network.forward(x)[2][1], network.forward(x[1:2])[2][0])


@pytest.mark.parametrize("name", ["tiny-darknet/tiny", "yolo-fastest/yolo-fastest-1.1-xl"])
def test_published_weights_keep_their_scores(shared, name):
    exact, rounded = (
        Network.load(shared / f"models/{name}.cfg", shared / f"models/{name}.weights", "cpu", precision=precision)
        for precision in ("fp32", "int16")
    )
    photos = images_under(shared / "data/coco-sample/images")
    x = np.stack([stretch(read_image(photo), *exact.size) for photo in photos]).transpose(0, 3, 1, 2)
    assert 0 < np.abs(own_outputs(exact._task, x)[-1] - own_outputs(rounded._task, x)[-1]).max() < 0.005


@pytest.mark.parametrize("precision", ["int16", "fp32"])
def test_a_run_resumes_exactly_in_its_own_precision(here, monkeypatch, precision):
    monkeypatch.setattr(shortening, "FEWEST_FLOATS", 0)
    make_project("classifier")
    (
        edit("net.cfg", "filters=12", "filters=64"),
        edit("net.cfg", "filters=16", "filters=64"),
        edit("net.cfg", "subdivisions=2", "subdivisions=1"),
    )
    edit("net.cfg", "width=32\nheight=32", "width=64\nheight=64")
    for own in ("int16", "fp32"):
        run_cli(*train_words("--seed", 1, "--precision", own, "--backup", own))
    darknet_py.train("net.cfg", data="net.data", seed=1, precision=precision, callback=lambda p: p.iteration < 2)
    assert "exactly as it stopped" in run_cli(*train_words("backup/net_last.weights")).stderr
    same = [
        Path("backup/net_final.weights").read_bytes() == Path(own, "net_final.weights").read_bytes()
        for own in ("int16", "fp32")
    ]
    assert same == [precision == "int16", precision == "fp32"]
