"""Layers without shared weights: [connected], [local] and [implicit]."""

import itertools
import math

from darknet_py.layers.activation import activate, declare_norm, read_activation
from darknet_py.layers.builder import LayerBuilder, uniform
from darknet_py.layers.convolution import TO_BACKEND_ORDER
from darknet_py.plan.primitives import Window
from darknet_py.plan.tensor import Tensor


def connected(builder: LayerBuilder) -> Tensor:
    """A 1x1 convolution of one long pixel. The weights are reordered to suit NHWC, so x needs no copy."""
    batch, height, width, channels = builder.x.shape
    outputs = builder.section.integer("output", 1, low=1)
    bias = builder.parameter("bias", 0.0, outputs)
    initial = uniform(math.sqrt(2 / (height * width * channels)))
    weights = builder.parameter("weights", initial, outputs, channels, height, width, axes=TO_BACKEND_ORDER)
    norm = declare_norm(builder, outputs, builder.section.flag("batch_normalize"))
    builder.layer.operations, builder.layer.summary = 2 * weights.size, f"{outputs:5d}"
    sums = builder.graph.convolve(
        builder.x.reshape(batch, 1, 1, -1), weights.reshape(1, 1, -1, outputs), Window(1, 1), 1, 1
    )
    return activate(builder, sums, read_activation(builder, "logistic"), bias, norm)


def local(builder: LayerBuilder) -> Tensor:
    """A convolution with separate weights at each position."""
    section, graph, x = builder.section, builder.graph, builder.x
    filters = section.integer("filters", 1, low=1)
    border = section.integer("pad", 0, high=64)
    size, stride = (section.integer(key, 1, 1, 64) for key in ("size", "stride"))
    height, width = ((side - (1 if border else size)) // stride + 1 for side in x.shape[1:3])
    builder.require_size(height, width)
    bias = builder.parameter("bias", 0.0, filters, height, width, axes=(1, 2, 0))
    initial = uniform(math.sqrt(2 / (size * size * x.channels)))
    shape = (height, width, filters, x.channels, size, size)
    weights = builder.parameter("weights", initial, *shape, axes=(4, 5, 0, 1, 3, 2))  # [ky][kx][i][j][channel][filter]
    builder.layer.operations = 2 * weights.size
    builder.layer.summary = f"{filters:5d}      {size:2d} x{size:2d}/{stride:2d}"
    margin = max(border, size)
    padded = graph.padded(x, margin)[:, margin - border :, margin - border :]
    sums = Tensor.new(x.shape[0], *bias.shape)
    graph.write(sums, bias)
    for a, b in itertools.product(range(size), repeat=2):
        under_tap = padded[:, a::stride, b::stride][:, :height, :width, :, None]
        graph.write(sums[:, :, :, None], under_tap, weights[a, b], add=True)
    return activate(builder, sums, read_activation(builder, "logistic"))


def implicit(builder: LayerBuilder) -> Tensor:
    """Ignores its input, and outputs its weights."""
    section = builder.section
    filters = section.integer("filters", 128, low=1)
    atoms = section.integer("atoms", 1, low=1)
    initial = uniform(section.number("std", 0.2), section.number("mean", 0))
    weights = builder.parameter("weights", initial, filters, atoms, axes=(1, 0))
    y = Tensor.new(builder.mode.batch, atoms, 1, filters)
    builder.graph.write(y, weights[:, None])
    return y
