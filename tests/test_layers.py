"""Every layer on both backends: outputs against the float64 reference, and gradients against its finite differences."""

import copy
import random
import re

import numpy as np
import pytest
import reference
from helpers import arrays_of, assert_close, engine_from_text, network_of, nhwc, quickly, randomise, short_id

from darknet_py.engine.learner import Learner
from darknet_py.formulas.activations import ACTIVATIONS
from darknet_py.layers.table import LAYERS
from darknet_py.plan.gradients import backward_pass
from darknet_py.plan.primitives import Seed, Softmax
from darknet_py.plan.tensor import Tensor

# {c} is the number of channels, which a 1x1 convolution in front provides; so its gradient tests the input's.
CONV = "[convolutional] activation=tanh"
SAME = CONV + " filters={c} size=3 pad=1"
CASES = [
    f"{CONV} filters=5 size=3 pad=1",
    f"{CONV} filters=19 size=3 pad=1 batch_normalize=1 [maxpool] size=2 stride=2",
    f"{CONV} filters=70 size=3",
    f"{CONV} filters=13 size=3 padding=3",
    f"{CONV} filters=7 size=5 stride=2 pad=1",
    f"{CONV} filters=3 size=2 stride_x=3 stride_y=2",
    f"{CONV} filters=4 size=1 stride=2 padding=1",
    f"{CONV} filters=4 size=1 padding=2",
    f"{CONV} filters=4 size=3 stride=2 pad=1 dilation=2",
    f"{CONV} filters=6 size=1 {CONV} filters=9 size=3 groups=3 pad=1",
    SAME + " groups={c} batch_normalize=1",
    CONV + " filters={c} groups={c} size=5 stride=2 pad=1",
    CONV + " filters={c} groups={c} size=3 stride=3 pad=1 dilation=2",
    f"{CONV} filters=4 size=3 pad=1 stride=2 antialiasing=1",
    f"{CONV} filters=5 size=3 pad=1 coordconv=1",
    f"{SAME} {SAME} share_index=1",
    "[dilated_convolutional] filters=5 size=3 dilate_rate=2 pad=3 activation=tanh",
    "[dilated_convolutional] filters=5 size=3 dilate_rate=2 stride=2 pad=1 activation=tanh",
    "[dilated_convolutional] filters=5 size=2 dilate_rate=3 stride=2 padding=2 batch_normalize=1 activation=tanh",
    "[dilated_convolutional] filters=5 size=2 dilate_rate=2 activation=tanh",
    "[deconvolutional] filters=5 size=4 stride=2 padding=1 batch_normalize=1 activation=tanh",
    "[deconvolutional] filters=17 size=3 activation=tanh",
    "[deconvolutional] filters=2 size=2 stride=3 activation=tanh",
    "[connected] output=7 activation=tanh",
    "[connected] output=5 batch_normalize=1 activation=tanh",
    "[local] filters=3 size=3 stride=2 pad=1 activation=tanh",
    "[implicit] filters={c} [scale_channels] from=0",
    "[maxpool] size=2 stride=2",
    "[maxpool] size=2 stride=1",
    "[maxpool] size=5 stride=1",
    "[maxpool] size=9 stride_x=3 stride_y=2 padding=7",
    "[maxpool] size=3 stride_x=2 stride_y=1 padding=1",
    "[maxpool] size=2 stride=2 antialiasing=1",
    f"{CONV} filters=7 size=1 [maxpool] maxpool_depth=1 out_channels=3",
    "[local_avgpool] size=3 stride=2",
    "[avgpool]",
    "[median] activation=tanh",
    "[median] size=5",
    f"{SAME} [route] layers=-1,0,-1",
    f"{CONV} filters=6 size=1 [route] layers=-1 groups=3 group_id=1 [route] layers=-1,-2",
    f"{SAME} [shortcut] from=0 {SAME} [shortcut] from=-2 activation=tanh [shortcut] from=-3,0",
    f"{SAME} {SAME} [route] layers=-1,-2 {SAME} [route] layers=-2,-1 "
    f"[route] layers=-1 groups=2 group_id=1 {SAME}".replace("{c}", "14")
    + " [route] layers=-1,4 [maxpool] size=2",
    f"{SAME} {SAME} groups={{c}} [route] layers=-1,-2,-1 {SAME} [shortcut] from=1 [route] layers=-1,2 {SAME}",
    f"{SAME} [route] layers=-1,0 {SAME} [route] layers=-3,-1 {CONV} filters=6 size=3 stride=2 pad=1",
    f"{SAME} batch_normalize=1 {SAME} stride=1 groups={{c}} [route] layers=-1,0 [maxpool] size=3 stride=1 "
    "[route] layers=-1,2",
    f"{SAME} [shortcut] from=-1 [shortcut] from=0 alpha=0.5 beta=2",
    f"{CONV} filters=5 size=1 [shortcut] from=0 alpha=0.5",
    f"{CONV} filters=5 size=3 pad=1 stride=2 [shortcut] from=0",
    "[upsample] [shortcut] from=0",
    f"{SAME} [shortcut] from=0 weights_type=per_channel",
    f"{SAME} [shortcut] from=0,1 weights_type=per_feature",
    f"{CONV} filters=5 size=3 pad=1 stride=2 [shortcut] from=0 weights_type=per_feature",
    f"{CONV} filters=2 size=3 [upsample] [shortcut] from=1,0 weights_type=per_feature",
    f"{CONV} filters=5 size=3 pad=1 stride=2 [shortcut] from=0 weights_type=per_channel",
    f"{SAME} [sam] from=0 activation=tanh",
    "[avgpool] [scale_channels] from=0",
    f"{CONV} filters=1 size=1 [scale_channels] from=0 scale_wh=1",
    "[upsample] stride=3 scale=0.5",
    "[upsample] stride=-2",
    f"{CONV} filters=8 size=1 [reorg] stride=2",
    f"{CONV} filters=8 size=1 [reorg] stride=2 reverse=1",
    "[reorg3d] stride=2",
    "[crop] crop_height=6 crop_width=10",
    "[activation] activation=swish [maxpool] size=2 stride=2",
    "[batchnorm] [shortcut] from=0",
    "[lrn] size=4 alpha=0.3 beta=0.75 kappa=2",
    "[softmax]",
]
NEEDS_EVEN_SIDES = ("reorg", "stride=-2", "crop")
# For an output, the loss, a gradient, and what is left of a gradient that cancels. fp16 keeps 11 bits.
TOLERANCES = {"fp32": (1e-4, 4e-5, 1e-4, 5e-6), "fp16": (4e-3, 2e-3, 2e-2, 1e-3)}
TOLERANCES["int16"] = TOLERANCES["fp16"]


