"""Any convolution as a product: a block of patches, gathered while in cache, times panels of weights."""

from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu import int16
from darknet_py.backends.cpu.blocks import (
    alike_pixels,
    even_share,
    into,
    launch,
    matrices,
    multiply,
    panel_width,
    spill_clear,
    spill_copy,
    task_size,
)
from darknet_py.backends.cpu.epilogue import Output, multiply_out, output_of, pool_blocks, unpooled
from darknet_py.backends.cpu.int16 import round_columns, round_rows, row_pitch, row_words
from darknet_py.backends.cpu.packing import packed, rounded
from darknet_py.backends.cpu.partials import TASK_FILTERS, Blocking, WeightGradient, add_or_store, split_sum
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Factors, Floats, load, no_floats
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights
from darknet_py.support.rounding import ceil_div, round_up
from darknet_py.support.threads import thread_count

DEPTH = 128  # rows of a panel that stay in L1
PIXELS = 96  # in a block
LONGEST_ROW = 1200  # rows of a panel that stay in L2
SHORTEST_ROW = 32  # pixels that are worth multiplying in place, since each border costs a product of its own
THIN = 64  # a layer with fewer taps and filters than this needs longer blocks, to pay for starting one
MOST_BLOCKS = 8  # joined into a long one, or into a task: more would leave L2
TASKS_A_THREAD = 16  # before tasks grow, so that a slow thread holds up little
GRADIENT_PIXELS, GRADIENT_ROWS = 64, 256  # of patches at a time: 64 kB, which L2 holds beside the sums
ALIASED = 128  # rows that are a multiple of this many floats apart share a few cache sets, and are copied


def gather_patches(g: Geometry, x: Floats, first: int, count: int, channels: int, patches: Floats, pitch: int) -> None:
    """patches[pixel][tap][channel] for `count` output pixels from `first`. x points to the first channel wanted."""
    pixel = g.in_pitch
    joined = g.step_x == 1 and channels == pixel  # a row of taps is then one run of memory
    reach_y, reach_x = (g.taps_y - 1) * g.step_y, (g.taps_x - 1) * g.step_x
    line, j = divmod(first, g.out_width)
    image, i = divmod(line, g.out_height)
    for index in range(count):
        top, left = i * g.stride_y + g.origin_y, j * g.stride_x + g.origin_x
        corner = x + ((image * g.in_height + top) * g.in_width + left) * pixel
        patch = patches + index * pitch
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
    block: int  # pixels at a time; 0 to take whole rows, where they lie
    depth: int  # multiplied at a time
    pitch: int  # of the gathered patches; 0 if each is a pixel of x, where it lies
    in_int16: bool


