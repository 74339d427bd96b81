"""Tensors: strided views of buffers that have no memory yet. Images are NHWC."""

import enum
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from darknet_py.support.rounding import ceil_div

Shape = tuple[int, ...]


class DType(enum.Enum):
    """An element's type. The value is the NumPy type that holds it: for bfloat16, its bits."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "uint16"
    INT32 = "int32"
    UINT8 = "uint8"
    PACKED = "uint32"  # words that only a backend's own kernels can read

    def __init__(self, stored_as: str) -> None:
        self.stored_as = np.dtype(stored_as)
        self.itemsize: int = self.stored_as.itemsize

    def floats_for(self, count: int) -> int:
        """The memory that `count` elements take. Memory is counted in floats, of 4 bytes."""
        return ceil_div(count * self.itemsize, 4)

    def widened(self, stored: np.ndarray) -> np.ndarray:
        if self is DType.BFLOAT16:  # the upper half of a float32
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False)


@dataclass(eq=False)
class Buffer:
    """`size` elements. If it names a `persistent` array, such as the weights, it lies at `start` in that."""

    size: int
    persistent: str = ""
    start: int = 0
    fixed: bool = False  # does not change from one pass to the next while the weights stay the same
    dtype: DType = DType.FLOAT32


def _dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Tensor:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(
        cls, *shape: int, persistent: str = "", start: int = 0, fixed: bool = False, dtype: DType = DType.FLOAT32
    ) -> Self:
        return cls(Buffer(math.prod(shape), persistent, start, fixed, dtype), shape, _dense_strides(shape))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @cached_property
    def dense(self) -> bool:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return all(length == 1 or stride == expected for length, stride, expected in axes)

    @property
    def whole(self) -> bool:
        """Whether the view reaches every element of its buffer."""
        return self.size == self.buffer.size

    def reshape(self, *shape: int) -> Self:
        known = math.prod(length for length in shape if length >= 0)
        shape = tuple(length if length >= 0 else self.size // known for length in shape)
        assert self.dense and math.prod(shape) == self.size
        return replace(self, shape=shape, strides=_dense_strides(shape))

    def transpose(self, *axes: int) -> Self:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def __getitem__(self, index: int | slice | tuple[int | slice | None, ...]) -> Self:
        """As in NumPy, with integers, slices and None."""
        axes = list(zip(self.shape, self.strides, strict=True))
        kept, offset = [], self.offset
        for item in index if isinstance(index, tuple) else (index,):
            if item is None:
                kept.append((1, 0))
                continue
            length, stride = axes.pop(0)
            if isinstance(item, slice):
                chosen = range(length)[item]
                kept.append((len(chosen), stride * chosen.step))
                offset += chosen.start * stride
            else:
                offset += item * stride
        kept += axes
        return replace(self, shape=tuple(n for n, _ in kept), strides=tuple(s for _, s in kept), offset=offset)