def check_against_reference(backend, layers, channels, batch, height, width, seed=0):
    text = f"[net] batch={batch} height={height} width={width} channels=2 momentum=1 learning_rate=0 decay=0 "
    text += "loss_scale=64 " * (backend.precision == "fp16")
    text += f"{CONV} filters={channels} size=1 {layers.format(c=channels)}"
    by_softmax = text.endswith("[softmax]")
    # Small deltas, since Darknet clips the update of a shortcut's weights at 1.
    gain = 1 if by_softmax else 0.02
    text += "" if by_softmax else f" [cost] scale={gain}"
    engine, generator = randomise(engine_from_text(backend, text), seed), np.random.default_rng(seed)
    x = generator.standard_normal((batch, 2, height, width), np.float32)
    if backend.precision == "fp16":  # values that the tensor cores take unrounded, or a pool would pick other taps
        values = engine.read_values()
        for operand in (x, *(values[p.span] for p in engine.model.parameters if p.role == "weights")):
            operand[...] = operand.astype(np.float16)
        engine.values.write(0, values)
        engine.weights_changed()
    arrays = arrays_of(engine)
    (output,) = network_of(engine).forward(x).values()
    of_output, of_loss, of_gradient, of_largest = TOLERANCES[backend.precision]
    assert_close(output, reference.forward(text, arrays, x, training=False), of_output, text)

    target = reference.forward(text, arrays, x, training=True) + generator.standard_normal(output.shape)
    if by_softmax:
        target = generator.dirichlet(np.ones(output[0].size), batch).reshape(output.shape)

    def loss(arrays):
        y = reference.forward(text, arrays, x, training=True)
        return -(target * np.log(y)).sum() if by_softmax else 0.5 * np.square(y - target).sum()

    learner = Learner(engine)
    printed = learner.step(nhwc(x), target.reshape(batch, -1)).loss
    assert printed * batch == pytest.approx(loss(arrays) * (1 if by_softmax else 2), rel=of_loss), text
    deltas = arrays_of(engine, learner.state["pending"].read(0, engine.model.floats) / learner.scale.value / gain)
    floor = of_largest / of_gradient * max(np.abs(delta).max() for own in deltas for delta in own)
    for layer in engine.model.layers:
        for index in (i for i, parameter in enumerate(layer.parameters) if parameter.role != "statistic"):
            delta = deltas[layer.index][index]
            for direction in (generator.standard_normal(delta.shape), np.sign(delta)):
                ends = [copy.deepcopy(arrays) for _ in range(2)]
                ends[0][layer.index][index] += 1e-8 * direction
                ends[1][layer.index][index] -= 1e-8 * direction
                slope, size = (loss(ends[0]) - loss(ends[1])) / 2e-8, np.linalg.norm(delta) + floor * delta.size**0.5
                assert -(delta * direction).sum() == pytest.approx(slope, rel=of_loss, abs=of_gradient * size), (
                    text,
                    layer.index,
                    index,
                )


@pytest.mark.parametrize("channels", [1, 3, 7, 33])
@pytest.mark.parametrize("layers", CASES, ids=short_id)
def test_output_and_gradients(backend, layers, channels):
    even = channels == 3 or any(word in layers for word in NEEDS_EVEN_SIDES)
    batch = 4 if "connected" in layers else 2 + channels % 2
    check_against_reference(backend, layers, channels, batch, *((6, 10) if even else (9, 7)))


