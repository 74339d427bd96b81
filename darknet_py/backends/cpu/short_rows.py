"""A map in 16 bits, for the passes that wait for memory. Each row is a float32 scale and then float16 values.

A task scales its rows by the largest value in its first one, which float16 holds 65,504 times over. If a later one is
larger still, the task starts again with that. So any finite map fits, and it is written in one pass.
"""

from darknet_py.backends.cpu.rows import AHEAD
from darknet_py.formulas.maths import absolute, where
from darknet_py.jit.simd import LANES, Floats, Vector, largest_lane, load, load_halves, prefetch, splat, store_halves
from darknet_py.plan.tensor import DType, Tensor

LARGEST_HALF = 65504.0
SMALLEST_SCALE = 2e-38  # whose reciprocal is still a normal float32


def short_pitch(length: int) -> int:
    """In floats, for rows of `length` values. Those are whole vectors."""
    return 1 + length // 2


def short_map(like: Tensor, joined: int) -> Tensor:
    """[image][1][row][word], with `joined` pixels in a row."""
    images, height, width, channels = like.shape
    return Tensor.new(images, 1, height * width // joined, short_pitch(joined * channels), dtype=DType.PACKED)


def is_short(tensor: Tensor) -> bool:
    return tensor.dtype is DType.PACKED


def pixels_in_row(short: Tensor, like: Tensor) -> int:
    return like.shape[1] * like.shape[2] // short.shape[2]


def larger_size(sizes: Vector, value: Vector) -> Vector:
    """NaN is passed over. It is still NaN in float16."""
    return where(absolute(value) > sizes, absolute(value), sizes)


def first_scale(row: Floats, length: int) -> float:
    sizes = splat(SMALLEST_SCALE)
    for c in range(0, length, LANES):
        sizes = larger_size(sizes, load(row + c))
    return min(largest_lane(sizes), 1 / SMALLEST_SCALE)


def better_scale(scale: float, sizes: Vector) -> float:
    """For another attempt at values of up to these sizes, or 0 if they did fit."""
    return 2 * largest_lane(sizes) / LARGEST_HALF if largest_lane(sizes) > LARGEST_HALF * scale else 0.0


def store_short(row: Floats, c: int, value: Vector, factor: Vector) -> None:
    """The factor is 1 / row[0]."""
    prefetch(row + ((c >> 1) + AHEAD))
    store_halves(row + (1 + (c >> 1)), value * factor)


def load_from(row: Floats, short: bool, c: int) -> Vector:
    """From value c of a row of either kind."""
    return load_halves(row + (1 + (c >> 1))) * row[0] if short else load(row + c)
