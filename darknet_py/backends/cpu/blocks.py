"""Pieces that many kernels share: small vector loops, the panel product, and making a launch."""

from darknet_py.jit.arguments import fields
from darknet_py.jit.kernel import Step
from darknet_py.jit.simd import (
    LANES,
    NARROW_TILE_ROWS,
    TILE_ROWS,
    TILE_VECTORS,
    Epilogue,
    Factors,
    Floats,
    Pointer,
    load,
    load_part,
    multiply_tile,
    no_floats,
    outlined,
    splat,
    store,
    store_part,
)
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Geometry
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div, round_up
from darknet_py.support.threads import thread_count


def launch(step: Step, once: bool = False) -> Launch:
    return Launch(step, list(filter(None, targets_of(step))), once)


def targets_of(step: Step) -> list[Tensor | None]:
    """What each of its packed arguments points to."""
    return [field.target if isinstance(field, Pointer) else None for field in fields(step.arguments)]


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that are no larger than `most`."""
    return ceil_div(count, ceil_div(count, max(most, 1))) if count else 1


def task_size(count: int, most: int) -> int:
    """Like even_share, with a number of parts that the threads can share evenly."""
    return ceil_div(count, round_up(ceil_div(count, max(most, 1)), thread_count()))


def panel_width(columns: int) -> int:
    """How many of a product's columns one register tile covers."""
    return even_share(ceil_div(columns, LANES), TILE_VECTORS) * LANES


def alike_pixels(g: Geometry, j: int) -> tuple[int, int, int, int]:
    """For output column j: its first input column, first tap inside x, taps inside, and the columns like it."""
    left, reach = j * g.stride_x + g.origin_x, (g.taps_x - 1) * g.step_x
    if 0 <= left < g.in_width - reach:
        return left, 0, g.taps_x, min(ceil_div(g.in_width - reach - left, g.stride_x), g.out_width - j)
    first = max(0, ceil_div(-left, g.step_x))
    return left, first, max(0, min(g.taps_x, ceil_div(g.in_width - left, g.step_x)) - first), 1


def copy(target: Floats, source: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store_part(target + at, load_part(source + at, count - at), count - at)


def spill_copy(target: Floats, source: Floats, count: int) -> None:
    """Copies whole vectors, so up to LANES - 1 floats too many."""
    at = 0
    while at < count:
        store(target + at, load(source + at))
        at += LANES


def spill_clear(target: Floats, count: int) -> None:
    """Zeroes whole vectors, so up to LANES - 1 floats too many."""
    for at in range(0, count, LANES):
        store(target + at, splat(0.0))


def repeat(target: Floats, source: Floats, count: int, total: int, missing: float) -> None:
    """Fills at least `total` floats with copies of source[:count], or with `missing` if the source is null."""
    if source:
        for at in range(0, total, count):
            spill_copy(target + at, source, min(count, total - at))
    else:
        for at in range(0, total, LANES):
            store(target + at, splat(missing))


def multiply(rows: int, factors: Factors, epilogue: Epilogue, ahead: Floats, ahead_size: int) -> None:
    """One panel of a product, a register tile at a time. Prefetches up to `ahead_size` floats from `ahead`."""
    multiply_from(0, rows, factors, epilogue, ahead, ahead_size)


@outlined
def multiply_from(row: int, rows: int, factors: Factors, epilogue: Epilogue, ahead: Floats, ahead_size: int) -> None:
    height = TILE_ROWS if 2 * ceil_div(factors.columns, LANES) > TILE_VECTORS else NARROW_TILE_ROWS
    fetched = 0
    while row < rows:
        left = rows - row
        count = height if left >= height + 4 else left if left <= height else (left + 1) >> 1  # no thin last tile
        multiply_tile(factors, epilogue, row, count, ahead + fetched if fetched < ahead_size else factors.b)
        row, fetched = row + count, fetched + factors.depth * LANES


def matrices(
    columns: int, depth: int, a: Floats, a_row: int, a_step: int, b: Floats, b_row: int, in_int16: int = 0
) -> Factors:
    return Factors(
        columns=columns,
        depth=depth,
        a=a,
        a_row=a_row,
        a_step=a_step,
        b=b,
        b_row=b_row,
        runs=1,
        a_run=0,
        b_run=0,
        in_int16=in_int16,
    )


def into(sums: Floats, pitch: int, accumulate: bool) -> Epilogue:
    """Plain sums, which replace those there or add to them."""
    return Epilogue(
        c=sums,
        c_row=pitch,
        earlier=sums if accumulate else no_floats(),
        earlier_row=pitch,
        scale=no_floats(),
        shift=no_floats(),
        slope=1.0,
        addend=no_floats(),
        addend_row=0,
    )
