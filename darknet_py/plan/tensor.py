"""Tensors: strided views of buffers that have no memory yet. Images are NHWC."""

import math
from dataclasses import dataclass, replace
from typing import Self

Shape = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """`size` values, of a 4-byte word each unless a backend holds them in 16 bits.

    With a `home` they outlive the plan, at `start` in the network's array of that name.
    """

    size: int
    home: str = ""
    start: int = 0
    fixed: bool = False  # does not change from one pass to the next while the weights stay the same


def _dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Tensor:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, *shape: int, home: str = "", start: int = 0, fixed: bool = False) -> Self:
        return cls(Buffer(math.prod(shape), home, start, fixed), shape, _dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def dense(self) -> bool:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return all(length == 1 or stride == expected for length, stride, expected in axes)

    @property
    def whole(self) -> bool:
        """Whether the view reaches every word of its buffer."""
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
