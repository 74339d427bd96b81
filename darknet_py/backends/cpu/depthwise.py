"""Convolutions with one channel to a group, read where they lie.

At stride 1 a row of pixels is one flat run of floats, so vectors are full whatever the number of channels. The vector
at float f takes its weights from f % channels in a table that wraps around. Otherwise each pixel is a run.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import alike_pixels, launch, repeat, spill_clear, task_size
from darknet_py.backends.cpu.epilogue import Output, apply_function, in_registers, output_of
from darknet_py.backends.cpu.functions import rectified
from darknet_py.backends.cpu.partials import Blocking, WeightGradient, split_sum
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, load, local_vectors, outlined, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights
from darknet_py.support.rounding import ceil_div, round_up
from darknet_py.support.threads import thread_count

ROWS = 4  # of output at a time, which share the loads of weights and of x


def suits(g: Geometry) -> bool:
    return g.channels == g.filters == 1 and g.groups > 1 and g.taps_y * g.taps_x > 0


def table_pitch(g: Geometry) -> int:
    return round_up(g.groups, LANES) + 3 * LANES


def zeros_size(g: Geometry) -> int:
    return max(g.in_width * g.in_pitch, g.out_width * g.groups) + 2 * LANES


class Runs(NamedTuple):
    """Runs of consecutive floats, side by side in up to ROWS output rows, with the same tap columns inside x."""

    image: Floats  # of x
    zeros: Floats  # stand for a row outside it
    top: int  # the input row and column under the first of those taps
    left: int
    table: Floats  # [tap column][tap row][table pitch], from that tap
    taps_x: int
    rows: int
    pixels: int  # of output, in a row
    number: int  # of runs in a row
    length: int


def _runs_at(
    g: Geometry, x: Floats, table: Floats, image: int, i: int, j: int, bottom: int, end: int, flat: bool
) -> Runs:
    """Those from output pixel (i, j), up to row `bottom` and column `end` at most. The zeros follow the table."""
    left, first_tap, taps_x, pixels = alike_pixels(g, j)
    pixels = min(pixels, end - j)
    flat, column = flat and g.stride_x * g.in_pitch == g.groups, g.taps_y * table_pitch(g)
    return Runs(
        image=x + image * g.in_height * g.in_width * g.in_pitch,
        zeros=table + g.taps_x * column,
        top=i * g.stride_y + g.origin_y,
        left=left + first_tap * g.step_x,
        table=table + first_tap * column,
        taps_x=taps_x,
        rows=min(ROWS, bottom - i),
        pixels=pixels,
        number=1 if flat else pixels,
        length=g.groups * (pixels if flat else 1),
    )


def _input_row(g: Geometry, runs: Runs, below: int) -> Floats:
    row = runs.top + below
    return runs.image + row * g.in_width * g.in_pitch if 0 <= row < g.in_height else runs.zeros


def _next_channel(g: Geometry, channel: int, advance: int) -> int:
    channel += advance
    return channel - g.groups if channel >= g.groups else channel


def _unrolled(work: Callable[..., None], g: Geometry, runs: Runs, arguments: tuple[object, ...]) -> None:
    """Calls `work` with the window's height, stride and step, as constants where they are the usual ones."""
    if g.taps_y == 3 and g.stride_y == 1 and g.step_y == 1:
        work(g, runs, 3, 1, 1, *arguments)
    elif g.taps_y == 3 and g.stride_y == 2 and g.step_y == 1:
        work(g, runs, 3, 2, 1, *arguments)
    elif g.taps_y == 5 and g.stride_y == 1 and g.step_y == 1:
        work(g, runs, 5, 1, 1, *arguments)
    else:
        work(g, runs, g.taps_y, g.stride_y, g.step_y, *arguments)


class Depthwise(NamedTuple):
    g: Geometry
    x: Floats
    weights: Floats
    tap_strides: tuple[int, int]
    out: Output
    rows: int  # in a task: a multiple of ROWS
    columns: int


@Kernel
def conv_depthwise(a: Depthwise, task: int, scratch: Floats) -> None:
    rest, part = divmod(task, ceil_div(a.g.out_width, a.columns))
    image, share = divmod(rest, ceil_div(a.g.out_height, a.rows))
    bottom, end = min(a.g.out_height, (share + 1) * a.rows), min(a.g.out_width, (part + 1) * a.columns)
    fill_tables(a, scratch)
    convolve_rows(a.g, a.x, scratch, a.out, image, share * a.rows, bottom, part * a.columns, end)


