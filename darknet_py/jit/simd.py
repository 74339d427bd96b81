"""What a kernel can use besides plain Python: pointers, SIMD vectors and a register-tiled product.

The functions here are declarations. `lowering.py` and `product.py` give them their machine code.
"""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from llvmlite import binding

from darknet_py.support.errors import DarknetError

X86 = platform.machine().lower() in ("x86_64", "amd64")
HOST_FEATURES = binding.get_host_cpu_features()


def _vector_lanes() -> int:
    native = 16 if HOST_FEATURES.get("avx512f") else 8 if HOST_FEATURES.get("avx") else 4
    lanes = os.environ.get("DARKNET_PY_LANES") or str(native)
    if lanes not in ("4", "8", "16"):
        raise DarknetError(f"DARKNET_PY_LANES={lanes}: use 4, 8 or 16, or leave it unset.")
    return int(lanes)


LANES = _vector_lanes()  # floats in a vector
TILE_VECTORS = 4 if LANES == 16 or not X86 else 2  # the widest register tile: 32 or 16 registers
TILE_ROWS, NARROW_TILE_ROWS = 6, 8  # its height, and that of a tile at most half as wide
# The widest vector of int16 products. NEON's have not been timed against its float32, so they are not used.
INT16_LANES = (16 if HOST_FEATURES.get("avx512bw") else 8 if HOST_FEATURES.get("avx2") else 4) if X86 else 0
HAS_HALVES = X86 and HOST_FEATURES.get("f16c", False)  # it converts float16 in one instruction
LOCAL_VECTORS = 81  # the largest Winograd tile

type Vector = Any  # LANES floats. Arithmetic and comparisons accept a number on either side


class KernelOnlyError(RuntimeError):
    """A declaration was called from interpreted Python."""


@dataclass(frozen=True)
class Pointer[Item]:
    """In a kernel, a raw address that is false when null. On the host, the array or tensor that it stands for."""

    target: Any = None

    def __add__(self, items: int) -> Self:
        raise KernelOnlyError

    def __getitem__(self, index: int) -> Item:
        raise KernelOnlyError

    def __setitem__(self, index: int, value: Item) -> None:
        raise KernelOnlyError


class Floats(Pointer[float]):
    """Points to float32."""


class Longs(Pointer[int]):
    """Points to int64."""


class Ints(Pointer[int]):
    """Points to int32."""


class Bytes(Pointer[int]):
    """Points to uint8."""


class FormulaTable(tuple[Callable[..., Vector], ...]):
    """A global from which `call_numbered` picks at run time."""


def outlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a helper as too large to inline into its callers."""
    function.__dict__["outlined"] = True
    return function


def load(source: Floats) -> Vector:
    raise KernelOnlyError


def store(target: Floats, value: Vector) -> None:
    raise KernelOnlyError


def load_part(source: Floats, count: int) -> Vector:
    """The first `count` floats (all, from LANES up) and then zeros. Nothing else is read."""
    raise KernelOnlyError


def load_four_bytes(source: Bytes) -> Vector:
    """As floats, in the first lanes. The others are zero."""
    raise KernelOnlyError


def load_halves(source: Floats) -> Vector:
    """LANES float16 values, which take the room of half as many floats. Like the next, only with HAS_HALVES."""
    raise KernelOnlyError


def store_halves(target: Floats, value: Vector) -> None:
    raise KernelOnlyError


def store_part(target: Floats, value: Vector, count: int) -> None:
    """Stores the first `count` lanes (all, from LANES up)."""
    raise KernelOnlyError


def splat(value: float) -> Vector:
    raise KernelOnlyError


def counting(start: int) -> Any:
    """start, start + 1 ... as LANES uint32. They wrap around in ^, &, >> and *, and `float` makes them a Vector."""
    raise KernelOnlyError


def load_repeated(source: Floats, count: int) -> Vector:
    """source[:count] over and over. The count is a constant power of two, up to LANES."""
    raise KernelOnlyError


def interleave(a: Vector, b: Vector) -> Vector:
    """a[0], b[0], a[1], b[1] ... from their first halves."""
    raise KernelOnlyError


def add_neighbours(a: Vector, b: Vector) -> Vector:
    """a[0] + a[1], a[2] + a[3] ... and then the same of b."""
    raise KernelOnlyError


def pair_up(low: Vector, high: Vector, factor: Vector) -> Vector:
    """Each lane is a word of two int16: these values times the factor, rounded."""
    raise KernelOnlyError


def unpair(words: Vector, upper: int) -> Vector:
    """The low int16 of each word from `pair_up`, or if `upper` is 1 the high one, as a float."""
    raise KernelOnlyError


def sum_lanes(value: Vector) -> float:
    raise KernelOnlyError


def largest_lane(sizes: Vector) -> float:
    """None may be negative or NaN."""
    raise KernelOnlyError


def local_vectors() -> Floats:
    """LOCAL_VECTORS vectors on the stack, valid until the calling function returns."""
    raise KernelOnlyError


def no_floats() -> Floats:
    """The null pointer."""
    raise KernelOnlyError


def as_ints(space: Floats) -> Ints:
    raise KernelOnlyError


def unrelated(address: Floats) -> Floats:
    """The same, but LLVM cannot see how it was made. So it stays in a register, and is not spilled or made again."""
    raise KernelOnlyError


def prefetch(source: Floats) -> None:
    raise KernelOnlyError


def transpose_square(block: Floats) -> None:
    """Transposes LANES consecutive vectors in place."""
    raise KernelOnlyError


class Factors(NamedTuple):
    """sum[i, j] = the sum over r < runs and k < depth of a[i a_row + k a_step + r a_run] b[k b_row + r b_run + j].

    With `in_int16`, a and b hold words from `pair_up` in one run, and their term `depth` is a scale for the sum.
    """

    columns: int  # at most TILE_VECTORS * LANES
    depth: int
    a: Floats
    a_row: int
    a_step: int
    b: Floats
    b_row: int
    runs: int
    a_run: int
    b_run: int
    in_int16: int


class Epilogue(NamedTuple):
    """c = rectified((sum + earlier) * scale + shift) + addend, where negative values are times `slope`.

    Any pointer but c may be null. Scale and shift have a value for each column.
    """

    c: Floats
    c_row: int
    earlier: Floats
    earlier_row: int
    scale: Floats
    shift: Floats
    slope: float
    addend: Floats
    addend_row: int


def multiply_tile(factors: Factors, epilogue: Epilogue, first: int, rows: int, ahead: Floats) -> None:
    """Makes `rows` rows from row `first`, with every sum in a register, and prefetches `depth` vectors from `ahead`."""
    raise KernelOnlyError


def call_numbered(functions: FormulaTable, number: int, *arguments: Vector) -> Vector:
    """functions[number](*arguments)"""
    raise KernelOnlyError


def load_record[Record: tuple[float, ...]](kind: type[Record], source: Floats) -> Record:
    """A NamedTuple of floats, from as many as it has fields."""
    raise KernelOnlyError


def atomic_add(counter: Longs, amount: int) -> int:
    """Returns the old value, and orders all memory accesses around it."""
    raise KernelOnlyError


def atomic_swap(counter: Longs, value: int) -> int:
    """Likewise."""
    raise KernelOnlyError


def atomic_read(counter: Longs) -> int:
    raise KernelOnlyError


def spin() -> None:
    """Tells the processor that this is a waiting loop."""
    raise KernelOnlyError


def yield_thread() -> None:
    raise KernelOnlyError


def swap_float_mode(mode: int) -> int:
    """Sets x86's MXCSR and returns its old value. Does nothing on other processors."""
    raise KernelOnlyError


def call_kernel(address: int, arguments: int, task: int, scratch: Floats) -> int:
    """Runs one task of a compiled kernel. Returns zero unless it raised."""
    raise KernelOnlyError


def call_c(address: int, first: int, second: int) -> None:
    """Calls a C function of one or two integers or pointers."""
    raise KernelOnlyError
