"""A convolution and its input gradient as one kind of problem, so that a backend needs one kernel for both."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.plan.primitives import Convolve, ConvolveBackwardData, ConvolveBackwardWeights, Window
from darknet_py.plan.tensor import Tensor


class Geometry(NamedTuple):
    """Tap (a, b) of output (i, j) reads input row i * stride_y + origin_y + a * step_y, and likewise for columns.

    All ints, in the order of Geometry in kernels/common.cuh.
    """

    images: int
    in_height: int
    in_width: int
    out_height: int
    out_width: int
    groups: int
    channels: int  # in one group, like filters
    filters: int
    taps_y: int
    taps_x: int
    stride_y: int
    stride_x: int
    origin_y: int
    origin_x: int
    step_y: int
    step_x: int
    in_pitch: int  # floats from one input pixel to the next


class Correlation(NamedTuple):
    geometry: Geometry
    x: Tensor  # NHWC; it may be some channels of a wider tensor
    weights: Tensor  # [taps_y][taps_x][group][channel][filter], with any strides
    y: Tensor  # NHWC, but rows and pixels may be spaced out
    addend: Tensor | None  # laid out like y
    scale: Tensor | None = None
    shift: Tensor | None = None
    function: str = "linear"
    pooled: bool = False  # y has the maximum of each 2x2 block. Only a CPU asks for that


def window_geometry(x: Tensor, y: Tensor, window: Window, groups: int) -> Geometry:
    return Geometry(
        images=x.shape[0],
        in_height=x.shape[1],
        in_width=x.shape[2],
        out_height=y.shape[1],
        out_width=y.shape[2],
        groups=groups,
        channels=x.channels // groups,
        filters=y.channels // groups,
        taps_y=window.size_y,
        taps_x=window.size_x,
        stride_y=window.stride_y,
        stride_x=window.stride_x,
        origin_y=-window.pad_y,
        origin_x=-window.pad_x,
        step_y=window.dilation,
        step_x=window.dilation,
        in_pitch=x.strides[2],
    )


def weight_gradient_geometry(op: ConvolveBackwardWeights) -> Geometry:
    return window_geometry(op.x, op.dy, op.window, op.x.channels // op.dweights.shape[2])


def correlations(op: Convolve | ConvolveBackwardData) -> Iterator[Correlation]:
    x, y = (op.x, op.y) if isinstance(op, Convolve) else (op.dx, op.dy)
    forward = window_geometry(x, y, op.window, x.channels // op.weights.shape[2])
    weights = op.weights.reshape(*op.weights.shape[:3], forward.groups, -1).transpose(0, 1, 3, 2, 4)
    if isinstance(op, Convolve):
        yield Correlation(
            geometry=forward,
            x=x,
            weights=weights,
            y=y,
            addend=op.addend,
            scale=op.scale,
            shift=op.shift,
            function=op.function,
        )
        return
    # Input pixels that are a stride apart meet the same taps. Each such phase is a correlation at stride 1.
    for rows, taps_y, origin_y, step_y in _phases(x.shape[1], *op.window[0:6:2], op.window.dilation):
        for columns, taps_x, origin_x, step_x in _phases(x.shape[2], *op.window[1:6:2], op.window.dilation):
            dx, taps = x[:, rows, columns], weights[taps_y, taps_x].transpose(0, 1, 2, 4, 3)
            geometry = forward._replace(
                in_height=y.shape[1],
                in_width=y.shape[2],
                out_height=dx.shape[1],
                out_width=dx.shape[2],
                channels=forward.filters,
                filters=forward.channels,
                taps_y=taps.shape[0],
                taps_x=taps.shape[1],
                stride_y=1,
                stride_x=1,
                origin_y=origin_y,
                origin_x=origin_x,
                step_y=step_y,
                step_x=step_x,
                in_pitch=y.strides[2],
            )
            yield Correlation(geometry, y, taps, dx, op.addend[:, rows, columns] if op.addend else None)


def _phases(length: int, *window: int) -> Iterator[tuple[slice, slice, int, int]]:
    size, stride, pad, dilation = window
    shared = math.gcd(stride, dilation)
    for phase in range(min(stride, length)):
        last = max((tap for tap in range(size) if (phase + pad - tap * dilation) % stride == 0), default=None)
        taps = slice(0, 0) if last is None else slice(last, None, -stride // shared)
        yield slice(phase, None, stride), taps, (phase + pad - (last or 0) * dilation) // stride, dilation // shared
