"""Depthwise 3x3 and 5x5 at stride 1, the commonest kinds: x is read where it lies, "
"and each load serves several rows."""

from darknet_py.backends.cpu.blocks import spill_clear
from darknet_py.formulas.maths import where
from darknet_py.jit.simd import LANES, Floats, Vector, load, local_vectors, splat, store
from darknet_py.plan.correlation import Geometry


def reads_in_place(g: Geometry) -> bool:
    plain = g.stride_y == g.stride_x == g.step_y == g.step_x == 1 and g.in_pitch == g.groups
    return plain and g.taps_y in (3, 5)


def lane_numbers() -> Vector:
    numbers = local_vectors()
    for lane in range(LANES):
        numbers[lane] = lane
    return load(numbers)


def sum_rows(
    g: Geometry, taps_y: int, rows: int, corner: Floats, top: int, at: int, weights: Floats, pitch: int, result: Floats
) -> None:
    """`rows` vectors of output, one below the other, at float `at` of their rows. taps_y and rows are constants.

    `corner` is where input row `top` starts, or would.
    """
    run, sums, taps = g.in_width * g.groups, local_vectors(), local_vectors()  # registers
    spill_clear(sums, rows * LANES)
    whole_rows = top >= 0 and top + rows + taps_y - 1 <= g.in_height
    for b in range(g.taps_x):
        start = at + (g.origin_x + b) * g.groups
        if not -LANES < start < run:
            continue
        for a in range(taps_y):
            store(taps + a * LANES, load(weights + (a * g.taps_x + b) * pitch))
        if whole_rows and 0 <= start <= run - LANES:
            for row in range(rows + taps_y - 1):
                _spread(taps_y, rows, row, load(corner + (row * run + start)), taps, sums)
        else:
            place = lane_numbers() + start
            inside = where(place < 0.0, run, place) < run
            for row in range(rows + taps_y - 1):
                value = load(corner + (row * run + start)) if 0 <= top + row < g.in_height else splat(0.0)
                _spread(taps_y, rows, row, where(inside, value, 0.0), taps, sums)
    for i in range(rows):
        store(result + i * LANES, load(sums + i * LANES))


def _spread(taps_y: int, rows: int, row: int, value: Vector, taps: Floats, sums: Floats) -> None:
    for a in range(taps_y):
        if 0 <= row - a < rows:
            store(sums + (row - a) * LANES, load(sums + (row - a) * LANES) + load(taps + a * LANES) * value)