def tables_size(g: Geometry) -> int:
    return (g.taps_y * g.taps_x + 2) * table_pitch(g) + zeros_size(g) + LANES


def fill_tables(a: Depthwise, tables: Floats) -> None:
    """The scale, the shift, each tap's weights times the scale, and zeros."""
    g, out, taps, pitch = a.g, a.out, a.g.taps_y * a.g.taps_x, table_pitch(a.g)
    scale, shift, weights, length = tables, tables + pitch, tables + 2 * pitch, g.groups + 2 * LANES
    repeat(scale, out.scale, g.groups, length, 1.0)
    repeat(shift, out.shift, g.groups, length, 0.0)
    for tap in range(taps):
        source = a.weights + (tap % g.taps_y * a.tap_strides[0] + tap // g.taps_y * a.tap_strides[1])
        repeat(weights + tap * pitch, source, g.groups, length, 0.0)
        for c in range(0, length, LANES):
            store(weights + (tap * pitch + c), load(weights + (tap * pitch + c)) * load(scale + c))
    spill_clear(weights + taps * pitch, zeros_size(g))


def convolve_rows(
    g: Geometry, x: Floats, tables: Floats, out: Output, image: int, top: int, bottom: int, left: int, end: int
) -> None:
    shift, weights = tables + table_pitch(g), tables + 2 * table_pitch(g)
    for i in range(top, bottom, ROWS):
        j = left
        while j < end:
            runs = _runs_at(g, x, weights, image, i, j, bottom, end, out.pixel == g.groups)
            at = image * out.image + i * out.row + j * out.pixel
            _convolve_runs(g, runs, out, shift, at)
            if out.slope < 0:
                for row in range(runs.rows):
                    apply_function(out, at + row * out.row, runs.length, runs.number, out.pixel)
            j += runs.pixels


@outlined
def _convolve_runs(g: Geometry, runs: Runs, out: Output, shift: Floats, start: int) -> None:
    _unrolled(_sum_taps, g, runs, (out, shift, start))


def _sum_taps(
    g: Geometry, runs: Runs, height: int, stride: int, step: int, out: Output, shift: Floats, start: int
) -> None:
    """Writes from out.y[start], with the function and the addend if that is a rectifier."""
    sums, advance, (slope, addend) = local_vectors(), LANES % g.groups, in_registers(out)
    # Two vectors at a time keep more sums in flight. A taller window would not be unrolled then.
    paired = runs.length - runs.length % (2 * LANES) if height <= 3 and not addend else 0
    for index in range(runs.number):
        column, y, channel = (runs.left + index * g.stride_x) * g.in_pitch, start + index * out.pixel, 0
        for at in range(0, paired, 2 * LANES):
            _sum_block(g, runs, (height, stride, step), 2, column + at, channel, shift, slope, sums)
            for i in range(ROWS):
                if i < runs.rows:
                    for j in range(2):
                        store(out.y + (y + at + i * out.row + j * LANES), load(sums + (j * ROWS + i) * LANES))
            channel = _next_channel(g, _next_channel(g, channel, advance), advance)
        for at in range(paired, runs.length, LANES):
            _sum_block(g, runs, (height, stride, step), 1, column + at, channel, shift, slope, sums)
            for i in range(ROWS):
                if i < runs.rows:
                    value, place = load(sums + i * LANES), y + at + i * out.row
                    store_part(out.y + place, value + load(addend + place) if addend else value, runs.length - at)
            channel = _next_channel(g, channel, advance)


def _sum_block(
    g: Geometry,
    runs: Runs,
    window: tuple[int, int, int],
    vectors: int,
    column: int,
    channel: int,
    shift: Floats,
    slope: float,
    sums: Floats,
) -> None:
    """sums[vector][row], rectified, from `column` floats into the rows of x."""
    (height, stride, step), pitch, weights = window, table_pitch(g), runs.table + channel
    for j in range(vectors):
        for i in range(ROWS):
            store(sums + (j * ROWS + i) * LANES, load(shift + (channel + j * LANES)))
    for _ in range(runs.taps_x):
        for tap in range(height):
            for j in range(vectors):
                weight = load(weights + (tap * pitch + j * LANES))
                for i in range(ROWS):
                    total, x = sums + (j * ROWS + i) * LANES, _input_row(g, runs, i * stride + tap * step)
                    store(total, load(total) + weight * load(x + (column + j * LANES)))
        column, weights = column + g.step_x * g.in_pitch, weights + height * pitch
    for i in range(vectors * ROWS):
        store(sums + i * LANES, rectified(load(sums + i * LANES), slope))


def correlate(problem: Correlation, may_round: bool) -> Iterator[Launch]:
    g, a = problem.geometry, arguments_for(problem)
    tasks = g.images * ceil_div(g.out_height, a.rows) * ceil_div(g.out_width, a.columns)
    yield launch(conv_depthwise.over(tasks, a, tables_size(g)))


def arguments_for(problem: Correlation) -> Depthwise:
    g, strides = problem.geometry, problem.weights.strides
    bands = ceil_div(g.out_height, ROWS)
    rows = ROWS * min(task_size(g.images * bands, 10), bands)
    shares = g.images * ceil_div(g.out_height, rows)
    columns = ceil_div(g.out_width, max(1, thread_count() // shares))  # with too few rows, threads share those
    return Depthwise(
        g=g,
        x=Floats(problem.x),
        weights=Floats(problem.weights),
        tap_strides=(strides[0], strides[1]),
        out=output_of(problem),
        rows=rows,
        columns=columns,
    )


@Kernel
def conv_backward_weights_depthwise(a: WeightGradient, task: int, scratch: Floats) -> None:
    """One task: a share of the bands of ROWS output rows. The table is of totals."""
    g, taps, pitch, bands = a.g, a.g.taps_y * a.g.taps_x, table_pitch(a.g), ceil_div(a.g.out_height, ROWS)
    spill_clear(scratch, taps * pitch + zeros_size(g))
    for band in range(task * a.share, min((task + 1) * a.share, g.images * bands)):
        image, i, j = band // bands, band % bands * ROWS, 0
        while j < g.out_width:
            runs = _runs_at(g, a.x, scratch, image, i, j, g.out_height, g.out_width, True)
            _correlate_runs(g, runs, a.dy + ((image * g.out_height + i) * g.out_width + j) * g.groups)
            j += runs.pixels
    for tap in range(taps):
        total = scratch + (tap % g.taps_x * g.taps_y + tap // g.taps_x) * pitch
        result = a.result + (task * taps + tap) * g.groups
        for c in range(g.groups + LANES - 1, g.groups - 1, -1):  # unwrap
            total[c - g.groups] += total[c]
        for c in range(g.groups):
            result[c] = total[c] + (result[c] if a.add else 0.0)


@outlined
def _correlate_runs(g: Geometry, runs: Runs, dy: Floats) -> None:
    _unrolled(_add_to_taps, g, runs, (dy,))


def _add_to_taps(g: Geometry, runs: Runs, height: int, stride: int, step: int, dy: Floats) -> None:
    pitch, deltas, advance = table_pitch(g), local_vectors(), LANES % g.groups
    for index in range(runs.number):
        channel = 0
        for at in range(0, runs.length, LANES):
            for i in range(ROWS):
                row = dy + i * g.out_width * g.groups if i < runs.rows else runs.zeros
                store(deltas + i * LANES, load(row + (index * g.groups + at)))
            column, totals = (runs.left + index * g.stride_x) * g.in_pitch + at, runs.table + channel
            for _ in range(runs.taps_x):
                for tap in range(height):
                    total = splat(0.0)
                    for i in range(ROWS):
                        total += load(deltas + i * LANES) * load(_input_row(g, runs, i * stride + tap * step) + column)
                    store_part(totals + tap * pitch, load(totals + tap * pitch) + total, runs.length - at)
                column, totals = column + g.step_x * g.in_pitch, totals + height * pitch
            channel = _next_channel(g, channel, advance)


def weight_gradient(op: ConvolveBackwardWeights, g: Geometry, may_round: bool) -> Iterator[Launch]:
    bands = g.images * ceil_div(g.out_height, ROWS)
    scratch = g.taps_y * g.taps_x * table_pitch(g) + zeros_size(g) + LANES
    yield from split_sum(
        conv_backward_weights_depthwise,
        op,
        g,
        Blocking(items=bands, parts=1, block=1, channels=1, filters=1, width=LANES),
        scratch,
    )
