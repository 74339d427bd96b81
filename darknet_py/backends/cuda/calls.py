"""Kernel calls, their grids, and what the lowering of one plan needs to know.

Arguments are listed in the kernel's order, with structs spelled out. A Tensor or None is a pointer, an int an int
and a float a float.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from darknet_py.backends.cuda.tilings import Tiling
from darknet_py.formulas.activations import FUNCTION_CODES
from darknet_py.plan.backend import PRECISIONS
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.tensor import Buffer, Tensor
from darknet_py.support.rounding import ceil_div

THREADS = 256  # as in kernels/common.cuh
LEAN_WIDTH = 4  # of the wide kernels that EACH_KIND makes
# The fast paths.
WIDE_ACCESSES, TENSOR_CORES, WARPGROUPS, GRAPH_REPLAY = "wide accesses", "tensor cores", "warpgroups", "graph replay"

Argument = Tensor | int | float | None
Grid = tuple[int, int, int]


class Call(NamedTuple):
    kernel: str
    grid: Grid
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0  # of shared memory, beyond what the kernel declares
    aside: bool = False  # see lanes.py
    written: tuple[Tensor, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]


def each(count: int) -> Grid:
    """With a thread for each of `count` things."""
    return ceil_div(count, THREADS), 1, 1


def struct_call(kernel: str, grid: Grid, *fields: Argument, width: int = 1) -> Call:
    """For a kernel that takes one struct, which C++ pads to a multiple of 8 bytes. `width` picks from EACH_WIDTH."""
    padding = (0,) * (sum(isinstance(value, int | float) for value in fields) % 2)
    return Call(kernel + "_wide" * (width > 1), grid, (*fields, *padding))


def divisor(number: int) -> tuple[int, int]:
    """Divisor, in kernels/common.cuh. With 31 bits more than the number has, its reciprocal is exact for any int."""
    shift = (max(number, 1) - 1).bit_length()
    return ceil_div(1 << 31 + shift, max(number, 1)) - (1 << 32), shift  # the unsigned's bits, as an int


def geometry_fields(g: Geometry) -> tuple[int, ...]:
    return *g, *divisor(g.out_height), *divisor(g.out_width)


def output_fields(problem: Correlation, partials: Tensor | None = None) -> tuple[Argument, ...]:
    """Output, in kernels/epilogue.cuh."""
    tensors = problem.y, problem.addend, problem.scale, problem.shift, partials
    return (*tensors, FUNCTION_CODES[problem.function], *problem.y.strides[:3])


@dataclass
class Context:
    precision: str
    processors: int  # the GPU's multiprocessors
    fast_paths: frozenset[str]
    tilings: Sequence[Tiling]  # none without tensor cores
    # Halves whose statistics are wanted just as a convolution writes them, and the sums that it has gathered.
    normalized: set[Tensor] = field(default_factory=set)
    partials: dict[Tensor, Tensor] = field(default_factory=dict)
    # Outputs of pooled activations that the backward pass returns to, and the inputs that won their pools.
    pooled_back: set[Tensor] = field(default_factory=set)
    chosen: dict[Tensor, Tensor] = field(default_factory=dict)
    padded: dict[Buffer, dict[tuple[Tensor, int], Tensor]] = field(default_factory=dict)  # copies that still hold
    packings: list[Call] = field(default_factory=list)  # of parameters, for the tensor cores

    @property
    def busy_blocks(self) -> int:
        """Enough small blocks to fill the GPU."""
        return 8 * self.processors

    def new_halves(self, *shape: int, fixed: bool = False) -> Tensor:
        return Tensor.new(*shape, fixed=fixed, dtype=PRECISIONS[self.precision])

    def partials_for(self, y: Tensor, shares: int) -> Tensor | None:
        """Where a convolution's epilogue should leave the batch-norm sums of y, if anywhere."""
        if y in self.normalized:
            self.partials[y] = Tensor.new(shares, 2, y.channels)
        return self.partials.get(y)

    @property
    def wide(self) -> int:
        """The values in a wide access, as in kernels/values.cuh; 1 if they are not to be used."""
        return 1 if WIDE_ACCESSES not in self.fast_paths else 4 if self.precision == "fp32" else 8

    def width(self, *tensors: Tensor | None) -> int:
        """How many channels of all these tensors a thread can take at a time."""
        return self.wide if all(is_aligned(tensor, self.wide) for tensor in tensors if tensor) else 1

    def kind(self, maps: Sequence[Tensor | None], *others: Tensor | None) -> tuple[str, int]:
        """Picks from EACH_KIND: the ending of the kernel's name, and its width."""
        if self.wide == 1 or not all(is_aligned(tensor, LEAN_WIDTH) for tensor in (*maps, *others) if tensor):
            return "", 1
        return "_halves" if all(is_half(tensor) for tensor in maps if tensor) else "_wide", LEAN_WIDTH

    def shares(self, pixels: int, channels: int, width: int, resident: int, depth: int = 1) -> Grid:
        """For a kernel whose blocks are Shares, `resident` to a multiprocessor. They all run at once."""
        across = ceil_div(channels // width, 32)
        lanes = THREADS // ceil_div(channels // width, across)
        return min(max(1, resident * self.processors // (across * depth)), ceil_div(pixels, lanes)), across, depth


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 2


def is_aligned(tensor: Tensor, width: int) -> bool:
    """Whether its channels are whole runs of `width` values, each at a multiple of that."""
    strides = (stride for length, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if length > 1)
    return tensor.strides[-1] == 1 and not any(n % width for n in (tensor.offset, tensor.channels, *strides))
