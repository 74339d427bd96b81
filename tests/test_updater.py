"""The updater and its options, against PyTorch and against Darknet's formulas."""

import numpy as np
import pytest
from helpers import arrays_of, assert_close, engine_from_text, nhwc, randomise

from darknet_py.engine.learner import Learner
from darknet_py.plan.primitives import ConvolveBackwardData, ConvolveBackwardWeights

NET = "[net] batch=4 width=8 height=8 channels=3 learning_rate=0.05 momentum=0.9 decay=0.01 max_batches=10"


def network(backend, first="", second="", **overrides):
    text = f"{NET} [convolutional] filters=5 size=3 pad=1 batch_normalize=1 activation=swish {first}"
    text += f" [convolutional] filters=3 size=3 activation=linear {second} [avgpool] [softmax]"
    return Learner(randomise(engine_from_text(backend, text, **overrides)))


def batch(seed=0, size=8, count=4):
    random = np.random.default_rng(seed)
    return random.random((count, size, size, 3), np.float32), np.eye(3, dtype=np.float32)[
        random.integers(3, size=count)
    ]


def train(learner, steps):
    for _ in range(steps):
        learner.step(*batch(learner.iteration))
    return arrays_of(learner.engine)


def summed_deltas(backend, learner):
    """At the learner's present weights, on its next batch."""
    probe = network(backend, learning_rate=0, momentum=1, decay=0)
    probe.engine.values.write(0, learner.engine.read_values())
    probe.step(*batch(learner.iteration))
    return arrays_of(probe.engine, probe.state["pending"].read(0, probe.engine.model.floats))


@pytest.mark.parametrize("subdivisions", [1, 2])
def test_ten_steps_with_batch_norm_match_pytorch(backend, subdivisions):
    torch = pytest.importorskip("torch")
    block = "[convolutional] batch_normalize=1 activation=leaky pad=1"
    text = f"{NET} policy=poly power=2 subdivisions={subdivisions} {block} filters=16 size=3 [maxpool] size=2 stride=2"
    text += (
        f" {block} filters=24 size=3 {block} filters=12 size=1 [connected] output=3 activation=linear [softmax] [cost]"
    )
    engine = randomise(
        engine_from_text(backend, text, width=12, height=12, batch=8, max_batches=20, learning_rate=0.01)
    )
    layers = [[torch.tensor(array) for array in own] for own in arrays_of(engine) if own]
    groups = [
        {"params": [own[-1].requires_grad_() for own in layers], "weight_decay": 0.01},
        {"params": [array.requires_grad_() for own in layers for array in own[: 2 if len(own) == 5 else 1]]},
    ]
    optimizer, learner, f = torch.optim.SGD(groups, momentum=0.9), Learner(engine), torch.nn.functional
    for n in range(1, 11):
        images, targets = batch(n, 12, 8)
        optimizer.zero_grad()
        printed = 0
        for x, t in zip(*(torch.tensor(a).double().chunk(subdivisions) for a in (images, targets)), strict=True):
            x = x.permute(0, 3, 1, 2)
            for index, (beta, gamma, mean, variance, weights) in enumerate(layers[:3]):
                x = f.leaky_relu(
                    f.batch_norm(f.conv2d(x, weights, padding="same"), mean, variance, gamma, beta, True), 0.1
                )
                x = f.max_pool2d(x, 2) if index == 0 else x
            logits = f.linear(x.flatten(1), layers[3][1].flatten(1), layers[3][0])
            (f.cross_entropy(logits, t) / subdivisions).backward()
            printed += (logits.softmax(1) - t).square().sum().item() / 8
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (1 - n / 20) ** 2
        optimizer.step()
        assert learner.step(images, targets).loss == pytest.approx(printed, rel=1e-4)
    for ours, theirs in zip((own for own in arrays_of(engine) if own), layers, strict=True):
        for found, expected in zip(ours, theirs, strict=True):
            assert_close(found, expected.detach().numpy())


@pytest.mark.parametrize("options", [{}, {"adam": 1}, {"try_fix_nan": 1}], ids=str)
def test_loss_scale_leaves_float32_training_unchanged(backend, options):
    plain, scaled = (network(backend, second="reverse=0.5", loss_scale=scale, **options) for scale in (1, 128))
    train(plain, 5), train(scaled, 5)
    np.testing.assert_array_equal(plain.engine.read_values(), scaled.engine.read_values())


