"""A classifier's heads: [softmax] and [cost]."""

import numpy as np

from darknet_py.layers.site import Site
from darknet_py.plan.primitives import Loss, Seed, Softmax
from darknet_py.plan.tensor import Tensor


def _compare(site: Site, output: Tensor, rule: str, scale: float) -> None:
    """Gives the flat `output` its delta, and the layer its costs."""
    target = site.graph.feed(output.shape, lambda now: np.asarray(now.truth, np.float32))
    delta, site.layer.costs = Tensor.new(*output.shape), Tensor.new(output.shape[0])
    site.graph.emit(Loss(output, target, delta, site.layer.costs, rule, scale * site.mode.loss_scale))
    site.graph.emit(Seed(output, delta))


def softmax(site: Site) -> Tensor:
    """Its delta goes straight to the logits. Before a [cost] it adds none of its own, so that t - p counts once."""
    section, graph = site.section, site.graph
    if "tree" in section:
        raise section.fault("tree", "softmax trees are not implemented.")
    section.refuse("spatial")
    logits, groups = graph.flatten(site.x), section.integer("groups", 1, low=1)
    if logits.channels % groups:
        raise section.fault("groups", f"must divide the {logits.channels} inputs.")
    y, rows = Tensor.new(*logits.shape), (-1, logits.channels // groups)
    graph.emit(Softmax(logits.reshape(*rows), y.reshape(*rows), section.number("temperature", 1, low=1e-30)))
    graph.redirect(y, logits)
    before_cost = [following.name for following in site.cfg.layers[site.layer.index + 1 :][:1]] == ["cost"]
    if not section.flag("noloss") and site.mode.training and not before_cost:
        _compare(site, y, "cross_entropy", 1.0)
    return graph.unflatten(y, site.x.shape)


def cost(site: Site) -> Tensor:
    section = site.section
    section.refuse("ratio", "thresh")
    rule = section.choice("type", "sse", ("sse", "masked", "smooth"))
    scale = section.number("scale", 1)
    if site.mode.training:
        _compare(site, site.graph.flatten(site.x), rule, scale)
    return site.x
