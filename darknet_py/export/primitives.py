"""Translates the primitives of a plan for one image, so that every layer exports without code of its own.

Each buffer becomes an NCHW value with a batch in front. Views of whole channels are ordinary ONNX operators. Any
other view is a Gather from the flat buffer.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from darknet_py.export.tracing import Value, join
from darknet_py.formulas.activations import FUNCTIONS
from darknet_py.plan import primitives as p
from darknet_py.plan.fusion import is_channels
from darknet_py.plan.tensor import Buffer, Shape, Tensor

_NATIVE = {
    "leaky": lambda x: x.then("LeakyRelu", alpha=0.1),
    "relu": lambda x: x.then("Relu"),
    "relie": lambda x: x.then("LeakyRelu", alpha=0.01),
    "relu6": lambda x: x.then("Clip", 0.0, 6.0),
    "hardtan": lambda x: x.then("Clip", -1.0, 1.0),
    "elu": lambda x: x.then("Elu"),
    "logistic": lambda x: x.then("Sigmoid"),
    "tanh": lambda x: x.then("Tanh"),
    "swish": lambda x: x * x.then("Sigmoid"),
    "mish": lambda x: x * x.then("Softplus").then("Tanh"),
}


def _offsets(view: Tensor) -> np.ndarray:
    places = np.indices(view.shape, sparse=True)
    return np.asarray(view.offset + sum(place * stride for place, stride in zip(places, view.strides, strict=True)))


def _nhwc(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (math.prod(shape[:-1]), 1, 1, shape[-1])


def _padding_after(w: p.Window, x: Tensor, y: Tensor, least: int = 0) -> list[int]:
    """Below and to the right: as much as the last window needs."""
    ends = ((y.shape[1 + i] - 1) * w[2 + i] + (w[i] - 1) * w.dilation + 1 - w[4 + i] for i in range(2))
    return [max(least, end - side) for end, side in zip(ends, x.shape[1:3], strict=True)]


class Translation:
    def __init__(self, image: Tensor, value: Value, fixed: Mapping[Buffer, np.ndarray]) -> None:
        """`fixed` has the contents of every buffer that does not depend on the image."""
        self._fixed, self._input = fixed, value
        self._held = {image.buffer: (value, image.shape)}  # each with its NHWC shape
        self._pieces: dict[Buffer, list[tuple[Tensor, Value]]] = {}  # channels of a route that is not complete

    def constant(self, view: Tensor) -> np.ndarray:
        return self._fixed[view.buffer][_offsets(view)]

    def image(self, view: Tensor) -> Value:
        """As NCHW."""
        self._settle(view.buffer)
        (value, shape), wanted = self._held[view.buffer], _nhwc(view.shape)
        if view.dense and view.whole and wanted == shape:
            return value
        if is_channels(view) and view.shape[:3] == shape[:3]:
            return value.part(1, view.offset, view.offset + view.channels)
        return self._channels_first(self.elements(view), wanted)

    def elements(self, view: Tensor) -> Value:
        """In the view's own shape, with the batch in front."""
        flat = self._flat(view.buffer)
        return flat.reshape(*view.shape) if view.dense and view.whole else flat.then("Gather", _offsets(view), axis=1)

    def _channels_first(self, value: Value, shape: Shape) -> Value:
        if shape[1] * shape[2] == 1:
            return value.reshape(shape[3], 1, 1)
        return value.reshape(*shape[1:]).then("Transpose", perm=[0, 3, 1, 2])

    def _zeros(self, *shape: int) -> Value:
        one = self._input.then("ReduceMax", axes=[1, 2, 3]).reshape(*[1] * len(shape))
        return one * np.zeros(shape, np.float32)

    def _flat(self, buffer: Buffer) -> Value:
        self._settle(buffer)
        if buffer not in self._held:
            return self._zeros(buffer.size)
        value, shape = self._held[buffer]
        return (value if shape[1] * shape[2] == 1 else value.then("Transpose", perm=[0, 2, 3, 1])).reshape(buffer.size)

    def _settle(self, buffer: Buffer) -> None:
        pieces = sorted(self._pieces.pop(buffer, []), key=lambda piece: piece[0].offset)
        if pieces and sum(view.size for view, _ in pieces) == buffer.size:
            first = pieces[0][0]
            self._held[buffer] = join([value for _, value in pieces], 1), (*first.shape[:3], first.strides[2])
            return
        for view, value in pieces:
            self._scatter(view, value.then("Transpose", perm=[0, 2, 3, 1]))

    def _scatter(self, view: Tensor, value: Value) -> None:
        size, shape = view.buffer.size, (1, 1, 1, view.buffer.size)
        sources = np.arange(size)
        sources[_offsets(view).ravel()] = size + np.arange(view.size)
        flat = join([self._flat(view.buffer), value.reshape(view.size)], 1).then("Gather", sources, axis=1)
        self._held[view.buffer] = self._channels_first(flat, shape), shape

    def _put(self, view: Tensor, value: Value) -> None:
        """From NCHW."""
        if view.dense and view.whole:
            self._held[view.buffer] = value, _nhwc(view.shape)
        elif view.buffer in self._held:
            self._scatter(view, value.then("Transpose", perm=[0, 2, 3, 1]))
        else:
            self._pieces.setdefault(view.buffer, []).append((view, value))

    def add(self, op: p.Primitive) -> None:
        match op:
            case p.Convolve():
                self._put(op.y, self._convolve(op))
            case p.ConvolveBackwardData(window=w):
                weights = self.constant(op.weights).transpose(3, 2, 0, 1)
                self._put(
                    op.dx,
                    self.image(op.dy).then(
                        "ConvTranspose", weights, kernel_shape=w[:2], strides=w[2:4], pads=w[4:6] * 2
                    ),
                )
            case p.Activate():
                x = self.image(op.x)
                x = x * self.constant(op.scale)[:, None, None] if op.scale else x
                x = _apply(op.function, x + self.constant(op.shift)[:, None, None] if op.shift else x)
                self._put(op.y, x.then("MaxPool", kernel_shape=[2, 2], strides=[2, 2]) if op.pooled else x)
            case p.Pool():
                self._put(op.y, self._pool(op))
            case p.Softmax():
                rows = self.image(op.x).reshape(op.x.channels)
                rows = rows if op.temperature == 1 else rows / op.temperature
                self._put(op.y, rows.then("Softmax", axis=1).reshape(op.x.channels, 1, 1))
            case p.Contract():
                self._contract(op)
            case _:
                raise TypeError(f"{type(op).__name__} is not part of inference.")

    def _convolve(self, op: p.Convolve) -> Value:
        w, x, weights = op.window, self.image(op.x), self.constant(op.weights)
        if w.pad_y < 0:
            x = x.part(2, -w.pad_y, w.pad_y).part(3, -w.pad_x, w.pad_x)
        weights = weights * self.constant(op.scale) if op.scale else weights
        after = _padding_after(w, op.x, op.y, max(w.pad_y, 0))
        y = x.then(
            "Conv",
            weights.transpose(3, 2, 0, 1),
            *([self.constant(op.shift)] if op.shift else []),
            kernel_shape=w[:2],
            strides=w[2:4],
            pads=[*[max(w.pad_y, 0)] * 2, *after],
            dilations=[w.dilation] * 2,
            group=op.x.channels // op.weights.shape[2],
        )
        y = _apply(op.function, y)
        return y + self.image(op.addend) if op.addend else y

    def _pool(self, op: p.Pool) -> Value:
        w, x, (_, height, width, channels) = op.window, self.image(op.x), op.x.shape
        if not op.median:
            after = _padding_after(w, op.x, op.y)
            return x.then("MaxPool", kernel_shape=w[:2], strides=w[2:4], pads=[*w[4:6], *after])
        padded, inner = x.then("Pad", [0, 0, *w[4:6]] * 2), np.zeros((1, 1, height, width), np.float32)
        inner[..., w.pad_y : height - w.pad_y, w.pad_x : width - w.pad_x] = 1
        taps = [
            padded.part(2, a, a + height).part(3, b, b + width).reshape(1, channels, height, width)
            for a, b in np.ndindex(w[:2])
        ]
        median = join(taps, 1).then("TopK", [w.taps // 2 + 1], axis=1, outputs=2).part(1, w.taps // 2, w.taps // 2 + 1)
        return median.reshape(channels, height, width) * inner + x * (1 - inner)  # OpenCV 4 reads no BOOL tensor

    def _contract(self, op: p.Contract) -> None:
        y, a, factors = op.y, op.a, [factor for factor in (op.a, op.b) if factor]
        if a and not op.b and not op.addend and len(y.shape) == 6 and y.dense and a.dense and a.shape[2::2] == (1, 1):
            n, h, s, w, t, c = y.shape  # [upsample]
            larger = self.image(a.reshape(n, h, w, c)).then(
                "Resize",
                None,
                np.array([1, 1, s, t], np.float32),
                mode="nearest",
                nearest_mode="floor",
                coordinate_transformation_mode="asymmetric",
            )
            self._put(y.reshape(n, h * s, w * t, c), larger if op.scale == 1 else larger * op.scale)
            return
        space = np.broadcast_shapes(y.shape, *(factor.shape for factor in factors))
        moving = [view for view in (*factors, op.addend) if view and not view.buffer.fixed]
        as_images = len(space) == 4 and space[0] == 1 and all(is_channels(view) for view in (y, *moving))

        def operand(view: Tensor) -> Any:
            view = view[(None,) * (len(space) - len(view.shape))]
            if view.buffer.fixed:
                return self.constant(view).transpose(0, 3, 1, 2) if as_images else self.constant(view)
            return self.image(view) if as_images else self.elements(view)

        terms = [*map(operand, factors), *[op.scale] * (op.scale != 1 or not factors)]
        result: Any = math.prod(terms[1:], start=terms[0])
        sides = (1,) * (len(space) - len(y.shape)) + y.shape
        if summed := [axis for axis, side in enumerate(sides) if side < space[axis]]:
            result = result.then("ReduceSum", [(0, 2, 3, 1)[axis] if as_images else axis + 1 for axis in summed])
        if op.addend:
            result = result + operand(op.addend)
        elif not moving or np.broadcast_shapes(sides, *(view.shape for view in moving)) != np.broadcast_shapes(
            (1,) * len(space), *(view.shape for view in moving)
        ):
            result = self._zeros(*((sides[3], *sides[1:3]) if as_images else sides)) + result
        if as_images:
            self._put(y, result)
        elif y.dense and y.whole:
            self._put(y, self._channels_first(result, _nhwc(y.shape)))
        else:
            self._scatter(y, result)


def _apply(function: str, x: Value) -> Value:
    return _NATIVE.get(function, FUNCTIONS[function].value)(x)
