"""Layers and options that are random, or whose deltas are Darknet's own rules rather than derivatives."""

import numpy as np
import pytest
import reference
from helpers import arrays_of, assert_close, engine_from_text, nhwc, randomise

from darknet_py.engine.learner import Learner
from darknet_py.layers.flow import downsample
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import fuse
from darknet_py.plan.gradients import backward_pass
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import Seed, Window
from darknet_py.plan.tensor import Tensor

NET = "[net] batch=2 width=12 height=10 channels=4 learning_rate=0 momentum=1 decay=0 max_batches=100"
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 4, 10, 12)).astype(np.float32)


def one_pass(backend, layers, truth=None, x=X, iteration=0, **overrides):
    """The input of the last layer in a training pass, the parameters, and their summed deltas."""
    engine = randomise(engine_from_text(backend, f"{NET} {layers}", **overrides))
    learner = Learner(engine)
    learner.iteration = iteration
    truth = np.zeros((2, engine.model.classes)) if truth is None else truth
    learner.step(nhwc(x), truth)
    plan, _ = learner._bound
    deltas = arrays_of(engine, learner.state["pending"].read(0, engine.model.floats))
    watched = plan.model.layers[-2].y
    executable = Executable(backend, [plan.forward], [*plan.kept, watched])
    engine.start(executable, plan.model, {})
    learner.iteration = iteration
    images, now = next(learner._passes(nhwc(x), truth))
    plan.feed_images(executable, images)
    plan.feed_rest(executable, now)
    executable.prepare(), executable.stages[0]()
    return executable.read(watched).transpose(0, 3, 1, 2), arrays_of(engine), deltas


def test_dropout_uses_one_mask_both_ways_and_on_both_backends(cpu, cuda):
    layers = "[convolutional] filters=40 activation=linear [dropout] probability=0.3 [cost]"
    (y, ((bias, weights), *_), deltas), (other, _, _) = one_pass(cpu, layers), one_pass(cuda, layers)
    assert np.mean(y == 0) == pytest.approx(0.3, abs=0.02)
    assert_close(y, (reference.convolve(X, weights) + bias[:, None, None]) * (y != 0) / 0.7)
    assert_close(deltas[0][0], -y.sum((0, 2, 3)) / 0.7)
    assert_close(other, y)
    assert not np.array_equal(one_pass(cpu, layers, iteration=1)[0] == 0, y == 0)


def test_dropblock_drops_one_square_and_keeps_the_mean(backend):
    layers = "[dropout] dropblock=1 dropblock_size_abs=4 probability=0.5 [cost]"
    y = one_pass(backend, layers, x=np.ones_like(X), iteration=90)[0]
    assert set((y == 0).sum((2, 3)).ravel()) <= {0, 16} and (y == 0).any()
    np.testing.assert_allclose(y.mean((1, 2, 3)), 1, rtol=1e-5)


def test_crop_takes_a_random_window_in_training(backend):
    layers, found = "[crop] crop_height=7 crop_width=8 flip=1 [cost]", set()
    windows = {
        (i, j, step): 2 * X[:, :, i : i + 7, j : j + 8][..., ::step] - 1
        for i in range(4)
        for j in range(5)
        for step in (1, -1)
    }
    for iteration in range(6):
        y = one_pass(backend, layers, iteration=iteration)[0]
        (place,) = (place for place, window in windows.items() if np.allclose(y, window, atol=1e-6))
        found.add(place)
    assert len(found) > 3 and {step for _, _, step in found} == {1, -1}


@pytest.mark.parametrize("option", ["binary", "xnor"])
def test_binary_weights_pass_their_delta_to_the_float_ones(backend, option):
    layers = (
        f"[convolutional] filters=4 activation=linear [convolutional] filters=3 activation=linear {option}=1 [cost]"
    )
    y, (first, second, _), deltas = one_pass(backend, layers)
    x = reference.convolve(X, first[1]) + first[0][:, None, None]
    used, binary = np.sign(x) if option == "xnor" else x, np.sign(second[1]) * np.abs(second[1]).mean(1, keepdims=True)
    assert_close(y, reference.convolve(used, binary) + second[0][:, None, None])
    assert_close(deltas[1][1][..., 0, 0], np.einsum("nfij,ncij->fc", -y, used))
    dx = np.einsum("nfij,fc->ncij", -y, binary[..., 0, 0]) * (np.abs(x) < 1 if option == "xnor" else 1)
    assert_close(deltas[0][0], dx.sum((0, 2, 3)))


@pytest.mark.parametrize("suffix", ["", "_softmax", "_softmax_maxval"])
def test_normalize_channels_deltas(backend, suffix):
    y, _, deltas = one_pass(
        backend, f"[convolutional] filters=5 activation=normalize_channels{suffix} [cost]", np.ones((2, 600))
    )
    factor = y * (1 - y) if suffix else np.where(y > 0, y, 1)
    assert_close(deltas[0][0], ((1 - y) * factor).sum((0, 2, 3)))


@pytest.mark.parametrize("kind", ["relu", "softmax"])
def test_normalised_shortcut_weights(backend, kind):
    layers = (
        "[empty] [activation] activation=tanh [shortcut] from=0 weights_type=per_feature "
        f"weights_normalization={kind} [cost]"
    )
    x = X / 20
    y, arrays, deltas = one_pass(backend, layers, x=x)
    raw = arrays[2][0][:, 0] if kind == "relu" else np.exp(arrays[2][0][:, 0] - arrays[2][0].max())
    shares = raw / (raw.sum() + 1e-4)
    assert_close(y, shares[0] * np.tanh(x) + shares[1] * x)
    plain = np.array([(-y * np.tanh(x)).sum(), (-y * x).sum()])
    assert_close(deltas[2][0][:, 0], np.clip(plain * shares * (1 if kind == "relu" else 1 - shares), -1, 1))