@pytest.mark.parametrize("channels", [7, 16])
@pytest.mark.parametrize(
    "layers", [case for case in CASES if not re.search(r"convolutional.*maxpool. size", case)], ids=short_id
)
def test_output_and_gradients_on_cuda_in_fp16(cuda_in, layers, channels):
    """Rounded sums change which tap a pool takes, so test_precision.py has those cases, with exact values."""
    check_against_reference(cuda_in("fp16"), layers, channels, 4, 6, 10)


def test_every_layer_has_a_case():
    tested_elsewhere = {"dropout", "cost", "empty", "flow_loss", "yolo", "Gaussian_yolo", "region", "detection"}
    assert {name for name in LAYERS if not any(f"[{name}]" in case for case in CASES)} == tested_elsewhere


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"revleaky"}))
@pytest.mark.parametrize("tail", ["", "[maxpool] size=2 stride=2"])
def test_activation_gradients(backend, name, tail):
    layers = f"[upsample] stride=1 scale=9 [convolutional] filters=5 size=3 pad=1 activation={name} {tail}"
    check_against_reference(backend, layers, 3, 2, 6, 4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_right_and_finite_far_from_zero(backend, name):
    x = np.float32([*np.linspace(-30.01, 30, 500), -89, 89, -1e4, 1e4, -1e30, 1e30]).reshape(1, 1, 1, -1)
    engine = engine_from_text(backend, f"[net] width={x.size} height=1 channels=1 [activation] activation={name}")
    expected = reference.ACTIVATIONS[name](x.astype(np.float64))
    np.testing.assert_allclose(network_of(engine).forward(x)[0], expected, rtol=1e-5, atol=1e-6)


def random_layers(seed):
    chance, layers = random.Random(seed), []
    for _ in range(chance.randint(2, 4)):
        filters, activation = chance.choice([4, 12, 16, 24, 40, 80]), chance.choice(["mish", "swish", "tanh", "linear"])
        common = (
            f"[convolutional] filters={filters} pad=1 activation={activation} batch_normalize={chance.randint(0, 1)}"
        )
        layers.append(f"{common} size={chance.choice([1, 3, 3, 5])} stride={chance.choice([1, 1, 1, 2])}")
        layers += chance.choice([
            [],
            [f"{common} size=3", "[shortcut] from=-2"],
            [f"{common} size={chance.choice([3, 5])} groups={chance.choice([filters, 2, 4])}", "[route] layers=-1,-2"],
            ["[local_avgpool] size=2 stride=2", "[upsample]"],
        ])  # fmt: skip
    return (
        " ".join(layers),
        chance.choice([3, 16, 20]),
        chance.randint(2, 5),
        chance.randint(9, 30),
        chance.randint(9, 30),
    )


@pytest.mark.parametrize("seed", quickly(5, range(20)))
def test_random_networks(backend, seed):
    check_against_reference(backend, *random_layers(seed), seed=seed)


@pytest.mark.parametrize("seed", quickly(3, range(10)))
def test_random_networks_on_cuda_in_fp16(cuda_in, seed):
    check_against_reference(cuda_in("fp16"), *random_layers(seed), seed=seed)


@pytest.mark.parametrize("seed", range(6))
def test_a_result_does_not_depend_on_the_batch(backend, seed):
    layers, channels, _, height, width = random_layers(seed)
    network = network_of(
        randomise(engine_from_text(backend, f"[net] height={height} width={width} channels={channels} {layers}"))
    )
    x = np.random.default_rng(seed).standard_normal((5, channels, height, width), np.float32)
    x[4] = np.nan  # nor on what its neighbours hold
    (together,) = network.forward(x).values()
    for index in range(4):
        assert_close(*network.forward(x[index : index + 1]).values(), together[index : index + 1], 2e-5)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 2, 1, 1), (3, 4, 6, 1), (2, 3, 1, 9), (1, 1, 4, 4), (2, 5, 3, 3)])
def test_forward_takes_arrays_in_any_layout(backend, shape):
    text = "[net] channels={1} height={2} width={3} [upsample] stride=1 scale=2".format(*shape)
    network, x = network_of(engine_from_text(backend, text)), np.random.default_rng(0).random(shape, np.float32)
    spaced, last = np.repeat(x, 2, 3)[..., ::2], nhwc(x).transpose(0, 3, 1, 2)
    for given in (x, x.astype(np.float64), np.asfortranarray(x), spaced, last, x[::-1, ::-1].copy()[::-1, ::-1]):
        np.testing.assert_array_equal(network.forward(given)[0], 2 * x)


def test_a_primitive_without_a_gradient_rule_is_an_error():
    x, y, delta = Tensor.new(2, 3), Tensor.new(2, 3), Tensor.new(2, 3)
    with pytest.raises(NotImplementedError, match="Softmax"):
        backward_pass([Softmax(x, y), Seed(y, delta)], [x], -1)
