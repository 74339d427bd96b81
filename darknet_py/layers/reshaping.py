"""Layers that move values: [upsample], [reorg], [reorg3d], [crop] and [empty]."""

from collections.abc import Callable

import numpy as np

from darknet_py.layers.builder import LayerBuilder
from darknet_py.layers.joining import SizeMismatchError
from darknet_py.plan.graph import Pass
from darknet_py.plan.tensor import Tensor


def empty(builder: LayerBuilder) -> Tensor:
    return builder.x


def upsample(builder: LayerBuilder) -> Tensor:
    """A negative stride sums blocks instead."""
    (n, h, w, c), stride = builder.x.shape, builder.section.integer("stride", 2, -256, 256)
    s = abs(stride)
    scale = builder.section.number("scale", 1)
    builder.layer.summary = f"{'':15}{stride:3d}x"
    if stride == 0:
        raise builder.section.fault("stride", "must not be 0.")
    if stride > 0:
        y = Tensor.new(n, h * s, w * s, c)
        builder.graph.write(y.reshape(n, h, s, w, s, c), builder.x[:, :, None, :, None], scale=scale)
        return y
    builder.require_size(h // s, w // s)
    blocks = builder.graph.dense(builder.x[:, : h // s * s, : w // s * s]).reshape(n, h // s, s, w // s, s, c)
    return builder.graph.total(blocks, (2, 4), scale=scale).reshape(n, h // s, w // s, c)


def _read_reorg(builder: LayerBuilder) -> tuple[int, bool, tuple[int, int, int, int]]:
    """The stride, whether it is reversed, and the shape of the side with the larger map."""
    n, h, w, c = builder.x.shape
    s = builder.section.integer("stride", 1, 1, 256)
    reverse = builder.section.flag("reverse")
    builder.section.refuse("flatten", "extra")
    builder.layer.summary = f"{'':16}/{s:2d}"
    if c % (s * s) and (reverse or builder.layer.kind == "reorg"):
        raise builder.section.fault("stride", f"its square must divide the {c} input channels.")
    if not reverse and (h % s or w % s):
        raise SizeMismatchError(builder.section.describe("stride", f"must divide the sides of the {w}x{h} input."))
    return s, reverse, (n, h * s, w * s, c // (s * s)) if reverse else (n, h, w, c)


def reorg3d(builder: LayerBuilder) -> Tensor:
    """Space to depth."""
    s, reverse, (n, h, w, c) = _read_reorg(builder)
    small = (n, h // s, w // s, s * s * c)
    blocks = (n, h // s, w // s, s, s, c) if reverse else (n, h // s, s, w // s, s, c)
    return builder.graph.dense(builder.x.reshape(*blocks).transpose(0, 1, 3, 2, 4, 5)).reshape(
        *((n, h, w, c) if reverse else small)
    )


def reorg(builder: LayerBuilder) -> Tensor:
    """Not space to depth: YOLOv2's weights depend on Darknet reading its flat buffer with the wrong shape."""
    s, reverse, (n, h, w, c) = _read_reorg(builder)
    if reverse:  # this way round, it is plain depth to space
        return reorg3d(builder)
    graph, flat = builder.graph, builder.graph.flatten(builder.x)
    moved = graph.dense(flat.reshape(n, -1, h, s, w, s).transpose(0, 3, 5, 1, 2, 4))
    return graph.unflatten(moved, (n, h // s, w // s, c * s * s))


def crop(builder: LayerBuilder) -> Tensor:
    """The centre, or in training a random place, mapped to 2x - 1 unless noadjust."""
    section, graph, x, (n, h, w, c) = builder.section, builder.graph, builder.x, builder.x.shape
    height = section.integer("crop_height", 1, low=1)
    width = section.integer("crop_width", 1, low=1)
    builder.require_size(h - height + 1, w - width + 1)
    section.ignore("angle", "saturation", "exposure")  # the loader applies them
    flip, shift = section.flag("flip"), section.number("shift", 0)
    gain, offset = (1.0, 0.0) if section.flag("noadjust") else (2.0, -1.0)
    if not builder.mode.training:
        centre = x[:, (h - height) // 2 :, (w - width) // 2 :][:, :height, :width]
        return graph.add(graph.multiply(centre, scale=gain), offset)

    def selection(kept: int, side: int, may_flip: bool) -> Callable[[Pass], np.ndarray]:
        def make(now: Pass) -> np.ndarray:
            matrix = np.eye(kept, side, int(now.random.integers(side - kept + 1)), np.float32)
            return matrix[::-1] if may_flip and now.random.random() < 0.5 else matrix

        return make

    # The plan is static, so the place arrives as two matrices of zeros and ones.
    rows = graph.total(x.reshape(n, 1, h, w * c), (2,), graph.feed((height, h, 1), selection(height, h, False)))
    y = graph.total(rows.reshape(n, height, 1, w, c), (3,), graph.feed((width, w, 1), selection(width, w, flip)), gain)
    offsets = graph.feed((n, 1, 1, c), lambda now: (2 * now.random.random((n, c), np.float32) - 1) * shift + offset)
    return graph.add(y.reshape(n, height, width, c), offsets)
