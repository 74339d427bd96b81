"""[flow_loss]: compares a predicted optical flow with the true one, brought down to its size."""

import functools

import numpy as np

from darknet_py.formats.cfg import Section
from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.graph import Pass
from darknet_py.plan.primitives import Seed
from darknet_py.plan.tensor import Tensor


@functools.lru_cache(maxsize=64)
def _triangles(outputs: int, inputs: int) -> np.ndarray:
    """[output][input] weights, with aligned corners. A triangle is as wide as the scale factor to each side."""
    factor = (inputs - 1) / (outputs - 1) if outputs > 1 else inputs
    centres = np.arange(outputs) * factor if outputs > 1 else np.array([(inputs - 1) / 2])
    return np.maximum(0, 1 - np.abs(np.arange(inputs) - centres[:, None]) / max(factor, 1)).astype(np.float32)


def downsample(flows: np.ndarray, height: int, width: int) -> np.ndarray:
    """NHWC. A pixel is NaN where its unknown samples weigh more than half of the known ones."""
    rows, columns = _triangles(height, flows.shape[1]), _triangles(width, flows.shape[2])

    def filtered(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("jw,niwc->nijc", columns, np.einsum("ih,nhwc->niwc", rows, values)))

    known, everything = np.isfinite(flows), np.outer(rows.sum(1), columns.sum(1))[..., None]
    weight = everything if known.all() else filtered(known.astype(np.float32))
    mean = filtered(np.where(known, flows, np.float32(0))) / np.maximum(weight, 1e-30)
    return np.where(everything - weight > weight / 2, np.float32(np.nan), mean)


def flow_loss(builder: LayerBuilder) -> Tensor:
    """Passes its input on. The network predicts the flow in input pixels, times flow_scale."""
    section, graph, x = builder.section, builder.graph, builder.x
    weight = section.number("loss_weight", 1, low=0)
    scale = read_flow_scale(builder.layer.section)
    per_location = section.flag("l2_per_location")
    if x.channels != 2:
        raise section.fault(None, f"needs a flow of 2 channels, not {x.channels}. Set filters=2 before it.")
    if not builder.mode.training:
        return x

    def target_and_mask(now: Pass) -> np.ndarray:
        target = downsample(np.asarray(now.truth), x.shape[1], x.shape[2]) * np.float32(scale)
        known = np.broadcast_to(np.isfinite(target).all(-1, keepdims=True), target.shape)
        return np.stack([np.where(known, target, 0), known]).astype(np.float32)

    fed = graph.feed((2, *x.shape), target_and_mask)
    error, known = graph.multiply(fed[0], scale=-1.0, plus=x), fed[1]
    if per_location:
        distances = graph.activate(graph.add(graph.total(graph.multiply(error, error), (3,)), 0.01), "root")
        costs = graph.total(distances, (1, 2), known[:, :, :, :1], weight)
    else:
        costs = graph.total(graph.activate(error, "magnitude"), (1, 2, 3), known, weight)
    builder.layer.costs = costs
    graph.emit(Seed(costs, graph.constant(np.full(costs.shape, -builder.mode.loss_scale))))
    return x


def read_flow_scale(section: Section) -> float:
    return section.number("flow_scale", 0.05, low=1e-12)
