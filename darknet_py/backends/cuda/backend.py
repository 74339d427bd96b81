"""The CUDA backend. It works through a Device: a GPU, or in the tests the same kernels on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from darknet_py.backends.cuda.launches import Call, calls_for
from darknet_py.plan.backend import Launch, Memory
from darknet_py.plan.primitives import Primitive
from darknet_py.plan.tensor import Tensor


class BoundCall(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    layout: str  # of the values, in the letters of the struct module
    values: list[int | float]


class Device(Protocol):
    name: str
    capacity: int  # bytes

    def allocate(self, words: int) -> Memory: ...

    def bind(self, calls: Sequence[BoundCall]) -> Callable[[], None]: ...


class CudaBackend:
    def __init__(self, device: Device) -> None:
        self.device, self.name = device, device.name

    def allocate(self, words: int) -> Memory:
        return self.device.allocate(words)

    def capacity(self) -> int:
        return self.device.capacity

    def lower(self, primitive: Primitive) -> Iterator[Launch]:
        for call in calls_for(primitive):
            yield Launch(call, [argument for argument in call.arguments if isinstance(argument, Tensor)])

    def bind(self, launches: Sequence[Launch], address_of: Callable[[Tensor], int]) -> Callable[[], None]:
        def bound(call: Call) -> BoundCall:
            layout = "".join(
                "f" if isinstance(a, float) else "i" if isinstance(a, int) else "P" for a in call.arguments
            )
            values = [address_of(a) if isinstance(a, Tensor) else 0 if a is None else a for a in call.arguments]
            return BoundCall(call.kernel, call.grid, layout, values)

        return self.device.bind([bound(launch.call) for launch in launches])
