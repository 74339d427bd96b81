"""A classifier's heads: [softmax] and [cost]."""

import numpy as np

from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.primitives import Loss, Seed, Softmax
from darknet_py.plan.tensor import Tensor


def _compare(builder: LayerBuilder, output: Tensor, rule: str, scale: float) -> None:
    """Gives the flat `output` its delta, and the layer its costs."""
    target = builder.graph.feed(output.shape, lambda now: np.asarray(now.truth, np.float32))
    delta, builder.layer.costs = Tensor.new(*output.shape), Tensor.new(output.shape[0])
    builder.graph.emit(Loss(output, target, delta, builder.layer.costs, rule, scale * builder.mode.loss_scale))
    builder.graph.emit(Seed(output, delta))


def softmax(builder: LayerBuilder) -> Tensor:
    """Its delta goes straight to the logits. Before a [cost] it adds none of its own, so that t - p counts once."""
    section, graph = builder.section, builder.graph
    if "tree" in section:
        raise section.fault("tree", "softmax trees are not implemented.")
    section.refuse("spatial")
    logits, groups = graph.flatten(builder.x), section.integer("groups", 1, low=1)
    if logits.channels % groups:
        raise section.fault("groups", f"must divide the {logits.channels} inputs.")
    y, rows = Tensor.new(*logits.shape), (-1, logits.channels // groups)
    graph.emit(Softmax(logits.reshape(*rows), y.reshape(*rows), section.number("temperature", 1, low=1e-30)))
    graph.redirect(y, logits)
    before_cost = [following.name for following in builder.cfg.layers[builder.layer.index + 1 :][:1]] == ["cost"]
    if not section.flag("noloss") and builder.mode.training and not before_cost:
        _compare(builder, y, "cross_entropy", 1.0)
    return graph.unflatten(y, builder.x.shape)


def cost(builder: LayerBuilder) -> Tensor:
    section = builder.training_keys
    section.refuse("ratio", "thresh")
    rule = section.choice("type", "sse", ("sse", "masked", "smooth"))
    scale = section.number("scale", 1)
    if builder.mode.training:
        _compare(builder, builder.graph.flatten(builder.x), rule, scale)
    return builder.x