def test_adam(backend):
    learner, moments = network(backend, adam=1, B1=0.8, B2=0.9, eps=0.001), {}
    for n in range(1, 4):
        before, deltas = arrays_of(learner.engine), summed_deltas(backend, learner)
        after = train(learner, 1)
        for layer, index in ((0, 0), (0, 1), (0, 4), (1, 0), (1, 1)):
            d, (m, v) = deltas[layer][index] - 0.01 * 4 * before[layer][index], moments.get((layer, index), (0, 0))
            moments[layer, index] = m, v = 0.8 * m + 0.2 * d, 0.9 * v + 0.1 * d * d
            step = 0.05 * m / (1 - 0.8**n) / (np.sqrt(v / (1 - 0.9**n)) + 0.001)
            assert_close(after[layer][index] - before[layer][index], step, 1e-3)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("learning_rate=0.5", lambda w, u: w + 0.5 * 0.05 / 4 * (u - 0.04 * w)),
        ("clip=0.1", lambda w, u: np.clip(w + 0.05 / 4 * (u - 0.04 * w), -0.1, 0.1)),
        ("reverse=-0.5", lambda w, u: w + 0.05 / 4 * (np.sign(u) * (10 * abs(u) + 1) ** -0.5 - 0.04 * w)),
        ("grad_centr=1", lambda w, u: w + 0.05 / 4 * (u - u.mean((1, 2, 3), keepdims=True) - 0.04 * w)),
        ("onlyforward=1", lambda w, u: w - 0.05 * 0.01 * w),
        ("stopbackward=5", lambda w, u: w - 0.05 * 0.01 * w),
    ],
)
def test_layer_options(backend, option, expected):
    learner = network(backend, first=option)
    weights, delta = arrays_of(learner.engine)[0][4], summed_deltas(backend, learner)[0][4]
    assert_close(train(learner, 1)[0][4], expected(weights, delta), 1e-6)


@pytest.mark.parametrize(
    ("first", "second", "statistics_move", "thaws"),
    [
        ("", "stopbackward=1", False, False),
        ("train_only_bn=1", "", True, False),
        ("dont_update=2", "", True, True),
        ("burnin_update=3", "", True, True),
    ],
)
def test_frozen_layers_stay_and_cost_no_backward_time(backend, first, second, statistics_move, thaws):
    learner = network(backend, first, second, burn_in=1)
    before, after = arrays_of(learner.engine)[0], train(learner, 2)[0]
    assert [not np.array_equal(a, b) for a, b in zip(before, after, strict=True)] == [0, 0, *[statistics_move] * 2, 0]
    backward = learner._bound[0].backward
    assert not any(op.layer == 0 or isinstance(op, ConvolveBackwardData) for op in backward)
    assert any(isinstance(op, ConvolveBackwardWeights) for op in backward) == (not second)
    assert np.array_equal(train(learner, 1)[0][4], before[4]) != thaws


def test_ema_replaces_the_weights_a_thousand_iterations_before_the_end(backend):
    plain, averaged = (network(backend, max_batches=2008, ema_alpha=alpha) for alpha in (0, 0.75))
    plain.iteration = averaged.iteration = 1002
    expected = train(plain, 2)[0][4]  # after iteration 1004, half way
    for _ in range(3):
        expected = 0.75 * expected + 0.25 * train(plain, 1)[0][4]
    assert_close(train(averaged, 6)[0][4], expected, 1e-6)
    assert_close(arrays_of(averaged.engine)[0][2], train(plain, 1)[0][2], 1e-6)  # statistics are not averaged


def test_a_broken_weight_is_found_repaired_and_counted(backend):
    learner = network(backend, learning_rate=0)
    values = learner.engine.read_values()
    weights = learner.engine.model.layers[1].parameters[1].in_file_order(values)
    weights[2, 1, 0, 2], weights[0, 4, 1, 1] = np.nan, -np.inf
    learner.engine.values.write(0, values)
    result = learner.step(*batch())
    assert (result.replaced, result.healthy) == (2, False) and result.zeroed > 0
    assert "layer 1 ([convolutional]" in result.diagnosis and "forward pass" in result.diagnosis
    repaired = arrays_of(learner.engine)[1][1].ravel()
    assert repaired[[101, 40]] == pytest.approx([1 / 102, 1 / 41])
    assert learner.step(*batch()).healthy


def test_one_bad_batch_spoils_nothing(backend):
    learner, (images, targets) = network(backend), batch()
    images[1, 2, 3] = np.inf
    assert "layer 0" in learner.step(images, targets).diagnosis
    assert np.isfinite(learner.engine.read_values()).all() and learner.step(*batch()).healthy


def test_an_overflow_on_the_way_back_is_located(backend):
    text = (
        f"{NET} [convolutional] filters=3 activation=linear [upsample] scale=1e-30 [upsample] scale=1e30 "
        "[avgpool] [softmax]"
    )
    result = Learner(engine_from_text(backend, text, loss_scale=1e12)).step(*batch())
    assert (
        np.isfinite(result.loss) and "layer 2 ([upsample]" in result.diagnosis and "backward pass" in result.diagnosis
    )


def test_try_fix_nan_keeps_the_loss_finite(backend):
    learner, (images, targets) = network(backend, try_fix_nan=1), batch()
    images[0, 0, 0] = np.nan
    assert np.isfinite(learner.step(images, targets).loss)


def test_batch_norm_survives_a_large_mean(backend):
    learner = Learner(engine_from_text(backend, f"{NET} bn_momentum=0 [batchnorm] [cost]", width=100, height=90))
    x = 1000 + np.random.default_rng(0).standard_normal((4, 3, 90, 100), np.float32)
    learner.step(nhwc(x), np.zeros((4, x[0].size)))
    np.testing.assert_allclose(arrays_of(learner.engine)[0][3], x.astype(float).var((0, 2, 3), ddof=1), rtol=1e-4)
