"""The forward pass as layers write it down: calls that record primitives and return their results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from darknet_py.plan import primitives as p
from darknet_py.plan.tensor import DType, Shape, Tensor


class Pass(NamedTuple):
    """What the host knows about one training pass."""

    truth: Any  # for each image: class targets, boxes, or a flow
    random: np.random.Generator
    iteration: int  # those completed


class Graph:
    def __init__(self) -> None:
        self.ops: list[p.Primitive] = []
        self.layer = -1  # the one being built
        self.constants: dict[Tensor, Callable[[], Any]] = {}
        self.feeds: dict[Tensor, Callable[[Pass], np.ndarray]] = {}

    def emit(self, op: p.Primitive) -> None:
        op.layer = self.layer
        self.ops.append(op)

    def constant(self, values: Any) -> Tensor:
        return self.computed(np.shape(values), lambda: values)

    def computed(self, shape: Shape, make: Callable[[], Any]) -> Tensor:
        """A constant that may be large, and so is not made until the plan has memory."""
        tensor = Tensor.new(*shape, fixed=True)
        self.constants[tensor] = make
        return tensor

    def feed(self, shape: Shape, make: Callable[[Pass], np.ndarray], dtype: DType = DType.FLOAT32) -> Tensor:
        """A tensor that the host fills before each training pass."""
        tensor = Tensor.new(*shape, dtype=dtype)
        self.feeds[tensor] = make
        return tensor

    def convolve(self, x: Tensor, weights: Tensor, window: p.Window, height: int, width: int) -> Tensor:
        y = Tensor.new(x.shape[0], height, width, weights.channels)
        self.emit(p.Convolve(x, weights, y, window))
        return y

    def activate(self, x: Tensor, function: str, shift: Tensor | None = None) -> Tensor:
        if function == "linear" and shift is None:
            return x
        y = _result(x.shape, x, shift)
        self.emit(p.Activate(x, y, function, shift=shift))
        return y

    def normalize(self, x: Tensor, function: str, arrays: list[Tensor], keep: float | None) -> Tensor:
        """arrays are gamma, beta and the rolling mean and variance, which are used if `keep` is None."""
        gamma, beta, mean, variance = arrays
        batch = None if keep is None else x
        norm = p.NormCoefficients(
            x=batch,
            gamma=gamma,
            beta=beta,
            rolling_mean=mean,
            rolling_variance=variance,
            y=_result((4, x.channels), batch, gamma),
            keep=keep or 0.0,
        )
        y = Tensor.new(*x.shape)
        self.emit(norm)
        self.emit(p.Activate(x, y, function, norm.y[0], norm.y[1], norm=norm))
        return y

    def pool(self, x: Tensor, window: p.Window, height: int, width: int, median: bool = False) -> Tensor:
        y = _result((x.shape[0], height, width, x.channels), x)
        self.emit(p.Pool(x, y, window, median))
        return y

    def write(
        self, y: Tensor, a: Tensor | None, b: Tensor | None = None, scale: float = 1.0, add: bool = False
    ) -> None:
        """y = scale * sum(a * b), or y += that. y may be a view of a tensor that nothing has read yet."""
        self.emit(p.Contract(y, a, b, scale, y if add else None))

    def multiply(self, a: Tensor, b: Tensor | None = None, scale: float = 1.0, plus: Tensor | None = None) -> Tensor:
        """scale * a * b + plus, as a new dense tensor. `plus` is dense and has the result's shape."""
        y = _result(plus.shape if plus else np.broadcast_shapes(a.shape, b.shape if b else ()), a, b, plus)
        self.emit(p.Contract(y, a, b, scale, plus))
        return y

    def add(self, x: Tensor, other: Tensor | float) -> Tensor:
        return self.multiply(other if isinstance(other, Tensor) else self.constant([other]), plus=x)

    def total(self, a: Tensor, axes: Shape, b: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """scale * the sum of a * b over `axes`, which are kept with length 1."""
        shape = np.broadcast_shapes(a.shape, b.shape if b else ())
        y = _result(tuple(1 if axis in axes else length for axis, length in enumerate(shape)), a, b)
        self.write(y, a, b, scale)
        return y

    def dense(self, x: Tensor) -> Tensor:
        return x if x.dense and x.whole else self.multiply(x)

    def padded(self, x: Tensor, border: int, value: float = 0.0) -> Tensor:
        n, h, w, c = x.shape
        y = Tensor.new(n, h + 2 * border, w + 2 * border, c)
        self.write(y, None, scale=value)
        self.write(y[:, border : border + h, border : border + w], x)
        return y

    def flatten(self, x: Tensor) -> Tensor:
        """[image][everything else], in Darknet's order: channel, row, column."""
        return self.dense(x.transpose(0, 3, 1, 2)).reshape(x.shape[0], -1)

    def unflatten(self, flat: Tensor, shape: Shape) -> Tensor:
        n, h, w, c = shape
        return self.dense(flat.reshape(n, c, h, w).transpose(0, 2, 3, 1)).reshape(*shape)

    def redirect(self, y: Tensor, to: Tensor | None, factor: Tensor | None = None) -> Tensor:
        """Returns y, whose delta now goes straight to `to`, times `factor`; or nowhere."""
        self.emit(p.Redirect(y, to, factor))
        return y


def _result(shape: Shape, *inputs: Tensor | None) -> Tensor:
    """What depends only on fixed tensors is fixed too, and is computed once."""
    return Tensor.new(*shape, fixed=all(tensor.buffer.fixed for tensor in inputs if tensor))
