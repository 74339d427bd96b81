"""The maps that a CPU keeps in 16 bits while training, against the float64 reference and against fp32."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from guards import guarded
from helpers import arrays_of, engine_from_file, engine_from_text, quickly, randomise, short_id
from test_layers import check_against_reference, random_layers
from test_slices import counts, leaky_block  # noqa: F401

from darknet_py.backends.cpu import shortening, slicing
from darknet_py.engine.diagnosis import find_non_finite
from darknet_py.engine.learner import Learner, training_bytes
from darknet_py.jit.simd import HAS_HALVES
from darknet_py.plan.graph import Pass

pytestmark = pytest.mark.skipif(not HAS_HALVES, reason="needs an x86 processor with F16C")


@pytest.fixture
def shortened(monkeypatch):
    """Shortens any map that can be, and lists those."""
    found, short_map = [], shortening.short_map
    monkeypatch.setattr(shortening, "FEWEST_FLOATS", 0)
    monkeypatch.setattr(shortening, "short_map", lambda *arguments: found.append(arguments) or short_map(*arguments))
    return found


def block(filters, activation="mish", more=""):
    return f"[convolutional] filters={filters} size=3 pad=1 batch_normalize=1 activation={activation} {more} "


LAYOUTS = [
    block(4) + block(24, "swish") + block(6, "logistic"),  # several pixels in a row
    block(16) + block(32, "linear") + "[route] layers=-1,-2 " + block(8),  # written into a route
    block(5) + block(7) + "[route] layers=-1,-2 " + block(16),  # whose pixels are no whole vectors
    block(16) + block(16, "linear") + "[shortcut] from=-2 " + block(16, more="stride=2"),  # a shared delta
    block(16) + "[batchnorm] [route] layers=-1,-2 " + block(8),  # a map that is read twice
]


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("layers", LAYOUTS, ids=short_id)
def test_every_layout(cpu16, monkeypatch, request, shortened, layers, sliced):
    slices = request.getfixturevalue("counts") if sliced else []
    with guarded(monkeypatch):
        check_against_reference(cpu16, layers, 3, 4, 8, 12)
    assert shortened and (4 in slices) == sliced


@pytest.mark.parametrize("seed", quickly(3, range(70, 100)))
def test_random_networks(cpu16, shortened, seed):
    layers, *sizes = random_layers(seed)
    check_against_reference(cpu16, layers + " " + block(16), *sizes, seed=seed)
    assert shortened


def step(backend, layers, x, gain=1.0):
    """The first layer's arrays after it, and all the deltas. Few channels keep the products in float32."""
    batch, height, width, channels = x.shape
    text = f"[net] batch={batch} height={height} width={width} channels={channels} momentum=1 learning_rate=0 decay=0"
    engine = randomise(engine_from_text(backend, f"{text} {layers} [cost]"))
    learner, outputs = Learner(engine), np.prod(engine.model.layers[-2].y.shape[1:])
    learner.step(x, np.random.default_rng(1).standard_normal((batch, outputs), np.float32) * np.float32(gain))
    return arrays_of(engine)[0], learner.state["pending"].read(0, engine.model.floats).astype(np.float64)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def noise():
    return np.random.default_rng(0).standard_normal((4, 16, 24, 3), np.float32)


@pytest.mark.parametrize("activation", ["leaky", "tanh"])
def test_with_pooling(cpu, cpu16, shortened, activation):
    x = np.round(noise()[..., :1] * 8) / 8  # far apart or equal, so that rounding picks no other pixel
    layers = f"[convolutional] filters=16 size=1 batch_normalize=1 activation={activation} [maxpool] size=2 stride=2"
    assert 1e-6 < error(step(cpu16, layers, x)[1], step(cpu, layers, x)[1]) < 1e-3


NORMALISED = "[convolutional] filters=16 size=1 batch_normalize=1 activation=tanh"


