"""What a backend offers: memory, and launches that carry out primitives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from darknet_py.plan.primitives import Primitive
from darknet_py.plan.tensor import Buffer, DType, Tensor

PRECISIONS = {"fp32": DType.FLOAT32, "bf16": DType.BFLOAT16, "fp16": DType.FLOAT16}  # of the maps between layers
Stages = Sequence[Sequence[Primitive]]


class Launch(NamedTuple):
    """One kernel call. The memory planner sees only its tensors, which may include work space."""

    call: Any
    tensors: list[Tensor]
    once: bool = False  # needs to run only when the weights have changed


class Memory(Protocol):
    """Counted in floats, and zero at first. Reads and writes are ordered with the launches."""

    address: int

    def write(self, start: int, values: np.ndarray) -> None: ...

    def read(self, start: int, count: int) -> np.ndarray:
        """A float32 copy."""
        ...

    def sending(self, start: int, count: int, overlap: bool) -> AbstractContextManager[np.ndarray]:
        """For floats that are written again and again: host memory to fill, whose values they then take.

        It does not wait for the launches so far. With `overlap` the transfer runs beside them, for more memory.
        """
        ...

    def receive(self, start: int, count: int) -> Callable[[], np.ndarray]:
        """Starts to fetch floats that are read again and again. The function waits for that, but for no later launch.

        Its array is not a copy: it holds until the floats change.
        """
        ...

    def lend(self, start: int, count: int, on_device: bool) -> AbstractContextManager[Any]:
        """A buffer through which another thread may change these floats, once the launches so far have run.

        Later launches, which must not touch them, go on meanwhile. Without `on_device` it is in host memory.
        """
        ...


class Movable(ABC):
    """What `bind` may return, if its launches work in the host's own memory."""

    @abstractmethod
    def move(self, buffer: Buffer) -> np.ndarray:
        """A new array of any floats, which they use from now on instead of the buffer's place in the arena.

        The caller keeps it alive while they run.
        """


def copy_into(floats: np.ndarray, values: np.ndarray) -> None:
    """Lays out the values densely at the start of host memory."""
    target = floats.view(np.uint8)[: values.nbytes].view(values.dtype).reshape(values.shape)
    if values.ndim == 4 and 1 < values.shape[3] <= 4 and values[0, :, :, 0].flags.c_contiguous:
        for n in range(len(values)):  # NumPy is slow to interleave a few planes
            cv2.merge([values[n, :, :, c] for c in range(values.shape[3])], target[n])
    else:
        target[...] = values


class Backend(Protocol):
    name: str
    precision: str  # one of PRECISIONS, or on a CPU int16
    apart: bool  # it works while the host does, in memory of its own

    def allocate(self, floats: int) -> Memory: ...

    def capacity(self) -> int:
        """The most bytes that a network could use."""
        ...

    def rewrite(self, stages: Stages, kept: Collection[Tensor]) -> Stages:
        """The plan as this backend would rather run it: other primitives, or other element types.

        The stages given stay as they are, and so do the kept tensors. The last primitive of a stage stays last.
        """
        ...

    def lowering(self, ops: Sequence[Primitive]) -> Callable[[Primitive], Iterable[Launch]]:
        """A function that gives the launches of each of these primitives, to be called for each in turn."""
        ...

    def bind(self, launches: Sequence[Launch], address_of: Callable[[Tensor], int]) -> Callable[[], None]:
        """A function that runs the launches in order."""
        ...
