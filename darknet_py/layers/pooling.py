"""[maxpool], [local_avgpool], [avgpool] and [median]."""

import numpy as np

from darknet_py.layers.activation import activate, read_activation
from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.primitives import Window
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div

LARGEST = 4096


def read_strides(builder: LayerBuilder) -> tuple[int, int]:
    stride = builder.section.integer("stride", 1, 1, LARGEST)
    return builder.section.integer("stride_y", stride, 1, LARGEST), builder.section.integer(
        "stride_x", stride, 1, LARGEST
    )


def _read_window(builder: LayerBuilder, strides: tuple[int, int]) -> tuple[Window, int, int]:
    """`padding` is the total of both sides, and the odd pixel goes right and down."""
    size = builder.section.integer("size", builder.section.integer("stride", 1), 1, LARGEST)
    padding = builder.section.integer("padding", size - 1, high=2 * (size - 1))
    builder.section.ignore("pad")
    height, width = ((builder.x.shape[1 + i] + padding - size) // strides[i] + 1 for i in range(2))
    builder.require_size(height, width)
    builder.layer.summary = f"{'':11}{size:2d} x{size:2d}/{strides[1]:2d}"
    return Window(size, size, *strides, padding // 2, padding // 2), height, width


def _filter_channels(
    builder: LayerBuilder, x: Tensor, taps: np.ndarray, window: Window, height: int, width: int
) -> Tensor:
    weights = builder.graph.constant(np.broadcast_to(taps[..., None, None], (*taps.shape, 1, x.channels)))
    return builder.graph.convolve(x, weights, window, height, width)


def blur(builder: LayerBuilder, x: Tensor, strides: tuple[int, int]) -> Tensor:
    """antialiasing: the layer has run at stride 1, and a fixed blur takes the stride."""
    side, padding = ([0.5, 0.5], 0) if builder.section.integer("antialiasing", 0) == 2 else ([0.25, 0.5, 0.25], 1)
    height, width = ((x.shape[1 + i] + 2 * padding - len(side)) // strides[i] + 1 for i in range(2))
    builder.require_size(height, width)
    window = Window(len(side), len(side), *strides, padding, padding)
    return _filter_channels(builder, x, np.outer(side, side), window, height, width)


def _maximum_over_depth(builder: LayerBuilder, kept: int) -> Tensor:
    """Output channel g is the maximum of channels g, g + kept, and so on."""
    x, depth = builder.x, ceil_div(builder.x.channels, kept)
    padded = Tensor.new(*x.shape[:3], depth * kept)
    builder.graph.write(padded, None, scale=-3e38)
    builder.graph.write(padded[:, :, :, : x.channels], x)
    return builder.graph.pool(padded.reshape(-1, 1, depth, kept), Window(1, depth), 1, 1).reshape(*x.shape[:3], kept)


def maxpool(builder: LayerBuilder) -> Tensor:
    section, x, strides = builder.section, builder.x, read_strides(builder)
    antialiasing = section.flag("antialiasing")
    kept = section.integer("out_channels", 1, 1, x.channels)
    window, height, width = _read_window(builder, (1, 1) if antialiasing else strides)
    by_depth = section.flag("maxpool_depth")
    y = _maximum_over_depth(builder, kept) if by_depth else builder.graph.pool(x, window, height, width)
    return blur(builder, y, strides) if antialiasing else y


def local_avgpool(builder: LayerBuilder) -> Tensor:
    """The mean of the taps that are inside the image."""
    x, (window, height, width) = builder.x, _read_window(builder, read_strides(builder))

    def inside(axis: int, outputs: int) -> np.ndarray:
        starts = np.arange(outputs) * window[2 + axis] - window.pad_y
        return np.maximum(np.minimum(starts + window.size_y, x.shape[1 + axis]) - np.maximum(starts, 0), 1)

    sums = _filter_channels(builder, x, np.broadcast_to(1.0, window[:2]), window, height, width)
    weights = builder.graph.computed((height, width, 1), lambda: 1 / np.outer(inside(0, height), inside(1, width)))
    return builder.graph.multiply(sums, weights)


def avgpool(builder: LayerBuilder) -> Tensor:
    return builder.graph.total(builder.x, (1, 2), scale=1 / (builder.x.shape[1] * builder.x.shape[2]))


def median(builder: LayerBuilder) -> Tensor:
    size = builder.section.integer("size", 3, 1, 15)
    if size % 2 == 0:
        raise builder.section.fault("size", "must be odd, so that the window has a centre.")
    builder.layer.summary = f"{'':11}{size:2d} x{size:2d}/ 1"
    window = Window(size, size, 1, 1, size // 2, size // 2)
    y = builder.graph.pool(builder.x, window, builder.x.shape[1], builder.x.shape[2], median=True)
    return activate(builder, y, read_activation(builder, "linear"))
