"""Layers with several inputs: [route], [shortcut], [scale_channels] and [sam]."""

from darknet_py.layers.activation import activate, below_maximum, logistic_factor, normalized, read_activation
from darknet_py.layers.builder import LayerBuilder
from darknet_py.layers.layer import Layer
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import DarknetError


class SizeMismatchError(DarknetError):
    """Inputs of one layer differ in height or width, which another network size may mend."""


def _describe(layers: list[Layer]) -> str:
    return ", ".join(f"layer {x.index} is {x.y.shape[2]}x{x.y.shape[1]}x{x.y.channels}" for x in layers)


def route(builder: LayerBuilder) -> Tensor:
    section, layers = builder.section, builder.earlier("layers")
    sources = [builder.output_of(layer) for layer in layers]
    groups = section.integer("groups", 1, low=1)
    group = section.integer("group_id", 0, high=groups - 1)
    builder.layer.summary = " ".join(str(layer.index) for layer in layers) + (
        f"  {group}/{groups}" if groups > 1 else ""
    )
    if len({source.shape[1:3] for source in sources}) > 1:
        message = section.describe("layers", f"cannot join maps of different sizes: {_describe(layers)}.")
        builder.faults.append(SizeMismatchError(message))
        return Tensor.new(*sources[-1].shape[:3], sum(source.channels for source in sources) // groups)
    if any(source.channels % groups for source in sources):
        raise section.fault("groups", f"must divide the channels of every source: {_describe(layers)}.")
    if len(sources) == groups == 1:
        return sources[0]
    y = Tensor.new(*sources[0].shape[:3], sum(source.channels for source in sources) // groups)
    at = 0
    for source in sources:
        count = source.channels // groups
        builder.graph.write(y[:, :, :, at : at + count], source[:, :, :, group * count : (group + 1) * count])
        at += count
    return y


def shortcut(builder: LayerBuilder) -> Tensor:
    section, graph, x, layers = builder.section, builder.graph, builder.x, builder.earlier("from")
    sources = [builder.output_of(layer) for layer in layers]
    weights = _mixing_weights(builder, len(layers) + 1)
    alpha, beta = section.number("alpha", 1), section.number("beta", 1)
    builder.layer.summary = " ".join(str(layer.index) for layer in layers)
    if [source.shape for source in sources] == [x.shape] and not weights:
        y = graph.multiply(sources[0], scale=beta, plus=x if alpha == 1 else graph.multiply(x, scale=alpha))
        return activate(builder, y, read_activation(builder, "linear"))
    y = Tensor.new(*x.shape)
    graph.write(y, x, weights and weights[:, 0])
    for index, source in enumerate(sources, 1):
        # Maps of different sizes meet at every r-th pixel of the larger, and in the channels that both have.
        here = max(1, x.shape[2] // source.shape[2])
        there = max(1, source.shape[2] // x.shape[2])
        rows = min(len(range(0, x.shape[1], here)), len(range(0, source.shape[1], there)), x.shape[1], source.shape[1])
        common = (slice(None), slice(rows), *(slice(min(x.shape[a], source.shape[a])) for a in (2, 3)))
        target = y[:, ::here, ::here][common]
        weight = weights and weights[: source.channels, index]
        if alpha != 1:
            graph.write(target, x[:, ::here, ::here][common], scale=alpha - 1, add=True)
        graph.write(target, source[:, ::there, ::there][common], weight, beta, add=True)
    return activate(builder, y, read_activation(builder, "linear"))


def _mixing_weights(builder: LayerBuilder, inputs: int) -> Tensor | None:
    """[channel, or 1][input]. The deltas of normalised weights follow Darknet's GPU rules."""
    section, graph = builder.section, builder.graph
    kind = section.choice("weights_type", "none", ("none", "per_feature", "per_layer", "per_channel"))
    normalization = section.choice("weights_normalization", "none", ("none", "relu", "avg_relu", "softmax"))
    if kind == "none":
        return None
    raw = builder.parameter("mixing", 1.0, inputs, builder.x.channels if kind == "per_channel" else 1, axes=(1, 0))
    if normalization == "softmax":
        weights = normalized(graph, graph.activate(below_maximum(graph, raw), "exponential"))
        return graph.redirect(weights, raw, logistic_factor(graph, weights))
    if normalization == "none":
        return raw
    weights = normalized(graph, graph.add(graph.activate(graph.add(raw, -0.001), "relu"), 0.001))
    return graph.redirect(weights, raw, weights)


def _scaled(builder: LayerBuilder, expected: str) -> Tensor:
    """The source times the previous layer, which matches it in the `expected` axes and is 1 in the others."""
    layer = builder.earlier("from")[0]
    source, builder.layer.summary = builder.output_of(layer), str(layer.index)
    if builder.x.shape != tuple(n if axis in expected else 1 for axis, n in zip("nhwc", source.shape, strict=True)):
        raise SizeMismatchError(
            builder.section.describe("from", f"shapes do not fit: {_describe([builder.layers[-2], layer])}.")
        )
    return activate(builder, builder.graph.multiply(source, builder.x), read_activation(builder, "linear"))


def scale_channels(builder: LayerBuilder) -> Tensor:
    return _scaled(builder, "nhw" if builder.section.flag("scale_wh") else "nc")


def sam(builder: LayerBuilder) -> Tensor:
    return _scaled(builder, "nhwc")
