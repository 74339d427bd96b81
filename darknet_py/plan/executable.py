"""Primitives bound to a backend and to memory, which buffers share when their lifetimes do not meet."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from darknet_py.plan.backend import Backend, Launch, Memory, Stages, copy_into
from darknet_py.plan.tensor import Buffer, DType, Tensor
from darknet_py.support.rounding import round_up

ALIGNMENT = 64  # floats: 256 bytes suit a GPU's widest accesses, and are whole vectors and cache lines on a CPU


def aligned(floats: int) -> int:
    return round_up(floats, ALIGNMENT)


def place_buffers(launches: Sequence[Launch], kept: Iterable[Tensor]) -> tuple[dict[Buffer, int], int]:
    """Where each buffer starts in one arena, and the arena's size. Kept and fixed buffers share with nothing."""

    def floats(buffer: Buffer) -> int:
        return aligned(buffer.dtype.floats_for(buffer.size))

    starts, size = {}, 0
    lifetimes: dict[Buffer, list[int]] = {}
    for time, launch in enumerate(launches):
        for tensor in launch.tensors:
            lifetimes.setdefault(tensor.buffer, [time, time])[1] = time
    for buffer in [tensor.buffer for tensor in kept] + [buffer for buffer in lifetimes if buffer.fixed]:
        if not buffer.persistent and buffer not in starts:
            starts[buffer], size = size, size + floats(buffer)

    # Largest first, each into the lowest gap among the buffers that are alive with it.
    floor = size
    rest = sorted((b for b in lifetimes if not b.persistent and b not in starts), key=lambda b: -floats(b))
    born, dies = np.array([lifetimes[buffer] for buffer in rest], np.int64).reshape(-1, 2).T
    low, high = np.zeros((2, len(rest)), np.int64)
    for index, buffer in enumerate(rest):
        alive = np.flatnonzero((born[:index] <= dies[index]) & (dies[:index] >= born[index]))
        alive = alive[np.argsort(low[alive], kind="stable")]
        candidates = np.maximum.accumulate(np.append(floor, high[alive]))
        fits = np.append(candidates[:-1] + floats(buffer) <= low[alive], True)
        starts[buffer] = low[index] = int(candidates[fits.argmax()])
        high[index] = low[index] + floats(buffer)
    return starts, int(high.max(initial=size))


class Executable:
    """Stages of primitives that run in order, between which the host may read and write the kept tensors."""

    def __init__(self, backend: Backend, stages: Stages, kept: Collection[Tensor]) -> None:
        self._backend = backend
        self.primitives = backend.rewrite(stages, kept)  # as the backend runs them
        lower = backend.lowering([op for stage in self.primitives for op in stage])
        self._once: list[Launch] = []
        self._stages: list[list[Launch]] = [[] for _ in stages]
        for stage, launches in zip(self.primitives, self._stages, strict=True):
            for primitive in stage:
                once = all(tensor.buffer.fixed for tensor in primitive.outputs())
                for launch in lower(primitive):
                    (self._once if once or launch.once else launches).append(launch)
        in_order = [launch for stage in (self._once, *self._stages) for launch in stage]
        self._starts, self.floats = place_buffers(in_order, kept)

    def allocate(self, persistent: Mapping[str, Memory]) -> None:
        """Takes `self.floats` of memory for its arena. `persistent` has the arrays that outlive the plan."""
        self._arrays = {**persistent, "": self._backend.allocate(self.floats)}
        self.prepare = self._backend.bind(self._once, self._address)
        self.stages = [self._backend.bind(stage, self._address) for stage in self._stages]

    def _locate(self, buffer: Buffer) -> tuple[Memory, int]:
        return self._arrays[buffer.persistent], buffer.start if buffer.persistent else self._starts[buffer]

    def _address(self, tensor: Tensor) -> int:
        memory, start = self._locate(tensor.buffer)
        return memory.address + 4 * start + tensor.dtype.itemsize * tensor.offset

    def _span(self, tensor: Tensor) -> tuple[Memory, int, int]:
        """Its memory, and its start and length there in floats."""
        memory, start = self._locate(tensor.buffer)
        assert tensor.dense and tensor.offset * tensor.dtype.itemsize % 4 == 0
        return memory, start + tensor.dtype.floats_for(tensor.offset), tensor.dtype.floats_for(tensor.size)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """The values have the tensor's type and size, and any strides."""
        assert values.size == tensor.size and values.dtype == tensor.dtype.stored_as
        memory, start, _ = self._span(tensor)
        memory.write(start, values)

    def read(self, tensor: Tensor) -> np.ndarray:
        """A copy, as float32."""
        assert tensor.dense
        memory, start = self._locate(tensor.buffer)
        skipped, offset = divmod(tensor.offset, 4 // tensor.dtype.itemsize)
        floats = memory.read(start + skipped, tensor.dtype.floats_for(offset + tensor.size))
        return tensor.dtype.widened(floats.view(tensor.dtype.stored_as)[offset:][: tensor.size]).reshape(tensor.shape)

    @contextmanager
    def sending(self, tensor: Tensor, overlap: bool = False) -> Iterator[np.ndarray]:
        """As Memory.sending, in the tensor's type and shape."""
        memory, start, count = self._span(tensor)
        with memory.sending(start, count, overlap) as floats:
            yield floats.view(tensor.dtype.stored_as)[: tensor.size].reshape(tensor.shape)

    def send(self, tensor: Tensor, values: np.ndarray, overlap: bool = False) -> None:
        """Like `write`, for a tensor that is written in every pass."""
        assert values.size == tensor.size and values.dtype == tensor.dtype.stored_as
        memory, start, count = self._span(tensor)
        with memory.sending(start, count, overlap) as floats:
            copy_into(floats, values)

    def receive(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """As Memory.receive, in the shape of a float32 tensor."""
        assert tensor.dtype is DType.FLOAT32
        memory, start, count = self._span(tensor)
        wait = memory.receive(start, count)
        return lambda: wait().reshape(tensor.shape)
