"""The CPU's fused expand, depthwise and project layers, against the float64 reference."""

import numpy as np
import pytest
import reference
from guards import guarded
from helpers import arrays_of, assert_close, engine_from_text, network_of, randomise
from hypothesis import given, settings
from hypothesis import strategies as st

from darknet_py.backends.cpu import separable
from darknet_py.engine.devices import open_backend


def fused_parts(backend, text, shape, tolerance):
    engine = randomise(engine_from_text(backend, "[net] channels={1} height={2} width={3} ".format(*shape) + text))
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    (found,) = network_of(engine).forward(x).values()
    assert_close(found, reference.forward(f"[net] {text}", arrays_of(engine), x, training=False), tolerance, text)
    ops = next(iter(engine._plans.values())).executable.primitives[0]
    return [(bool(op.expand), bool(op.project)) for op in ops if isinstance(op, separable.Separable)]


def conv(filters, more="size=1", activation="leaky"):
    return f"[convolutional] filters={filters} {more} pad=1 batch_normalize=1 activation={activation} "


@settings(max_examples=60)
@given(data=st.data())
def test_any_block_in_any_bands(cpu, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    narrow, wide, activation = pick(3, 4, 8, 20), pick(2, 8, 24, 37, 150), pick("leaky", "relu6", "swish")
    window, (expands, projects) = pick(2, 3, 3, 5), pick((True, True), (True, False), (False, True))
    spacing = pick("stride=1", "stride=2", "stride=3", "dilation=2" if window % 2 else "")
    text = conv(wide, activation=activation) * expands + conv(
        wide, f"size={window} groups={wide} {spacing}", activation
    )
    text += conv(narrow, activation="linear") * projects
    shape = pick(1, 2, 3), narrow if expands else wide, data.draw(st.integers(1, 30)), data.draw(st.integers(1, 21))
    with pytest.MonkeyPatch.context() as patch, guarded(patch):
        patch.setattr(separable, "BAND_FLOATS", pick(1, 5000, 1 << 20))
        patch.setattr(separable, "FEWEST_ROWS", 0)
        assert fused_parts(cpu, text, shape, 1e-4) == [(expands, projects)]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 2e-3)])
def test_shortcuts_routes_and_shared_maps(monkeypatch, precision, tolerance):
    depthwise = conv(128, "size=3 groups=128")
    text = conv(32) + conv(128) + depthwise + conv(32, activation="linear") + "[shortcut] from=-4 "
    text += conv(128) + depthwise + conv(128) + depthwise + conv(16)  # the middle layer can join only one block
    text += "[route] layers=-1,-5"  # and the first has a second reader
    monkeypatch.setattr(separable, "FEWEST_ROWS", 0)
    parts = fused_parts(open_backend("cpu", precision), text, (2, 3, 19, 14), tolerance)
    assert parts == [(True, True), (False, True), (False, True)]
