"""Any convolution as a product: a block of patches, gathered while in cache, times panels of weights."""

from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import (
    ceil_div,
    even_share,
    launch,
    multiply,
    panel_width,
    round_up,
    spill_clear,
    spill_copy,
    task_size,
)
from darknet_py.backends.cpu.epilogue import Output, finish, output_of
from darknet_py.backends.cpu.packing import packed
from darknet_py.backends.cpu.partials import WeightGradient, add_or_store, split_sum
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.pool import thread_count
from darknet_py.jit.simd import LANES, Floats, load, prefetch, store
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights

DEPTH = 128  # rows of a panel that stay in L1
PIXELS = 96  # in a block


def gather_patches(g: Geometry, x: Floats, first: int, count: int, channels: int, patches: Floats, pitch: int) -> None:
    """patches[pixel][tap][channel] for `count` output pixels from `first`. x points to the first channel wanted."""
    pixel = g.groups * g.channels
    joined = g.step_x == 1 and channels == pixel  # a row of taps is then one run of memory
    reach_y, reach_x = (g.taps_y - 1) * g.step_y, (g.taps_x - 1) * g.step_x
    line, j = divmod(first, g.out_width)
    image, i = divmod(line, g.out_height)
    for index in range(count):
        top, left = i * g.stride_y + g.origin_y, j * g.stride_x + g.origin_x
        corner, patch = x + ((image * g.in_height + top) * g.in_width + left) * pixel, patches + index * pitch
        if joined and 0 <= top < g.in_height - reach_y and 0 <= left < g.in_width - reach_x:
            run = g.taps_x * channels
            for a in range(g.taps_y):
                spill_copy(patch + a * run, corner + a * g.step_y * g.in_width * pixel, run)
        else:
            for a in range(g.taps_y):
                for b in range(g.taps_x):
                    if 0 <= top + a * g.step_y < g.in_height and 0 <= left + b * g.step_x < g.in_width:
                        spill_copy(patch, corner + (a * g.step_y * g.in_width + b * g.step_x) * pixel, channels)
                    else:
                        spill_clear(patch, channels)
                    patch = patch + channels
        j += 1
        if j == g.out_width:
            i, j = i + 1, 0
            if i == g.out_height:
                image, i = image + 1, 0


class Direct(NamedTuple):
    g: Geometry
    x: Floats
    panels: Floats
    out: Output
    width: int  # of a panel
    pixels: int  # in a task, like the next
    filters: int
    block: int  # pixels gathered at a time
    depth: int  # multiplied at a time
    pitch: int  # of the gathered patches; 0 if each is a pixel of x, where it lies
    run: int  # pixels of y that are evenly spaced: a row, or all


@Kernel
def conv_direct(a: Direct, task: int, scratch: Floats) -> None:
    g, sums, patches = a.g, scratch, scratch + a.block * a.width
    total, depth = g.images * g.out_height * g.out_width, g.taps_y * g.taps_x * g.channels
    rest, part = divmod(task, ceil_div(g.filters, a.filters))
    share, group = divmod(rest, g.groups)
    x, end = a.x + group * g.channels, min(total, (share + 1) * a.pixels)
    pitch = a.pitch if a.pitch else g.groups * g.channels
    for first in range(share * a.pixels, end, a.block):
        count = min(a.block, end - first)
        if a.pitch:
            gather_patches(g, x, first, count, g.channels, patches, pitch)
        else:
            patches = x + first * pitch
        for column in range(part * a.filters, min(g.filters, (part + 1) * a.filters), a.width):
            columns = min(a.width, g.filters - column)
            panel = a.panels + (group * round_up(g.filters, a.width) + column) * depth
            for k in range(0, max(depth, 1), a.depth):
                deep, weights = min(a.depth, depth - k), panel + k * a.width
                ahead = weights + deep * a.width
                multiply(count, columns, deep, patches + k, pitch, 1, weights, sums, a.width, k > 0, ahead)
            _write_block(a, sums, first, count, group * g.filters + column, columns)


def _write_block(a: Direct, sums: Floats, first: int, count: int, channel: int, columns: int) -> None:
    done = 0
    while done < count:
        at, length = (first + done) * a.out.pixel, min(count - done, 16)
        if a.run:
            line, j = divmod(first + done, a.run)
            image, i = divmod(line, a.g.out_height)
            at, length = image * a.out.image + i * a.out.row + j * a.out.pixel, min(length, a.run - j)
        for k in range(0, columns, LANES):
            source = sums + (done * a.width + k)
            finish(a.out, source, a.width, length, at + channel + k, a.out.pixel, channel + k, columns - k)
        done += length


