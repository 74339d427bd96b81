"""The rare options of a convolution, composed from general primitives."""

import math

import numpy as np

from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.graph import Graph, Pass
from darknet_py.plan.primitives import Redirect, Window
from darknet_py.plan.tensor import Tensor


def binary_weights(graph: Graph, weights: Tensor) -> Tensor:
    """Plus or minus each filter's mean magnitude; plus where a weight is above 0. The float weights get the delta."""
    mean = graph.total(graph.activate(weights, "magnitude"), (0, 1, 2), scale=weights.channels / weights.size)
    opposite = graph.activate(graph.multiply(weights, scale=-1.0), "sign")
    return graph.redirect(graph.multiply(opposite, mean, scale=-1.0), weights)


def binary_input(builder: LayerBuilder, x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Plus or minus 1. Darknet's bit-packed inference has no 0, so there the padding is -1."""
    signs = builder.graph.activate(x, "sign")
    if builder.mode.training or window.pad_y <= 0:
        return signs, window
    return builder.graph.padded(signs, window.pad_y, -1.0), window._replace(pad_y=0, pad_x=0)


def with_coordinates(builder: LayerBuilder, y: Tensor) -> Tensor:
    """coordconv: the first three channels become each pixel's u, v and radius, and pass no delta back."""
    _, height, width, channels = y.shape

    def planes() -> np.ndarray:
        v, u = np.meshgrid(2 * np.arange(height) / height - 1, 2 * np.arange(width) / width - 1, indexing="ij")
        return np.stack([u, v, np.hypot(u, v)], -1)[..., :channels]

    result = Tensor.new(*y.shape)
    builder.graph.write(result[:, :, :, :3], builder.graph.computed((height, width, min(channels, 3)), planes))
    if channels > 3:
        builder.graph.write(result[:, :, :, 3:], y[:, :, :, 3:])
    return result


def excited(builder: LayerBuilder, y: Tensor) -> Tensor:
    """assisted_excitation: early in a run, adds the mean over the channels at the pixels inside a true box."""
    (batch, height, width, channels), schedule = y.shape, builder.settings.schedule
    last = builder.section.integer("assisted_excitation", 0)
    first, last, period = (
        (0, schedule.max_batches // 2, schedule.max_batches)
        if last == 1
        else (schedule.burn_in, last, schedule.burn_in + last)
    )

    def strengths(now: Pass) -> np.ndarray:
        inside = np.zeros((batch, height, width, 1), np.float32)
        for image, boxes in enumerate(now.truth if first <= now.iteration <= last else ()):
            for _, x, y, w, h in boxes if np.ndim(boxes) == 2 else ():  # a classifier has no boxes
                rows = slice(max(0, math.floor((y - h / 2) * height)), math.ceil((y + h / 2) * height))
                columns = slice(max(0, math.floor((x - w / 2) * width)), math.ceil((x + w / 2) * width))
                inside[image, rows, columns] = (1 + math.cos(math.pi * now.iteration / max(period, 1))) / 2
        return inside

    mean = builder.graph.redirect(builder.graph.total(y, (3,), scale=1 / channels), None)
    return builder.graph.multiply(mean, builder.graph.feed(mean.shape, strengths), plus=y)


def with_finite_delta(graph: Graph, x: Tensor) -> Tensor:
    """try_fix_nan: a copy of x whose delta has zeros in place of NaN and infinity."""
    copy = graph.multiply(x)
    graph.emit(Redirect(copy, x, function="finite_or_zero"))
    return copy


def repaired_output(builder: LayerBuilder, y: Tensor) -> Tensor:
    """try_fix_nan: a non-finite output becomes 1 / (its index + 1), and the delta is clipped to 1."""
    graph, (n, h, w, c) = builder.graph, y.shape
    fillers = graph.computed(y.shape, lambda: 1 / np.arange(1, y.size + 1).reshape(n, c, h, w).transpose(0, 2, 3, 1))
    repaired = graph.multiply(graph.activate(y, "count_non_finite"), fillers, plus=graph.activate(y, "finite_or_zero"))
    graph.emit(Redirect(repaired, y, function="hardtan", limit=builder.mode.loss_scale))
    return repaired
