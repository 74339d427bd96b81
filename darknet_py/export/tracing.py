"""An ONNX graph under construction, and values on which NumPy's operators and our formulas add nodes to it."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

from darknet_py.heads.head import sigmoid, softmax

_UFUNCS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "power": "Pow",
    "exp": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "floor": "Floor",
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "bitwise_and": "And",
    "bitwise_or": "Or",
}


class Tracer:
    def __init__(self, prefix: str = "") -> None:
        """The prefix keeps its names apart from those of the model's other parts."""
        self.prefix = prefix
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(self, kind: str, *inputs: Any, name: str = "", outputs: int = 1, **attributes: Any) -> "Value":
        """An input is a Value, None, a float, an array, or a list of ints."""
        names = [self._name(value) for value in inputs]
        results = [name or f"{self.prefix}{kind}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, f"{self.prefix}n{len(self.nodes)}", **attributes))
        return Value(self, results[0])

    def last_outputs(self) -> list["Value"]:
        """All those of the latest node."""
        return [Value(self, name) for name in self.nodes[-1].output]

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, Value):
            return value.name if value else ""
        array = np.array(value, np.int64) if isinstance(value, list) else np.asarray(value)
        array = array if np.ndim(value) and array.dtype.kind in "ib" else array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}constant_{len(self.constants)}"))
        return self.constants[-1].name


class Value(NDArrayOperatorsMixin):
    def __init__(self, tracer: Tracer, name: str) -> None:
        self.tracer, self.name = tracer, name

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> "Value":
        floats = (x.astype(np.float32) if isinstance(x, np.ndarray) else x for x in inputs)
        return self.tracer.node(_UFUNCS[ufunc.__name__], *floats)

    def __array_function__(self, function: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> "Value":
        return _FUNCTIONS[function](self, *arguments, **keywords)

    def __getitem__(self, index: tuple[EllipsisType, slice]) -> "Value":
        """Of the last axis."""
        return self.part(-1, index[1].start or 0, index[1].stop or 2**31 - 1, index[1].step or 1)

    def then(self, kind: str, *inputs: Any, **attributes: Any) -> "Value":
        return self.tracer.node(kind, self, *inputs, **attributes)

    def reshape(self, *shape: int) -> "Value":
        """The first axis takes up the batch."""
        return self.then("Reshape", [-1, *shape])

    def part(self, axis: int, start: int, end: int, step: int = 1) -> "Value":
        return self.then("Slice", [start], [end], [axis], [step])


def join(values: Sequence[Value], axis: int) -> Value:
    return values[0].tracer.node("Concat", *values, axis=axis) if len(values) > 1 else values[0]


# Each gets one of the values, and then NumPy's own arguments.
_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    np.where: lambda any_value, *arguments: any_value.tracer.node("Where", *arguments),
    np.clip: lambda x, _, low, high: x.then("Clip", low, high),
    np.concatenate: lambda _, values, axis: join(values, axis),
    np.reshape: lambda x, _, shape: x.then("Reshape", list(shape)),
    np.transpose: lambda x, _, axes: x.then("Transpose", perm=axes),
    np.mean: lambda x, _, axis, keepdims: x.then("ReduceMean", axes=[axis], keepdims=keepdims),
}
sigmoid.register(Value, lambda logits: logits.then("Sigmoid"))
softmax.register(Value, lambda logits: logits.then("Softmax", axis=-1))
