"""Convolutions that also pool, against the float64 reference."""

import numpy as np
import pytest
import reference
from guards import guarded
from helpers import arrays_of, engine_from_text, network_of, randomise

from darknet_py.backends.cpu import activation

POOL = "[maxpool] size=2 stride=2"


def check(backend, monkeypatch, text, shape, tolerance=2e-5):
    """Returns how many Activates were still passes of their own."""
    text = f"[net] channels={shape[1]} height={shape[2]} width={shape[3]} {text}"
    x, apart, launch = np.random.default_rng(0).standard_normal(shape, np.float32), [], activation._launch
    monkeypatch.setattr(activation, "_launch", lambda *arguments: apart.append(1) or launch(*arguments))
    with guarded(monkeypatch):
        engine = randomise(engine_from_text(backend, text))
        (output,) = network_of(engine).forward(x).values()
    expected = reference.forward(text, arrays_of(engine), x, training=False)
    assert np.linalg.norm(output - expected) < tolerance * np.linalg.norm(expected)
    return len(apart)


@pytest.mark.parametrize("function", ["leaky", "mish", "selu"])
@pytest.mark.parametrize(
    ("shape", "keys", "apart"),
    [
        ((3, 3, 6, 34), "filters=21 size=3", 0),
        ((1, 3, 6, 34), "filters=4 size=3", 0),
        ((1, 3, 4, 68), "filters=150 size=7 stride=2", 0),
        ((2, 16, 8, 14), "filters=70 size=3", 0),
        ((2, 19, 16, 28), "filters=13 size=3 stride=2", 0),
        ((2, 16, 10, 12), "filters=16 size=3", 1),  # its tiles start a row above the image
        ((2, 16, 8, 8), "filters=16 size=3 dilation=2", 1),
        ((2, 16, 8, 40), "filters=16 size=1", 1),
        ((2, 32, 8, 40), "filters=32 size=3 groups=2", 1),
    ],
    ids=str,
)
def test_pooling(cpu, monkeypatch, shape, keys, apart, function):
    text = f"[convolutional] {keys} pad=1 batch_normalize=1 activation={function} {POOL}"
    assert check(cpu, monkeypatch, text, shape) == apart


@pytest.mark.parametrize("size", [2, 3])
def test_pooling_in_int16(cpu16, monkeypatch, size):
    text = f"[convolutional] filters=80 size={size} stride={4 - size} pad={size - 2} activation=leaky {POOL}"
    check(cpu16, monkeypatch, text, (2, 64, 8, 72), 2e-3)


def test_pooling_into_a_route(cpu, monkeypatch):
    pooled = f"[convolutional] filters=20 size=3 pad=1 activation=leaky {POOL}"
    text = f"[convolutional] filters=3 size=1 {pooled} [convolutional] filters=5 size=1 [route] layers=-1,-2"
    assert check(cpu, monkeypatch, text + " [convolutional] filters=4 size=1", (2, 3, 8, 36)) == 0
