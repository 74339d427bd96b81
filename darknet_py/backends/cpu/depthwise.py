"""Convolutions with one channel to a group.

A row of pixels is treated as one flat run of floats, so vectors are full whatever the number of channels. The
vector at float f takes its weights from f % channels in a table that wraps around. For a stride, columns are
dealt into that many planes, within which each tap again reads a flat run.
"""

from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import (
    alike_pixels,
    ceil_div,
    launch,
    repeat,
    round_up,
    spill_clear,
    spill_copy,
    task_size,
)
from darknet_py.backends.cpu.epilogue import Output, apply_function, output_of
from darknet_py.backends.cpu.partials import WeightGradient, split_sum
from darknet_py.formulas.maths import where
from darknet_py.jit.kernel import Kernel, TrainingKernel
from darknet_py.jit.simd import LANES, Floats, Ints, as_ints, load, load_part, local_vectors, splat, store, store_part, outlined, no_floats
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights

STACKED = 4
ROWS = 8  # of output that share a vector of weights
TAPS = 9  # whose gradients are summed at once


def suits(g: Geometry) -> bool:
    return g.channels == g.filters == 1 and g.groups > 1 and g.taps_y * g.taps_x > 0


def plane_size(g: Geometry) -> int:
    return round_up((g.out_width + (g.taps_x - 1) * g.step_x // g.stride_x) * g.groups, LANES) + LANES


def band_height(g: Geometry, rows: int) -> int:
    """The input rows behind `rows` rows of output."""
    return (rows - 1) * g.stride_y + (g.taps_y - 1) * g.step_y + 1


def table_pitch(g: Geometry) -> int:
    return round_up(g.groups, LANES) + 2 * LANES


def find_taps(g: Geometry, offsets: Ints) -> None:
    """Where each tap reads in a band."""
    for a in range(g.taps_y):
        for b in range(g.taps_x):
            column, plane = divmod(b * g.step_x, g.stride_x)
            offsets[a * g.taps_x + b] = (a * g.step_y * g.stride_x + plane) * plane_size(g) + column * g.groups


def gather_band(g: Geometry, x: Floats, image: int, top: int, rows: int, band: Floats) -> None:
    """band[row][plane][column][channel], with zeros around the image, for `rows` output rows from `top`."""
    size, pixel = plane_size(g), g.groups
    for plane in range(g.stride_x):
        left = g.origin_x + plane
        limit = (size - LANES) // pixel
        first = min(limit, max(0, ceil_div(-left, g.stride_x)))
        end = max(first, min(limit, ceil_div(g.in_width - left, g.stride_x)))
        for index in range(band_height(g, rows)):
            row = top * g.stride_y + g.origin_y + index
            target = band + (index * g.stride_x + plane) * size
            if not 0 <= row < g.in_height:
                spill_clear(target, size)
                continue
            source = x + ((image * g.in_height + row) * g.in_width + left) * g.in_pitch
            spill_clear(target, first * pixel)
            if g.stride_x == 1 and g.in_pitch == pixel:
                spill_copy(target + first * pixel, source + first * pixel, (end - first) * pixel)
            else:
                for column in range(first, end):
                    spill_copy(target + column * pixel, source + column * g.stride_x * g.in_pitch, pixel)
            spill_clear(target + end * pixel, size - end * pixel - LANES + 1)


class Depthwise(NamedTuple):
    g: Geometry
    x: Floats
    weights: Floats
    tap_strides: tuple[int, int]
    out: Output
    rows: int  # in a task


class Runs(NamedTuple):
    """Runs of consecutive floats, in up to STACKED output rows, that all have the same tap columns inside x."""

    image: Floats  # of x
    zeros: Floats  # stand for a row outside it
    top: int  # the input row and column under the first of those taps
    left: int
    weights: Floats  # of that tap
    taps_x: int
    y: int  # where the first run starts
    rows: int
    count: int
    length: int


@Kernel
def conv_depthwise(a: Depthwise, task: int, scratch: Floats) -> None:
    g, taps, pitch = a.g, a.g.taps_y * a.g.taps_x, table_pitch(a.g)
    image, share = divmod(task, ceil_div(g.out_height, a.rows))
    scale, shift, weights = scratch, scratch + pitch, scratch + 2 * pitch  # weights[tap column][tap row][pitch]
    zeros = weights + taps * pitch
    spill_clear(zeros, g.in_width * g.in_pitch + LANES)
    repeat(scale, a.out.scale, g.groups, g.groups + LANES, 1.0)
    repeat(shift, a.out.shift, g.groups, g.groups + LANES, 0.0)
    for tap in range(taps):
        source = a.weights + (tap % g.taps_y * a.tap_strides[0] + tap // g.taps_y * a.tap_strides[1])
        repeat(weights + tap * pitch, source, g.groups, g.groups + LANES, 0.0)
        for c in range(0, g.groups + LANES, LANES):
            store(weights + (tap * pitch + c), load(weights + (tap * pitch + c)) * load(scale + c))
    x, out = a.x + image * g.in_height * g.in_width * g.in_pitch, a.out
    flat = out.pixel == g.groups and g.stride_x * g.in_pitch == g.groups
    end = min(g.out_height, (share + 1) * a.rows)
    for i in range(share * a.rows, end, STACKED):
        j = 0
        while j < g.out_width:
            left, first_tap, taps_x, count = alike_pixels(g, j)
            runs = Runs(
                x, zeros, i * g.stride_y + g.origin_y, left + first_tap * g.step_x,
                weights + first_tap * g.taps_y * pitch, taps_x, image * out.image + i * out.row + j * out.pixel,
                min(STACKED, end - i), 1 if flat else count, g.groups * (count if flat else 1),
            )  # fmt: skip
            _convolve_runs(g, out, shift, runs)
            for row in range(runs.rows if out.slope < 0 else 0):
                for index in range(runs.count):
                    apply_function(out, runs.y + row * out.row + index * out.pixel, runs.length, 1, 0)
            j += count


@outlined
def _convolve_runs(g: Geometry, out: Output, shift: Floats, runs: Runs) -> None:
    if g.step_y == 1 and g.taps_y == 3 and g.stride_y == 1:
        _sum_runs(g, out, shift, runs, 3, 1)
    elif g.step_y == 1 and g.taps_y == 3 and g.stride_y == 2:
        _sum_runs(g, out, shift, runs, 3, 2)
    elif g.step_y == 1 and g.taps_y == 5 and g.stride_y == 1:
        _sum_runs(g, out, shift, runs, 5, 1)
    else:
        _sum_runs(g, out, shift, runs, 0, 0)


def _input_row(g: Geometry, runs: Runs, below: int) -> Floats:
    row = runs.top + below
    return runs.image + row * g.in_width * g.in_pitch if 0 <= row < g.in_height else runs.zeros


def _sum_runs(g: Geometry, out: Output, shift: Floats, runs: Runs, height: int, stride: int) -> None:
    """With a constant window height and stride, the loops unroll and the stacked rows share their loads."""
    pitch, advance, sums = table_pitch(g), LANES % g.groups, local_vectors()
    slope, addend = splat(out.slope if out.slope >= 0 else 1.0), out.addend if out.slope >= 0 else no_floats()
    whole = runs.length - LANES if runs.rows == STACKED and not addend else -1
    for index in range(runs.count):
        channel = 0
        for at in range(0, runs.length, LANES):
            for i in range(STACKED):
                store(sums + i * LANES, load(shift + channel))
            column, weights = (runs.left + index * g.stride_x) * g.in_pitch + at, runs.weights + channel
            for _ in range(runs.taps_x):
                for tap in range(height or g.taps_y):
                    weight = load(weights + tap * pitch)
                    for i in range(STACKED):
                        row = _input_row(g, runs, i * stride + tap if height else i * g.stride_y + tap * g.step_y)
                        store(sums + i * LANES, load(sums + i * LANES) + weight * load(row + column))
                column, weights = column + g.step_x * g.in_pitch, weights + g.taps_y * pitch
            y = runs.y + index * out.pixel + at
            for i in range(STACKED):
                value = load(sums + i * LANES)
                store(sums + i * LANES, where(value > 0.0, value, value * slope))
            if at <= whole:
                for i in range(STACKED):
                    store(out.y + (y + i * out.row), load(sums + i * LANES))
            else:
                for i in range(STACKED):
                    if i < runs.rows:
                        value = load(sums + i * LANES) + (load(addend + (y + i * out.row)) if addend else splat(0.0))
                        store_part(out.y + (y + i * out.row), value, runs.length - at)
            channel += advance - (g.groups if channel + advance >= g.groups else 0)


def _scratch(g: Geometry, tables: int) -> int:
    return tables * (table_pitch(g) + 1) + LANES + band_height(g, ROWS) * g.stride_x * plane_size(g)


def correlate(problem: Correlation) -> Iterator[Launch]:
    g, strides = problem.geometry, problem.weights.strides
    rows = min(task_size(g.images * ceil_div(g.out_height, STACKED), 10) * STACKED, g.out_height)
    arguments = Depthwise(
        g, Floats(problem.x), Floats(problem.weights), (strides[0], strides[1]), output_of(problem), rows
    )
    tasks = g.images * ceil_div(g.out_height, rows)
    yield launch(conv_depthwise.over(tasks, arguments, (g.taps_y * g.taps_x + 2) * table_pitch(g) + g.in_width * g.in_pitch + 2 * LANES))


@TrainingKernel
def conv_backward_weights_depthwise(a: WeightGradient, task: int, scratch: Floats) -> None:
    """One task: a share of the bands of ROWS output rows."""
    g, taps, pitch = a.g, a.g.taps_y * a.g.taps_x, table_pitch(a.g)
    padded_taps, bands = round_up(taps, TAPS), ceil_div(g.out_height, ROWS)
    offsets, totals = as_ints(scratch), scratch + round_up(padded_taps, LANES)
    band, run = totals + padded_taps * pitch, g.out_width * g.groups
    spill_clear(scratch, round_up(padded_taps, LANES) + padded_taps * pitch)
    find_taps(g, offsets)
    row_step = g.stride_y * g.stride_x * plane_size(g)
    advance = LANES % g.groups
    sums = local_vectors()
    for index in range(task * a.share, min((task + 1) * a.share, g.images * bands)):
        image, top = index // bands, index % bands * ROWS
        rows = min(ROWS, g.out_height - top)
        gather_band(g, a.x, image, top, rows, band)
        for first in range(0, taps, TAPS):
            channel, dy = 0, a.dy + (image * g.out_height + top) * run
            for at in range(0, run, LANES):
                for tap in range(TAPS):
                    store(sums + tap * LANES, splat(0.0))
                for i in range(rows):
                    delta, source = load_part(dy + (i * run + at), run - at), band + (i * row_step + at)
                    for tap in range(TAPS):
                        store(
                            sums + tap * LANES, load(sums + tap * LANES) + delta * load(source + offsets[first + tap])
                        )
                for tap in range(TAPS):
                    total = totals + ((first + tap) * pitch + channel)
                    store(total, load(total) + load(sums + tap * LANES))
                channel += advance - (g.groups if channel + advance >= g.groups else 0)
    for tap in range(taps):
        total, result = totals + tap * pitch, a.result + (task * taps + tap) * g.groups
        for c in range(g.groups + LANES - 1, g.groups - 1, -1):  # unwrap
            total[c - g.groups] += total[c]
        for c in range(g.groups):
            result[c] = total[c] + (result[c] if a.add else 0.0)


def weight_gradient(op: ConvolveBackwardWeights, g: Geometry) -> Iterator[Launch]:
    bands = g.images * ceil_div(g.out_height, ROWS)
    scratch = _scratch(g, round_up(g.taps_y * g.taps_x, TAPS))
    yield from split_sum(conv_backward_weights_depthwise, op, g, bands, 1, (1, 1, 1, LANES), scratch)