@pytest.mark.parametrize("size", [1e-25, 1, 1e7, 1e16])
@pytest.mark.parametrize("start", [1, 1e-7, 0])
def test_any_size_of_map_with_any_start(cpu, cpu16, shortened, size, start):
    x = (noise() + 1) * np.float32(size)  # a mean near 0 would have no digits to compare
    x[:, :4] *= start
    (arrays, deltas), (exact_arrays, exact) = (step(backend, NORMALISED, x) for backend in (cpu16, cpu))
    assert error(deltas, exact) < 1e-3 and shortened
    assert max(error(*pair) for pair in zip(arrays, exact_arrays, strict=True)) < 1e-5  # with the rolling statistics


@pytest.mark.parametrize("size", [1e-12, 1e12, 1e30])
def test_any_size_of_delta_after_small_ones(cpu, cpu16, shortened, size):
    gain = np.ones((4, 16, 16, 24))  # in Darknet's order
    gain[:, :, 9:] = size
    pair = [step(backend, NORMALISED, noise(), gain.reshape(4, -1))[1] for backend in (cpu16, cpu)]
    assert 1e-6 < error(*pair) < 1e-3


def test_a_large_mean_takes_no_bits(cpu, cpu16, shortened):
    pair = [step(backend, NORMALISED, noise() + 300)[1] for backend in (cpu16, cpu)]
    gamma_and_beta = slice(0, 32)  # the weights' deltas multiply their rounding by the mean
    assert 1e-6 < error(pair[0][gamma_and_beta], pair[1][gamma_and_beta]) < 1e-3


def test_a_corner_that_stands_out_takes_no_bits(cpu, cpu16, shortened):
    x = np.random.default_rng(0).standard_normal((4, 128, 128, 3), np.float32)
    x[0, 0, 0] = 100  # as zero padding makes it
    assert 1e-6 < error(step(cpu16, NORMALISED, x)[1], step(cpu, NORMALISED, x)[1]) < 1e-3


def test_the_gradient_of_published_weights(cpu, cpu16, shared):
    """Rounding flips leaky's slope here and there. Float16 weights move this gradient by 0.08, and so do short maps."""
    model, photos = shared / "models/yolo-fastest/yolo-fastest-1.1", sorted(shared.glob("data/bccd/images/*.jpg"))[:4]
    x, deltas = np.stack([cv2.resize(cv2.imread(photo), (320, 320)) for photo in photos]), []
    for backend in cpu16, cpu:
        files = Path(f"{model}.cfg"), Path(f"{model}.weights")
        learner = Learner(engine := engine_from_file(backend, *files, batch="4", subdivisions="1", decay="0"))
        learner.step(x, [np.float32([[1, 0.5, 0.5, 0.3, 0.3]])] * 4)
        deltas.append(learner.state["pending"].read(0, engine.model.floats))
    assert error(*deltas) < 0.18


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_nan_and_infinity_come_through(cpu16, shortened, fault):
    x = noise()
    x[2, 5, 7, 1] = fault
    engine = engine_from_text(cpu16, f"[net] batch=4 height=16 width=24 channels=3 {NORMALISED} [avgpool] [cost]")
    assert not np.isfinite(Learner(engine).step(x, np.zeros((4, 16), np.float32)).loss) and shortened


def test_large_maps_take_half_the_memory_and_fp32_keeps_them_whole(cpu, cpu16, monkeypatch):
    monkeypatch.setattr(slicing, "thread_count", lambda: 2)

    def maps_for_each_image(backend):
        text = f"[net] height=128 width=128 channels=3 {leaky_block(32, 3) * 12} [avgpool] [cost]"
        engine = engine_from_text(backend, text)
        return (training_bytes(engine, 32, 128, 128) - training_bytes(engine, 16, 128, 128)) / (16 * 128 * 128 * 32 * 4)

    assert maps_for_each_image(cpu16) < 8 and maps_for_each_image(cpu) > 12


def test_the_search_for_nan_does_not_read_them_as_numbers(cpu16, shortened):
    layers = leaky_block(16, 3) * 30
    engine = engine_from_text(cpu16, f"[net] batch=4 height=16 width=24 channels=3 {layers} [avgpool] [cost]")
    learner, truth = Learner(engine), np.zeros((4, 16), np.float32)
    learner.step(noise(), truth)
    now = Pass(truth, np.random.default_rng(0), 0)
    assert find_non_finite(engine, learner._bound[0], noise(), now) == "" and shortened
