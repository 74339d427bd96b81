"""Primitives bound to a backend and to memory, which buffers share when their lifetimes do not meet."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from darknet_py.plan.backend import Backend, Launch, Memory
from darknet_py.plan.primitives import Primitive
from darknet_py.plan.tensor import Buffer, Tensor

ALIGNMENT = 64  # words


def aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


def place_buffers(launches: Sequence[Launch], kept: Iterable[Tensor]) -> tuple[dict[Buffer, int], int]:
    """Where each buffer starts in one arena, and the arena's size. Kept and fixed buffers share with nothing."""
    starts, size = {}, 0
    lifetimes: dict[Buffer, list[int]] = {}
    for time, launch in enumerate(launches):
        for tensor in launch.tensors:
            lifetimes.setdefault(tensor.buffer, [time, time])[1] = time
    for buffer in [tensor.buffer for tensor in kept] + [buffer for buffer in lifetimes if buffer.fixed]:
        if not buffer.home and buffer not in starts:
            starts[buffer], size = size, size + aligned(buffer.size)

    # Largest first, each into the lowest gap among the buffers that are alive with it.
    floor = size
    rest = sorted((b for b in lifetimes if not b.home and b not in starts), key=lambda b: -b.size)
    born, dies = np.array([lifetimes[buffer] for buffer in rest], np.int64).reshape(-1, 2).T
    low, high = np.zeros((2, len(rest)), np.int64)
    for index, buffer in enumerate(rest):
        alive = np.flatnonzero((born[:index] <= dies[index]) & (dies[:index] >= born[index]))
        alive = alive[np.argsort(low[alive], kind="stable")]
        candidates = np.maximum.accumulate(np.append(floor, high[alive]))
        fits = np.append(candidates[:-1] + buffer.size <= low[alive], True)
        starts[buffer] = low[index] = int(candidates[fits.argmax()])
        high[index] = low[index] + aligned(buffer.size)
    return starts, int(high.max(initial=size))


class Executable:
    """Stages of primitives that run in order, between which the host may read and write the kept tensors."""

    def __init__(self, backend: Backend, stages: Sequence[Sequence[Primitive]], kept: Iterable[Tensor]) -> None:
        self._backend = backend
        self._once: list[Launch] = []
        self._stages: list[list[Launch]] = [[] for _ in stages]
        for stage, launches in zip(stages, self._stages, strict=True):
            for primitive in stage:
                once = all(tensor.buffer.fixed for tensor in primitive.outputs())
                for launch in backend.lower(primitive):
                    (self._once if once or launch.once else launches).append(launch)
        self._starts, self.words = place_buffers([x for stage in (self._once, *self._stages) for x in stage], kept)

    def allocate(self, homes: Mapping[str, Memory]) -> None:
        """Takes `self.words` of memory. `homes` are the arrays that outlive the plan."""
        self._homes = {**homes, "": self._backend.allocate(self.words)}
        self.prepare = self._backend.bind(self._once, self._address)
        self.stages = [self._backend.bind(stage, self._address) for stage in self._stages]

    def _locate(self, tensor: Tensor) -> tuple[Memory, int]:
        buffer = tensor.buffer
        return self._homes[buffer.home], (buffer.start if buffer.home else self._starts[buffer]) + tensor.offset

    def _address(self, tensor: Tensor) -> int:
        memory, start = self._locate(tensor)
        return memory.address + 4 * start

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """Copies the bytes of float32, int32 or uint8 values, which may have any strides."""
        assert tensor.dense and -(-values.nbytes // 4) == tensor.size
        memory, start = self._locate(tensor)
        memory.write(start, values)

    def read(self, tensor: Tensor) -> np.ndarray:
        assert tensor.dense
        memory, start = self._locate(tensor)
        return memory.read(start, tensor.size).reshape(tensor.shape)
