"""The CUDA backend. It works through a Device: a GPU, or in the tests the same kernels on the CPU."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from darknet_py.backends.cuda.calls import GRAPH_REPLAY, Argument, Call, Context, Grid, is_half
from darknet_py.backends.cuda.halves import with_halves
from darknet_py.backends.cuda.launches import calls_for
from darknet_py.plan.backend import PRECISIONS, Launch, Memory, Stages
from darknet_py.plan.primitives import Convolve, NormCoefficients, Primitive
from darknet_py.plan.tensor import Tensor


class BoundCall(NamedTuple):
    kernel: str
    grid: Grid
    layout: str  # of the values, in the letters of the struct module
    values: list[int | float]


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

    def allocate(self, floats: int) -> Memory:
        return self.device.allocate(floats)

    def capacity(self) -> int:
        return self.device.capacity

    def rewrite(self, stages: Stages, kept: Collection[Tensor]) -> Stages:
        return stages if self.precision == "fp32" else with_halves(stages, kept, PRECISIONS[self.precision])

    def lowering(self, ops: Sequence[Primitive]) -> Callable[[Primitive], Iterator[Launch]]:
        # An epilogue has no pivot to measure its sums from. That loses less than rounding to 16 bits has already.
        normalized = {
            first.y
            for first, second in itertools.pairwise(ops)
            if isinstance(first, Convolve) and isinstance(second, NormCoefficients) and second.x == first.y
            if is_half(first.y)
        }
        context = Context(self.precision, self.processors, self.fast_paths, normalized)

        def launches(op: Primitive) -> Iterator[Launch]:
            for call in calls_for(context, op):
                tensors = [argument for argument in call.arguments if isinstance(argument, Tensor)]
                yield Launch(call, tensors, once=all(tensor.buffer.fixed for tensor in tensors))

        return launches

    def bind(self, launches: Sequence[Launch], address_of: Callable[[Tensor], int]) -> Callable[[], None]:
        def bound(call: Call) -> BoundCall:
            def value(a: Argument) -> int | float:
                """As Values in kernels/values.cuh, an address says what it holds."""
                return address_of(a) + is_half(a) if isinstance(a, Tensor) else 0 if a is None else a

            layout = "".join(
                "f" if isinstance(a, float) else "i" if isinstance(a, int) else "P" for a in call.arguments
            )
            return BoundCall(call.kernel, call.grid, layout, list(map(value, call.arguments)))

        return self.device.bind([bound(launch.call) for launch in launches], GRAPH_REPLAY in self.fast_paths)