@Kernel
def conv_direct(a: Direct, task: int, scratch: Floats) -> None:
    g = a.g
    rest, part = divmod(task, ceil_div(g.filters, a.filters))
    share, group = divmod(rest, g.groups)
    start = share * a.pixels
    end = min(g.images * g.out_height * g.out_width, (share + 1) * a.pixels)
    first_filter, end_filter = part * a.filters, min(g.filters, (part + 1) * a.filters)
    if a.block:
        for first in range(start, end, a.block):
            multiply_block(a, a.x, a.out, group, first, min(a.block, end - first), first_filter, end_filter, scratch)
    else:
        for line in range(start // g.out_width, end // g.out_width):
            image, i = divmod(line, g.out_height)
            out = unpooled(a.out, scratch, i & -2, 0, first_filter, g.out_width, end_filter - first_filter)
            for column in range(first_filter, end_filter, a.width):
                _multiply_row(a, out, image, i, column)
            if out.pooled and i & 1:
                at = image * a.out.image + (i >> 1) * a.out.row + first_filter
                pool_blocks(a.out, at, scratch, out.row, 2, g.out_width, end_filter - first_filter)


def multiply_block(
    a: Direct, x: Floats, out: Output, group: int, first: int, count: int, start: int, end: int, sums: Floats
) -> None:
    """`count` pixels from `first`, for the filters from `start` to `end`."""
    g, depth = a.g, a.g.taps_y * a.g.taps_x * a.g.channels
    patches, pitch = x + (group * g.channels + first * g.in_pitch), g.in_pitch
    if a.pitch:
        patches, pitch = sums + a.block * a.width, a.pitch
        gather_patches(g, x + group * g.channels, first, count, g.channels, patches, pitch)
    # Each run but the last has `a.depth` terms, which take up `step` of a patch and `rows` of a panel.
    runs, step, rows = ceil_div(max(depth, 1), a.depth), a.depth, a.depth
    terms, last = a.depth, depth - (runs - 1) * a.depth
    if a.in_int16:
        words, step = sums + a.block * (a.width + a.pitch), row_pitch(a.depth)
        for run in range(runs):
            own = a.depth if run < runs - 1 else last
            round_rows(patches + run * a.depth, pitch, count, own, words + run * step, runs * step)
        patches, pitch, terms, last = words, runs * step, row_words(a.depth), row_words(last)
        rows, depth = terms + 1, runs * (terms + 1)
    evenly_spaced = out.row == g.out_width * out.pixel and out.image == g.out_height * out.row
    for column in range(start, end, a.width):
        columns, k = min(a.width, g.filters - column), 0
        weights = a.panels + (group * round_up(g.filters, a.width) + column) * depth
        for run in range(runs - 1):
            factors = matrices(columns, terms, patches + k, pitch, 1, weights, a.width, a.in_int16)
            k, weights = k + step, weights + rows * a.width
            multiply(count, factors, into(sums, a.width, run > 0), weights, rows * a.width)
        # The next panel, or after the last one the next pixels, can arrive meanwhile.
        ahead, ahead_size, done = weights + last * a.width, rows * a.width, 0
        if column + a.width >= end and not a.pitch:
            ahead, ahead_size = x + (group * g.channels + (first + count) * g.in_pitch), count * g.in_pitch
        while done < count:
            at, length = (first + done) * out.pixel, count
            if not evenly_spaced:
                line, j = divmod(first + done, g.out_width)
                at = line // g.out_height * out.image + line % g.out_height * out.row + j * out.pixel
                length = min(count - done, g.out_width - j)
            factors = matrices(columns, last, patches + (done * pitch + k), pitch, 1, weights, a.width, a.in_int16)
            earlier = sums + done * a.width if k else no_floats()
            multiply_out(length, factors, out, at, group * g.filters + column, earlier, ahead, ahead_size)
            done += length


def _multiply_row(a: Direct, out: Output, image: int, i: int, column: int) -> None:
    """Each row of taps is a run of x, so nothing is gathered. At the border the runs are fewer, or shorter."""
    g, run = a.g, a.g.taps_x * a.g.channels
    top, j = i * g.stride_y + g.origin_y, 0
    first_row = max(0, -top)
    runs = max(0, min(g.taps_y, g.in_height - top) - first_row)
    while j < g.out_width:
        left, first_tap, taps, count = alike_pixels(g, j)
        x = a.x + ((image * g.in_height + top + first_row) * g.in_width + left + first_tap) * g.channels
        weights = a.panels + (column * g.taps_y * run + (first_row * run + first_tap * g.channels) * a.width)
        factors = Factors(
            columns=min(a.width, g.filters - column),
            depth=taps * g.channels,
            a=x,
            a_row=g.stride_x * g.channels,
            a_step=1,
            b=weights,
            b_row=a.width,
            runs=runs,
            a_run=g.in_width * g.channels,
            b_run=run * a.width,
            in_int16=0,
        )
        at = image * out.image + i * out.row + j * out.pixel
        ahead = x + runs * g.in_width * g.channels
        multiply_out(count, factors, out, at, column, no_floats(), ahead, g.stride_y * g.in_width * g.channels)
        j += count


def is_pointwise(g: Geometry) -> bool:
    window = g.taps_y, g.taps_x, g.stride_y, g.stride_x, g.origin_y, g.origin_x
    return window == (1, 1, 1, 1, 0, 0) and g.in_height == g.out_height and g.in_width == g.out_width


def _runs_lie_in_place(g: Geometry) -> bool:
    """Whether each row of taps is one run of x, and rows of pixels are long enough to multiply one at a time."""
    adjacent = g.groups == g.step_y == g.step_x == 1 and g.in_pitch == g.channels and not is_pointwise(g)
    return adjacent and 0 < g.taps_y * g.taps_x * g.channels <= LONGEST_ROW and g.out_width >= SHORTEST_ROW


def can_pool(g: Geometry) -> bool:
    """It takes two whole rows at a time then, which int16 does not."""
    return _runs_lie_in_place(g) and not int16.pays(g.channels, g.filters, 0, fixed_weights=True)


class Product(NamedTuple):
    preparation: list[Launch]  # of the weights
    arguments: Direct
    scratch: int


def correlate(problem: Correlation, may_round: bool) -> Iterator[Launch]:
    g, (preparation, a, scratch) = problem.geometry, product_for(problem, may_round)
    tasks = ceil_div(g.images * g.out_height * g.out_width, a.pixels) * g.groups * ceil_div(g.filters, a.filters)
    yield from preparation
    yield launch(conv_direct.over(tasks, a, scratch))


def product_for(problem: Correlation, may_round: bool) -> Product:
    g, threads = problem.geometry, thread_count()
    total, depth = g.images * g.out_height * g.out_width, g.taps_y * g.taps_x * g.channels
    width = panel_width(g.filters)
    pitch = 0 if is_pointwise(g) else round_up(depth, LANES) + LANES
    # A short sum would spend much of its time on the scale, so the weights take that where they can.
    folds = problem.scale and problem.scale.buffer.fixed and problem.weights.strides[4] == 1
    panels, pack = packed(problem.weights, width, scale=problem.scale if folds else None)
    block = PIXELS * max(1, min(MOST_BLOCKS, THIN // max(depth, width)))
    # A task is a few blocks. Where the weights outweigh the pixels, threads share out the filters instead.
    pixels = task_size(total, block * max(1, min(MOST_BLOCKS, total // (block * TASKS_A_THREAD * threads))))
    filters = round_up(g.filters, width)
    if total < 4 * threads * PIXELS and g.filters >= max(total, 2 * width):
        filters = ceil_div(ceil_div(g.filters, width), 2 * threads) * width
        shares = ceil_div(threads, g.groups * ceil_div(g.filters, filters))
        pixels = block = even_share(total, min(2 * PIXELS, ceil_div(total, shares)))
    run = even_share(depth, DEPTH)
    # In an input gradient, the pixels that a stride skips have no terms to round.
    in_int16 = may_round and depth > 0 and int16.pays(g.channels, g.filters, total, pack.once)
    preparation = [pack]
    if in_int16:
        run = round_up(even_share(depth, int16.RUN), 2 * LANES)
        panels, rounding = rounded(panels, run)
        preparation.append(rounding)
    elif _runs_lie_in_place(g):
        line = g.out_width * (2 if problem.pooled else 1)
        pixels = task_size(total // line, ceil_div(pixels, line)) * line
        block = 0
    arguments = Direct(
        g=g,
        x=Floats(problem.x),
        panels=Floats(panels),
        out=output_of(problem._replace(scale=None) if folds else problem),
        width=width,
        pixels=pixels,
        filters=filters,
        block=block,
        depth=run,
        pitch=pitch,
        in_int16=in_int16,
    )
    words = ceil_div(depth, run) * row_pitch(run) * in_int16
    scratch = 2 * g.out_width * filters + LANES if problem.pooled else block * (width + pitch + words)
    return Product(preparation, arguments, scratch)


@Kernel
def conv_backward_weights_direct(a: WeightGradient, task: int, scratch: Floats) -> None:
    """dweights[tap][channel][filter] = patches^T @ dy, for some pixels, channels and filters of one group."""
    g, taps = a.g, a.g.taps_y * a.g.taps_x
    rest, part = divmod(task, ceil_div(g.filters, a.filters))
    rest, strip = divmod(rest, ceil_div(g.channels, a.channels))
    share, group = divmod(rest, g.groups)
    channels = min(a.channels, g.channels - strip * a.channels)
    filters = min(a.filters, g.filters - part * a.filters)
    rows, all_filters, first_filter = taps * channels, g.groups * g.filters, group * g.filters + part * a.filters
    sums, start = scratch, share * a.share
    if _runs_lie_in_place(g) and not a.in_int16:  # the shares are then of rows, not pixels
        spill_clear(sums, rows * a.filters)
        for line in range(start, min(start + a.share, g.images * g.out_height)):
            for column in range(0, filters, a.width):
                _add_row(a, line, first_filter + column, min(a.width, filters - column), sums + column * rows)
    else:
        own = Part(a.x + (group * g.channels + strip * a.channels), channels, first_filter, filters)
        end = min(start + a.share, g.images * g.out_height * g.out_width)
        for first in range(start, end, a.block):
            _add_block(a, own, first, min(a.block, end - first), sums, first > start)
    result = a.result + (share * taps * g.channels * all_filters + first_filter)
    for row in range(rows):
        target = result + (row // channels * g.channels + strip * a.channels + row % channels) * all_filters
        for column in range(0, filters, a.width):
            for k in range(0, min(a.width, filters - column), LANES):
                value = load(sums + (column * rows + row * a.width + k))
                add_or_store(target + (column + k), value, filters - column - k, a.add)


class Part(NamedTuple):
    """The piece of dweights that a task sums."""

    x: Floats  # at its first channel
    channels: int
    first_filter: int
    filters: int


def _add_block(a: WeightGradient, part: Part, first: int, count: int, sums: Floats, accumulate: bool) -> None:
    """The share of sums[panel][tap][channel][width] from `count` pixels. Scratch space follows the sums."""
    x, channels, first_filter, filters = part
    g, rows, all_filters = a.g, a.g.taps_y * a.g.taps_x * channels, a.g.groups * a.g.filters
    deltas, source, step = sums + rows * a.filters, x + first * g.in_pitch, g.in_pitch
    patches, half = deltas + max(a.block, 2) * a.filters, ceil_div(count, 2)
    pitch = (ceil_div(rows, LANES) + 1 | 1) * LANES  # odd, or a column would sit in a few cache sets
    x_in_place = is_pointwise(g) and g.in_pitch % ALIASED != 0
    if not x_in_place:
        gather_patches(g, x, first, count, channels, patches, pitch)
        source, step = patches, pitch
    if a.in_int16:
        round_columns(source, step, count, rows, patches, pitch, half)
        source, step, x_in_place = patches, pitch, False
    for column in range(0, filters, a.width):
        columns = min(a.width, filters - column)
        dy = a.dy + (first * all_filters + first_filter + column)
        factors = matrices(columns, count, source, 1, step, dy, all_filters)
        if all_filters % ALIASED == 0 or a.in_int16:
            for i in range(count):
                spill_copy(deltas + i * a.width, dy + i * all_filters, columns)
            if a.in_int16:
                round_columns(deltas, a.width, count, columns, deltas, a.width, half)
            factors = matrices(columns, half if a.in_int16 else count, source, 1, step, deltas, a.width, a.in_int16)
        ahead, size = a.dy + (first + count) * all_filters, count * all_filters
        if x_in_place and (column or channels > filters):
            ahead, size = source + count * step, count * step
        multiply(rows, factors, into(sums + column * rows, a.width, accumulate), ahead, size)


def _add_row(a: WeightGradient, line: int, column: int, columns: int, sums: Floats) -> None:
    """One output row's share of sums[tap][channel][width], read from x where it lies."""
    g = a.g
    image, i = divmod(line, g.out_height)
    top, j = i * g.stride_y + g.origin_y, 0
    while j < g.out_width:
        left, first_tap, taps, count = alike_pixels(g, j)
        dy = a.dy + ((line * g.out_width + j) * g.filters + column)
        for row in range(max(0, -top), min(g.taps_y, g.in_height - top)):
            x = a.x + ((image * g.in_height + top + row) * g.in_width + left + first_tap) * g.channels
            factors = matrices(columns, count, x, 1, g.stride_x * g.channels, dy, g.filters)
            epilogue = into(sums + (row * g.taps_x + first_tap) * g.channels * a.width, a.width, True)
            size = count * g.filters
            ahead = x + g.stride_y * g.in_width * g.channels if row else dy + g.out_width * g.filters
            multiply(taps * g.channels, factors, epilogue, ahead, count * g.stride_x * g.channels if row else size)
        j += count


def weight_gradient(op: ConvolveBackwardWeights, g: Geometry, may_round: bool) -> Iterator[Launch]:
    width, taps = panel_width(g.filters), g.taps_y * g.taps_x
    channels = min(g.channels, round_up(even_share(g.channels, ceil_div(GRADIENT_ROWS, taps)), LANES))
    items = g.images * g.out_height * g.out_width
    # Both operands are rounded here, so one of them must be used twice as often as elsewhere.
    in_int16 = may_round and int16.pays(min(g.channels, g.filters), max(g.channels, g.filters) // 2, items)
    block = 2 * GRADIENT_PIXELS if in_int16 else GRADIENT_PIXELS
    if _runs_lie_in_place(g) and not in_int16:
        channels, items = g.channels, g.images * g.out_height
    filters = even_share(ceil_div(g.filters, width), TASK_FILTERS // width) * width
    parts = g.groups * ceil_div(g.channels, channels) * ceil_div(g.filters, filters)
    scratch = taps * channels * filters + block * (filters + taps * channels + 3 * LANES)
    blocking = Blocking(items, parts, block, channels, filters, width, in_int16)
    yield from split_sum(conv_backward_weights_direct, op, g, blocking, scratch)
