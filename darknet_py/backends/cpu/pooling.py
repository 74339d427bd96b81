"""Maximum and median over windows of any shape. One task is one row of the result."""

from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import launch
from darknet_py.formulas.maths import where
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, Vector, load, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Geometry, window_geometry
from darknet_py.plan.primitives import Pool, PoolBackward


class Pooling(NamedTuple):
    g: Geometry
    x: Floats  # dx and dy, going back
    y: Floats
    chosen: Floats
    addend: Floats
    median: bool


def _maximum(g: Geometry, corner: Floats, top: int, left: int) -> tuple[Vector, Vector]:
    best, chosen = splat(-3.4028234e38), splat(-1.0)
    for a in range(max(0, -top), min(g.taps_y, g.in_height - top)):
        for b in range(max(0, -left), min(g.taps_x, g.in_width - left)):
            value = load(corner + (a * g.in_width + b) * g.channels)
            best, chosen = where(value > best, value, best), where(value > best, a * g.taps_x + b, chosen)
    return best, chosen


def _median(g: Geometry, corner: Floats, top: int, left: int, values: Floats) -> tuple[Vector, Vector]:
    """The value that has half of the others below it, where an equal value counts as below if it comes earlier."""
    taps = g.taps_y * g.taps_x
    best = load(corner + (g.taps_y // 2 * g.in_width + g.taps_x // 2) * g.channels)
    chosen = splat(taps // 2)
    if top < 0 or left < 0 or top + g.taps_y > g.in_height or left + g.taps_x > g.in_width:
        return best, chosen
    for a in range(g.taps_y):
        for b in range(g.taps_x):
            store(values + (a * g.taps_x + b) * LANES, load(corner + (a * g.in_width + b) * g.channels))
    for tap in range(taps):
        value, rank = load(values + tap * LANES), splat(0.0)
        for other in range(tap):
            rank += where(load(values + other * LANES) <= value, 1.0, 0.0)
        for other in range(tap + 1, taps):
            rank += where(load(values + other * LANES) < value, 1.0, 0.0)
        best = where(rank == taps // 2, value, best)
        chosen = where(rank == taps // 2, tap, chosen)
    return best, chosen


@Kernel
def pool(a: Pooling, task: int, scratch: Floats) -> None:
    g = a.g
    image, i = divmod(task, g.out_height)
    for j in range(g.out_width):
        top, left = i * g.stride_y + g.origin_y, j * g.stride_x + g.origin_x
        for c in range(0, g.channels, LANES):
            corner = a.x + (((image * g.in_height + top) * g.in_width + left) * g.channels + c)
            at = (task * g.out_width + j) * g.channels + c
            if not (a.median or a.chosen):  # compiled without the search for the tap
                store_part(a.y + at, _maximum(g, corner, top, left)[0], g.channels - c)
                continue
            best, chosen = _median(g, corner, top, left, scratch) if a.median else _maximum(g, corner, top, left)
            store_part(a.y + at, best, g.channels - c)
            if a.chosen:
                store_part(a.chosen + at, chosen, g.channels - c)


def _covering(position: int, taps: int, stride: int, outputs: int) -> tuple[int, int]:
    """The outputs whose windows hold `position`, which counts from the first window's start."""
    return max(0, (position - taps + stride) // stride), min(outputs, position // stride + 1)


@Kernel
def pool_backward(a: Pooling, task: int, scratch: Floats) -> None:
    g = a.g
    image, row = divmod(task, g.in_height)
    first_i, end_i = _covering(row - g.origin_y, g.taps_y, g.stride_y, g.out_height)
    for column in range(g.in_width):
        first_j, end_j = _covering(column - g.origin_x, g.taps_x, g.stride_x, g.out_width)
        for c in range(0, g.channels, LANES):
            at = (task * g.in_width + column) * g.channels + c
            total = load(a.addend + at) if a.addend else splat(0.0)
            for i in range(first_i, end_i):
                for j in range(first_j, end_j):
                    tap = (row - g.origin_y - i * g.stride_y) * g.taps_x + column - g.origin_x - j * g.stride_x
                    output = ((image * g.out_height + i) * g.out_width + j) * g.channels + c
                    total += where(load(a.chosen + output) == tap, load(a.y + output), 0.0)
            store_part(a.x + at, total, g.channels - c)


def lower(op: Pool) -> Iterator[Launch]:
    g = window_geometry(op.x, op.y, op.window, 1)
    arguments = Pooling(g, Floats(op.x), Floats(op.y), Floats(op.chosen), Floats(), op.median)
    yield launch(pool.over(g.images * g.out_height, arguments, op.window.taps * LANES))


def lower_backward(op: PoolBackward) -> Iterator[Launch]:
    g = window_geometry(op.dx, op.dy, op.window, 1)
    arguments = Pooling(g, Floats(op.dx), Floats(op.dy), Floats(op.chosen), Floats(op.addend), False)
    yield launch(pool_backward.over(g.images * g.in_height, arguments))
