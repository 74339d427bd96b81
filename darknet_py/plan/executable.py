"""Primitives bound to a backend and to memory, which buffers share when their lifetimes do not meet."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from darknet_py.plan.backend import Backend, Launch, Memory, copy_into
from darknet_py.plan.primitives import Primitive
from darknet_py.plan.tensor import Buffer, Tensor
from darknet_py.rounding import ceil_div, round_up

ALIGNMENT = 64  # words


def aligned(words: int) -> int:
    return round_up(words, ALIGNMENT)


def place_buffers(
    launches: Sequence[Launch], kept: Iterable[Tensor], halves: Collection[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Where each buffer starts in one arena, and the arena's size. Kept and fixed buffers share with nothing."""

    def words(buffer: Buffer) -> int:
        return aligned(ceil_div(buffer.size, 2) if buffer in halves else buffer.size)

    starts, size = {}, 0
    lifetimes: dict[Buffer, list[int]] = {}
    for time, launch in enumerate(launches):
        for tensor in launch.tensors:
            lifetimes.setdefault(tensor.buffer, [time, time])[1] = time
    for buffer in [tensor.buffer for tensor in kept] + [buffer for buffer in lifetimes if buffer.fixed]:
        if not buffer.home and buffer not in starts:
            starts[buffer], size = size, size + words(buffer)

    # Largest first, each into the lowest gap among the buffers that are alive with it.
    floor = size
    rest = sorted((b for b in lifetimes if not b.home and b not in starts), key=lambda b: -words(b))
    born, dies = np.array([lifetimes[buffer] for buffer in rest], np.int64).reshape(-1, 2).T
    low, high = np.zeros((2, len(rest)), np.int64)
    for index, buffer in enumerate(rest):
        alive = np.flatnonzero((born[:index] <= dies[index]) & (dies[:index] >= born[index]))
        alive = alive[np.argsort(low[alive], kind="stable")]
        candidates = np.maximum.accumulate(np.append(floor, high[alive]))
        fits = np.append(candidates[:-1] + words(buffer) <= low[alive], True)
        starts[buffer] = low[index] = int(candidates[fits.argmax()])
        high[index] = low[index] + words(buffer)
    return starts, int(high.max(initial=size))


class Executable:
    """Stages of primitives that run in order, between which the host may read and write the kept tensors."""

    def __init__(self, backend: Backend, stages: Sequence[Sequence[Primitive]], kept: Collection[Tensor]) -> None:
        self._backend = backend
        lower, self._halves = backend.lowering([op for stage in stages for op in stage], kept)
        self._once: list[Launch] = []
        self._stages: list[list[Launch]] = [[] for _ in stages]
        for stage, launches in zip(stages, self._stages, strict=True):
            for primitive in stage:
                once = all(tensor.buffer.fixed for tensor in primitive.outputs())
                for launch in lower(primitive):
                    (self._once if once or launch.once else launches).append(launch)
        in_order = [launch for stage in (self._once, *self._stages) for launch in stage]
        self._starts, self.words = place_buffers(in_order, kept, self._halves)

    def allocate(self, homes: Mapping[str, Memory]) -> None:
        """Takes `self.words` of memory. `homes` are the arrays that outlive the plan."""
        self._homes = {**homes, "": self._backend.allocate(self.words)}
        self.prepare = self._backend.bind(self._once, self._address)
        self.stages = [self._backend.bind(stage, self._address) for stage in self._stages]

    def _locate(self, buffer: Buffer) -> tuple[Memory, int]:
        return self._homes[buffer.home], buffer.start if buffer.home else self._starts[buffer]

    def _address(self, tensor: Tensor) -> int:
        memory, start = self._locate(tensor.buffer)
        return memory.address + 4 * start + (2 if tensor.buffer in self._halves else 4) * tensor.offset

    def _words(self, tensor: Tensor) -> tuple[Memory, int]:
        assert tensor.dense and tensor.buffer not in self._halves
        memory, start = self._locate(tensor.buffer)
        return memory, start + tensor.offset

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """Copies the bytes of float32, int32 or uint8 values, which may have any strides."""
        assert ceil_div(values.nbytes, 4) == tensor.size
        memory, start = self._words(tensor)
        memory.write(start, values)

    def read(self, tensor: Tensor) -> np.ndarray:
        if tensor.buffer not in self._halves:
            memory, start = self._words(tensor)
            return memory.read(start, tensor.size).reshape(tensor.shape)
        assert tensor.dense
        memory, start = self._locate(tensor.buffer)
        bits = memory.read(start, ceil_div(tensor.buffer.size, 2)).view(np.uint16)[tensor.offset :][: tensor.size]
        if self._backend.precision == "fp16":
            return bits.view(np.float16).astype(np.float32).reshape(tensor.shape)
        return (bits.astype(np.uint32) << 16).view(np.float32).reshape(tensor.shape)

    @contextmanager
    def sending(self, tensor: Tensor, overlap: bool = False) -> Iterator[np.ndarray]:
        """As Memory.sending, in the tensor's shape."""
        memory, start = self._words(tensor)
        with memory.sending(start, tensor.size, overlap) as words:
            yield words.reshape(tensor.shape)

    def send(self, tensor: Tensor, values: np.ndarray, overlap: bool = False) -> None:
        """Like `write`, for a tensor that is written in every pass."""
        assert ceil_div(values.nbytes, 4) == tensor.size
        with self.sending(tensor, overlap) as words:
            copy_into(words.reshape(-1), values)

    def receive(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """As Memory.receive, in the tensor's shape."""
        memory, start = self._words(tensor)
        wait = memory.receive(start, tensor.size)
        return lambda: wait().reshape(tensor.shape)
