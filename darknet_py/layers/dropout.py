"""[dropout], with DropBlock."""

from collections.abc import Callable

import numpy as np

from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.graph import Pass
from darknet_py.plan.primitives import Dropout
from darknet_py.plan.tensor import DType, Tensor


def dropout(builder: LayerBuilder) -> Tensor:
    section, graph, x = builder.training_keys, builder.graph, builder.x
    probability = section.number("probability", 0.2, 0, 0.999999)
    builder.layer.summary = f"p = {probability:.3f}"
    relative = section.number("dropblock_size_rel", 0, 0, 1) * min(x.shape[1:3])
    block = section.integer("dropblock_size_abs", 0) or relative or 7
    blocks = section.flag("dropblock")
    if not (builder.mode.training and probability):
        return x
    if blocks:
        y = graph.multiply(x, graph.feed(x.shape, _block_masks(builder, probability, block)))
    else:
        seed = graph.feed((1,), lambda now: now.random.integers(2**31, size=1, dtype=np.int32), DType.INT32)
        graph.emit(Dropout(x, y := Tensor.new(*x.shape), seed, probability))
    if builder.layer.index:
        builder.layers[-2].y = y  # Darknet drops in place, so whoever reads the previous layer later sees the holes
    return y


def _block_masks(builder: LayerBuilder, probability: float, block: float) -> Callable[[Pass], np.ndarray]:
    (n, h, w, c), max_batches = builder.x.shape, builder.settings.schedule.max_batches

    def make(now: Pass) -> np.ndarray:
        """At most one block for each image and channel. Blocks grow larger and likelier over 85% of the run."""
        ramp = min(1.0, now.iteration / (0.85 * max_batches)) if max_batches else 1.0
        side = max(1, min(int(ramp * block), h, w))
        dropped = now.random.random((n, 1, 1, c)) < 1 - (1 - probability * ramp / side**2) ** (h * w)
        rows = np.arange(h)[:, None, None] - now.random.integers(h - side + 1, size=(n, 1, 1, c))
        columns = np.arange(w)[:, None] - now.random.integers(w - side + 1, size=(n, 1, 1, c))
        kept = ~(dropped & (rows // side == 0) & (columns // side == 0))
        return np.asarray(kept / np.maximum(kept.mean((1, 2, 3), keepdims=True), 1e-6), np.float32)

    return make