@pytest.mark.parametrize(("iteration", "strength"), [(0, 1), (25, 0.85355), (51, 0)])
def test_assisted_excitation(backend, iteration, strength):
    layers = "[convolutional] filters=6 activation=linear assisted_excitation=1 [yolo] classes=1"
    truth = [np.float32([[0, 0.5, 0.45, 0.3, 0.2]]), np.zeros((0, 5), np.float32)]
    y, ((bias, weights), _), _ = one_pass(backend, layers, truth, iteration=iteration)
    expected = reference.convolve(X, weights) + bias[:, None, None]
    expected[0, :, 3:6, 4:8] += strength * expected[0, :, 3:6, 4:8].mean(0)
    assert_close(y, expected)


@pytest.mark.parametrize("rule", ["smooth", "masked"])
def test_cost_types(backend, rule):
    target = 2 * RANDOM.standard_normal((2, 3, 10, 12))
    target[0, 1] = -1234 if rule == "masked" else 0
    y, _, deltas = one_pass(
        backend, f"[convolutional] filters=3 activation=linear [cost] type={rule} scale=0.5", target.reshape(2, -1)
    )
    expected = np.clip(target - y, -1, 1) if rule == "smooth" else (target - y) * (target != -1234)
    assert_close(deltas[0][0], 0.5 * expected.sum((0, 2, 3)))


@pytest.mark.parametrize("per_location", [0, 1])
def test_flow_losses_ignore_unknown_pixels(backend, per_location):
    flow = 10 * RANDOM.standard_normal((2, 10, 12, 2)).astype(np.float32)
    flow[0, :4] = np.nan
    layers = f"[convolutional] filters=2 activation=linear [flow_loss] loss_weight=0.08 l2_per_location={per_location}"
    y, _, deltas = one_pass(backend, layers, flow)
    error = 0.05 * flow - y.transpose(0, 2, 3, 1)
    length = np.sqrt(np.square(error).sum(-1, keepdims=True) + 0.01) if per_location else np.abs(error)
    assert_close(deltas[0][0], 0.08 * np.nansum(error / length, (0, 1, 2)))
    loss = Learner(randomise(engine_from_text(backend, f"{NET} {layers}"))).step(nhwc(X), flow).loss
    assert loss == pytest.approx(0.08 * np.nansum(length) / 2, rel=1e-4)


def test_downsampling_follows_its_definition():
    flow = RANDOM.standard_normal((1, 13, 17, 2)).astype(np.float32)
    flow[0, :5, :7] = np.nan
    found, (rows, columns) = downsample(flow, 4, 5), np.mgrid[:13, :17]
    for i, j in np.ndindex(4, 5):
        weights = np.maximum(0, 1 - abs(rows - 4 * i) / 4) * np.maximum(0, 1 - abs(columns - 4 * j) / 4)
        known = np.isfinite(flow[0, ..., 0])
        unknown = weights[~known].sum() > weights[known].sum() / 2
        expected = [np.nan] * 2 if unknown else np.average(flow[0][known], 0, weights[known])
        np.testing.assert_allclose(found[0, i, j], expected, atol=1e-6)
    assert 0 < np.isnan(found).sum() < found.size


def test_the_median_sends_each_delta_to_one_input_even_among_equals(backend):
    x = RANDOM.integers(3, size=X.shape).astype(np.float32)
    y, arrays, deltas = one_pass(backend, "[batchnorm] [median] [cost]", x=x)
    assert_close(deltas[0][0], -y.sum((0, 2, 3)))
    assert_close(y, reference.forward(f"{NET} [batchnorm] [median] [cost]", arrays, x, training=True))


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 1), (9, 2), (13, 1)])
def test_a_maximum_sends_each_delta_to_the_first_of_equals_in_reading_order(backend, size, stride):
    graph, random, pad = Graph(), np.random.default_rng(size), size // 2
    values, deltas = random.integers(12, size=(1, 8, 10, 3)), random.integers(9, size=(1, 8 // stride, 10 // stride, 3))
    x, dy = Tensor.new(*values.shape, persistent="values"), Tensor.new(*deltas.shape)
    y = graph.pool(graph.multiply(x), Window(size, size, stride, stride, pad, pad), *deltas.shape[1:3])
    forward = fuse(graph.ops, [y], backward_from=-1)
    executable = Executable(backend, [forward + backward_pass([*forward, Seed(y, dy)], [x], -1)], [y, dy])
    executable.allocate(arrays := {name: backend.allocate(x.size) for name in ("values", "pending")})
    executable.write(x, values.astype(np.float32))
    executable.write(dy, deltas.astype(np.float32))
    executable.stages[0]()

    padded = np.pad(values[0], ((pad, pad), (pad, pad), (0, 0)), constant_values=-1)
    expected = np.zeros_like(padded)
    for (i, j, channel), delta in np.ndenumerate(deltas[0]):
        down, across = divmod(padded[i * stride :, j * stride :, channel][:size, :size].argmax(), size)
        expected[i * stride + down, j * stride + across, channel] += delta
    np.testing.assert_array_equal(arrays["pending"].read(0, x.size), expected[pad:-pad, pad:-pad].ravel())