def correlate(problem: Correlation) -> Iterator[Launch]:
    g = problem.geometry
    total, depth, width = (
        g.images * g.out_height * g.out_width,
        g.taps_y * g.taps_x * g.channels,
        panel_width(g.filters),
    )
    panels, pack = packed(problem.weights, width)
    in_place = g[8:14] == (1, 1, 1, 1, 0, 0) and (g.in_height, g.in_width) == (g.out_height, g.out_width)
    pitch = 0 if in_place else round_up(depth, LANES) + LANES
    # A task is a few blocks. With too few pixels for all the threads, they share out the filters as well.
    pixels = round_up(even_share(total, PIXELS * max(1, min(8, total // (PIXELS * 16 * thread_count())))), 6)
    shares = ceil_div(total, pixels) * g.groups
    parts = 1 if shares >= 8 * thread_count() else ceil_div(4 * thread_count(), shares)
    filters = ceil_div(ceil_div(g.filters, width), parts) * width
    if filters >= g.filters and shares < 8 * thread_count():
        pixels = task_size(total, PIXELS)
    block = min(pixels, PIXELS)
    arguments = Direct(
        g, Floats(problem.x), Floats(panels), output_of(problem), width, pixels, filters, block,
        even_share(depth, DEPTH), pitch, 0 if problem.y.dense else g.out_width,
    )  # fmt: skip
    tasks = ceil_div(total, pixels) * g.groups * ceil_div(g.filters, filters)
    yield pack
    yield launch(conv_direct.over(tasks, arguments, scratch=block * (width + pitch)))


@Kernel
def conv_backward_weights_direct(a: WeightGradient, task: int, scratch: Floats) -> None:
    """dweights[tap][channel][filter] = patches^T @ dy, for some pixels, channels and filters of one group."""
    g, taps = a.g, a.g.taps_y * a.g.taps_x
    rest, part = divmod(task, ceil_div(g.filters, a.filters))
    rest, strip = divmod(rest, ceil_div(g.channels, a.channels))
    share, group = divmod(rest, g.groups)
    channels, filters = min(a.channels, g.channels - strip * a.channels), min(a.filters, g.filters - part * a.filters)
    rows, all_filters, first_filter = taps * channels, g.groups * g.filters, group * g.filters + part * a.filters
    pitch = (ceil_div(rows, LANES) + 1 | 1) * LANES  # odd, or a column would sit in a few cache sets
    sums, deltas = scratch, scratch + rows * a.filters
    patches = deltas + a.block * a.filters
    x, start = a.x + (group * g.channels + strip * a.channels), share * a.share
    end = min(start + a.share, g.images * g.out_height * g.out_width)
    for first in range(start, end, a.block):
        count = min(a.block, end - first)
        gather_patches(g, x, first, count, channels, patches, pitch)
        for column in range(0, filters, a.width):
            columns = min(a.width, filters - column)
            for i in range(count):
                dy = a.dy + ((first + i) * all_filters + first_filter + column)
                for k in range(0, columns, LANES):
                    store(deltas + (i * a.width + k), load(dy + k))
                    prefetch(dy + (k + a.block * all_filters))
            multiply(
                rows, columns, count, patches, 1, pitch, deltas, sums + column * rows, a.width, first > start, deltas
            )
    result = a.result + (share * taps * g.channels * all_filters + first_filter)
    for row in range(rows):
        target = result + (row // channels * g.channels + strip * a.channels + row % channels) * all_filters
        for column in range(0, filters, a.width):
            for k in range(0, min(a.width, filters - column), LANES):
                value = load(sums + (column * rows + row * a.width + k))
                add_or_store(target + (column + k), value, filters - column - k, a.add)


def weight_gradient(op: ConvolveBackwardWeights, g: Geometry) -> Iterator[Launch]:
    width, taps = panel_width(g.filters), g.taps_y * g.taps_x
    channels = min(g.channels, round_up(even_share(g.channels, ceil_div(256, taps)), LANES))
    filters = even_share(ceil_div(g.filters, width), 256 // width) * width
    parts = g.groups * ceil_div(g.channels, channels) * ceil_div(g.filters, filters)
    scratch = taps * channels * filters + 64 * (filters + taps * channels + 3 * LANES)
    pixels = g.images * g.out_height * g.out_width
    yield from split_sum(conv_backward_weights_direct, op, g, pixels, parts, (64, channels, filters, width), scratch)
