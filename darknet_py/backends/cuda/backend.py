"""The CUDA backend. It works through a Device: a GPU, or in the tests the same kernels on the CPU."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from darknet_py.backends.cuda.calls import (
    GRAPH_REPLAY,
    TENSOR_CORES,
    WARPGROUPS,
    Argument,
    Call,
    Context,
    Grid,
    is_half,
)
from darknet_py.backends.cuda.halves import with_halves
from darknet_py.backends.cuda.lanes import waits
from darknet_py.backends.cuda.lowering import lowered
from darknet_py.backends.cuda.tilings import TILINGS
from darknet_py.plan.backend import PRECISIONS, Launch, Memory, Stages
from darknet_py.plan.primitives import Primitive
from darknet_py.plan.tensor import Tensor


class BoundCall(NamedTuple):
    kernel: str
    grid: Grid
    layout: str  # of the values, in the letters of the struct module
    values: list[int | float]
    shared_bytes: int
    aside: bool
    after: int | None  # the call in the other lane that it waits for


class Device(Protocol):
    name: str
    capacity: int  # bytes
    processors: int
    precision: str  # that its kernels are compiled for
    fast_paths: frozenset[str]  # that it offers

    def allocate(self, floats: int) -> Memory: ...

    def bind(self, calls: Sequence[BoundCall], replay: bool) -> Callable[[], None]: ...


@dataclass(eq=False)
class CudaBackend:
    device: Device
    fast_paths: frozenset[str]  # in use
    apart = True

    def __post_init__(self) -> None:
        self.name, self.precision = self.device.name, self.device.precision
        self.processors = self.device.processors
        self.tilings = [t for t in TILINGS if (WARPGROUPS if t.warpgroups else TENSOR_CORES) in self.fast_paths]

    def allocate(self, floats: int) -> Memory:
        return self.device.allocate(floats)

    def capacity(self) -> int:
        return self.device.capacity

    def rewrite(self, stages: Stages, kept: Collection[Tensor]) -> Stages:
        return stages if self.precision == "fp32" else with_halves(stages, kept, PRECISIONS[self.precision])

    def lowering(self, ops: Sequence[Primitive]) -> Callable[[Primitive], list[Launch]]:
        launches = lowered(Context(self.precision, self.processors, self.fast_paths, self.tilings), ops)
        return lambda _: next(launches)

    def bind(self, launches: Sequence[Launch], address_of: Callable[[Tensor], int]) -> Callable[[], None]:
        def bound(call: Call, after: int | None) -> BoundCall:
            def value(a: Argument) -> int | float:
                """As Values in kernels/values.cuh, an address says what it holds."""
                return address_of(a) + is_half(a) if isinstance(a, Tensor) else 0 if a is None else a

            layout = "".join(
                "f" if isinstance(a, float) else "i" if isinstance(a, int) else "P" for a in call.arguments
            )
            values = list(map(value, call.arguments))
            return BoundCall(call.kernel, call.grid, layout, values, call.shared_bytes, call.aside, after)

        calls = [launch.call for launch in launches]
        return self.device.bind(list(map(bound, calls, waits(calls, address_of))), GRAPH_REPLAY in self.fast_paths)
