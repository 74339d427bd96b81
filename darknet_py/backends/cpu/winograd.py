"""3x3 convolutions with one product for each point of a tile: 36 in place of 144, or 81 at stride 2."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu import int16
from darknet_py.backends.cpu.blocks import even_share, into, launch, multiply, panel_width, spill_copy
from darknet_py.backends.cpu.epilogue import Output, apply_function, in_registers, output_of, pool_blocks, unpooled
from darknet_py.backends.cpu.functions import rectified
from darknet_py.backends.cpu.int16 import round_columns, round_rows, row_pitch, row_words
from darknet_py.backends.cpu.packing import Panels, Weights, pack_part, packed, weights_of
from darknet_py.backends.cpu.winograd_taps import chunk_size, remake_points, round_taps, scales_in
from darknet_py.backends.cpu.winograd_tiles import (
    POINTS,
    SKEW,
    locate,
    overhang,
    point_sides,
    tile_count,
    tiles_along,
    transform_inputs,
)
from darknet_py.backends.cpu.winograd_transforms import (
    both_sides,
    points_to_output,
    strided_points_to_output,
    strided_weights_to_points,
    weights_to_points,
)
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import (
    LANES,
    Factors,
    Floats,
    load,
    local_vectors,
    outlined,
    prefetch,
    splat,
    store,
    store_part,
)
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div, round_up
from darknet_py.support.threads import thread_count

FEWEST_CHANNELS = 12  # with fewer, the transforms cost more than the products save
FILLED, FILLED_STRIDED = 7, 12  # of a tile's 16 pixels, on average. Stride 2 saves less, so it can waste less
FEWEST_STRIDED = 8  # tiles, to pay for transforming the weights
MANY_TILES, MANY_TILES_TRAINING = 40, 256  # the second is larger, since training transforms weights in every step
FEW_WEIGHTS = 128 * 128  # channels times filters, whose points take 2.4 MB and are still found in cache
FEW_TILES, MANY_WEIGHTS = 16, 256 * 256  # in an image; as above. Memory then holds up int16 products of 16 lanes


def suits(g: Geometry) -> bool:
    """Whether it saves work, once the transforms and the tiles' overhang are paid for."""
    square = (g.groups, g.taps_y, g.taps_x, g.stride_y, g.step_y) == (1, 3, 3, g.stride_x, g.step_x)
    if not square or min(g.channels, g.filters) < FEWEST_CHANNELS:
        return False
    pixels, tiles = g.images * g.out_height * g.out_width, tile_count(g)
    if g.stride_x == 1:
        return pixels >= FILLED * tiles
    return (g.stride_x, g.step_x) == (2, 1) and tiles >= FEWEST_STRIDED and pixels >= FILLED_STRIDED * tiles


def can_pool(g: Geometry) -> bool:
    """If no block of 2x2 lies across two tiles."""
    return g.step_x == 1 and overhang(g)[0] == 0


class Winograd(NamedTuple):
    g: Geometry
    x: Floats
    weights: Floats  # [panel][channel][tap][width]; null if they are transformed ahead of time
    weight_points: Floats  # [panel][chunk][point][channel][width]; null if tasks transform the weights as they go
    short_taps: Floats  # [panel][chunk] of winograd_taps.py, instead of either
    out: Output
    width: int  # of a panel
    chunk: int  # channels multiplied at a time
    tiles: int  # in a task, like filters
    filters: int
    in_int16: bool


def _planes(a: Winograd, tiles: int) -> tuple[int, int, int]:
    """Floats from one point to the next: in a chunk of inputs, in one of weights, and in the sums."""
    rows = row_words(a.chunk) + 1 if a.in_int16 else a.chunk
    return tiles * _input_pitch(a) + SKEW, rows * a.width + SKEW, tiles * a.width + SKEW


def _input_pitch(a: Winograd) -> int:
    return row_pitch(a.chunk) if a.in_int16 else a.chunk


@outlined
def _weight_points(a: Winograd, taps: Floats, channels: int, points: Floats, spare: Floats, early: int) -> None:
    """From taps[channel][tap][width] to points[point][channel][width]. Prefetches `early` ninths as many more.

    Points that will be rounded wait in `spare`, a vector of filters at a time.
    """
    _, plane, _ = _planes(a, a.tiles)
    step = LANES if a.in_int16 else a.width
    exact, exact_plane = (spare, channels * LANES + SKEW) if a.in_int16 else (points, plane)
    for first in range(0, a.width, step):
        for c in range(channels):
            for k in range(0, step, LANES):
                source, target = taps + (c * 9 * a.width + first + k), exact + (c * step + k)
                for line in range(early):
                    prefetch(taps + (channels * 9 * a.width + (c * a.width + first + k) * early + line * LANES))
                if a.g.stride_x == 1:
                    both_sides(weights_to_points, 3, 6, source, 3 * a.width, a.width, target, exact_plane)
                else:
                    both_sides(strided_weights_to_points, 3, 6, source, 3 * a.width, a.width, target, exact_plane)
        for point in range(POINTS if a.in_int16 else 0):
            words = points + (point * plane + first)
            round_columns(exact + point * exact_plane, LANES, channels, LANES, words, a.width, row_words(channels))


def _input_points(a: Winograd, x: Floats, first: int, count: int, channels: int, points: Floats, spare: Floats) -> None:
    """points[point][tile][channel]. Those that will be rounded wait in `spare`, a tile at a time."""
    plane, pitch, side = _planes(a, count)[0], _input_pitch(a), point_sides(a.g)[0]
    if not a.in_int16:
        transform_inputs(a.g, x, first, count, channels, points, pitch, plane)
    for t in range(count if a.in_int16 else 0):
        transform_inputs(a.g, x, first + t, 1, channels, spare, 0, a.chunk + SKEW)
        round_rows(spare, a.chunk + SKEW, side * side, channels, points + t * pitch, plane)


class Preparation(NamedTuple):
    product: Winograd
    weights: Weights


@Kernel
def winograd_weights(job: Preparation, task: int, scratch: Floats) -> None:
    """One task: a chunk of a panel, which is packed in cache. Neighbouring tasks read neighbouring weights."""
    a, chunks = job.product, ceil_div(job.product.g.channels, job.product.chunk)
    panel, chunk = divmod(task, chunks)
    if job.weights.strides[4] == 1:
        chunk, panel = divmod(task, ceil_div(a.g.filters, a.width))
    first, column, index = chunk * a.chunk, panel * a.width, panel * chunks + chunk
    (_, plane, _), channels = _planes(a, a.tiles), min(a.chunk, a.g.channels - first)
    weights, rest = scratch, scratch + 9 * a.chunk * a.width
    for tap in range(9):
        to = Panels(weights + tap * a.width, a.width, 0, 9 * a.width)
        pack_part(job.weights, tap, 0, (first, first + channels), (column, column + a.width), to)
    if not a.short_taps:
        _weight_points(a, weights, channels, a.weight_points + index * POINTS * plane, rest, 0)
        return
    taps, points = a.short_taps + index * chunk_size(a.chunk, a.width), rest + 9 * a.chunk * a.width
    round_taps(weights, channels, a.width, taps, rest)
    _weight_points(a, rest, channels, points, points + POINTS * plane, 0)  # only for their scales
    for point in range(POINTS):
        scales = points + (point * plane + row_words(channels) * a.width)
        spill_copy(scales_in(taps, channels, a.width) + point * a.width, scales, a.width)


@Kernel
def conv_winograd(a: Winograd, task: int, scratch: Floats) -> None:
    """One task: a block of tiles, which stays in cache from x to y, for some of the filters."""
    g, chunks = a.g, ceil_div(a.g.channels, a.chunk)
    part, block = divmod(task, ceil_div(tile_count(g), a.tiles))
    first = block * a.tiles
    count = min(a.tiles, tile_count(g) - first)
    input_plane, weight_plane, sum_plane = _planes(a, count)
    side, sum_side = point_sides(g)
    sums, inputs = scratch, scratch + sum_side * sum_side * sum_plane
    own_weights = inputs + chunks * side * side * input_plane
    spare = own_weights + POINTS * weight_plane
    for chunk in range(chunks):
        channels = min(a.chunk, g.channels - chunk * a.chunk)
        points = inputs + chunk * side * side * input_plane
        _input_points(a, a.x + chunk * a.chunk, first, count, channels, points, spare)

    for column in range(part * a.filters, min(g.filters, (part + 1) * a.filters), a.width):
        panel, columns = column // a.width, min(a.width, g.filters - column)
        for chunk in range(chunks):
            channels = min(a.chunk, g.channels - chunk * a.chunk)
            if a.weight_points:
                weights = a.weight_points + (panel * chunks + chunk) * POINTS * weight_plane
                ahead, ahead_step = weights + weight_plane, weight_plane
            elif a.short_taps:
                size, weights = chunk_size(a.chunk, a.width), own_weights
                taps = a.short_taps + (panel * chunks + chunk) * size
                remake_points(taps, channels, a.width, weights, weight_plane, taps + size)
                early = 6 * row_words(channels) * a.width
                ahead, ahead_step = taps + (size + early), (size - early) // POINTS
            else:
                taps = a.weights + (panel * g.channels + chunk * a.chunk) * 9 * a.width
                # The products of a few tiles are over too soon to fetch the whole of the next chunk.
                weights, early = own_weights, 7 if count <= 8 else 0
                _weight_points(a, taps, channels, weights, spare, early)
                ahead, ahead_step = taps + channels * (9 + early) * a.width, channels * a.width * (9 - early) // POINTS
            points = inputs + chunk * side * side * input_plane
            factors = Chunk(first, count, channels, columns, points, weights)
            _multiply_points(a, factors, sums, chunk > 0, ahead, ahead_step)
        for t in range(count):
            _write_tile(g, a.out, first + t, sums + t * a.width, sum_plane, column, columns)


class Chunk(NamedTuple):
    """Some channels of some tiles, and their weights for one panel."""

    first: int
    tiles: int
    channels: int
    columns: int
    inputs: Floats
    weights: Floats


def _multiply_points(a: Winograd, chunk: Chunk, sums: Floats, accumulate: bool, ahead: Floats, ahead_step: int) -> None:
    """sums[point][tile][filter], from one chunk of inputs[point][tile][channel] and weights[point][channel][filter].

    At stride 2, each sum but a side's first also takes the odd point that is 4 further on, times weight 5.
    """
    first, count, channels, columns, inputs, weights = chunk
    g, fetched, pitch = a.g, 0, _input_pitch(a)
    side, sum_side = point_sides(g)
    input_plane, weight_plane, sum_plane = _planes(a, count)
    for i in range(sum_side):
        low, high = _tiles_needing(g, i, first, count)
        for j in range(sum_side):
            target = sums + ((i * sum_side + j) * sum_plane + low * a.width)
            across = g.stride_x if j else 1
            runs = 1 if a.in_int16 else across  # of one product. Rounded points each have their own scale
            for odd_row in range(g.stride_y if i else 1):
                for odd in range(0, across, runs):
                    factors = Factors(
                        columns=columns,
                        depth=row_words(channels) if a.in_int16 else channels,
                        a=inputs + (((i + 4 * odd_row) * side + j + 4 * odd) * input_plane + low * pitch),
                        a_row=pitch,
                        a_step=1,
                        b=weights + ((5 if odd_row else i) * 6 + (5 if odd else j)) * weight_plane,
                        b_row=a.width,
                        runs=runs,
                        a_run=4 * input_plane,
                        b_run=(5 - j) * weight_plane,
                        in_int16=a.in_int16,
                    )
                    epilogue = into(target, a.width, accumulate or odd_row + odd > 0)
                    multiply(high - low, factors, epilogue, ahead + fetched * ahead_step, ahead_step)
                    fetched = min(fetched + 1, POINTS - 1)


def _tiles_needing(g: Geometry, row: int, first: int, count: int) -> tuple[int, int]:
    """Of `count` tiles from `first`, the start and end of those that have a use for this row of sums."""
    top_row, bottom_row = (0, 5) if g.stride_y == 1 else (1, 4)  # of the points at 0 and at infinity
    across, (above, below) = tiles_along(g.out_width, g.step_x), overhang(g)
    low = across - first if row == top_row and above else 0
    high = tile_count(g) - across - first if row == bottom_row and below else count
    return max(low, 0), min(high, count)


@outlined
def _write_tile(g: Geometry, final: Output, tile: int, sums: Floats, plane: int, column: int, columns: int) -> None:
    (image, top, left), space = locate(g, tile), local_vectors()
    out = unpooled(final, space, top, left, column, 4, columns)
    corner = image * out.image + top * out.row + left * out.pixel + column
    pixels, down, across = local_vectors(), g.step_x * out.row, g.step_x * out.pixel
    first, end = int(top < 0), min(4, ceil_div(g.out_height - top, g.step_x))
    length = min(4, ceil_div(g.out_width - left, g.step_x))
    slope, addend = in_registers(out)
    last_plain = columns - LANES if end - first == length == 4 and not addend else -1
    for k in range(0, columns, LANES):
        if g.stride_x == 1:
            both_sides(points_to_output, 6, 4, sums + k, 6 * plane, plane, pixels, LANES)
        else:
            both_sides(strided_points_to_output, 5, 4, sums + k, 5 * plane, plane, pixels, LANES)
        scale = load(out.scale + (column + k)) if out.scale else splat(1.0)
        shift = load(out.shift + (column + k)) if out.shift else splat(0.0)
        for i in range(4):
            for j in range(4):
                at = corner + k + i * down + j * across
                value = rectified(load(pixels + (4 * i + j) * LANES) * scale + shift, slope)
                if k <= last_plain:
                    store(out.y + at, value)
                elif first <= i < end and j < length:
                    store_part(out.y + at, value + load(addend + at) if addend else value, columns - k)
    if out.slope < 0:
        for i in range(first, end):
            apply_function(out, corner + i * down, columns, length, across)
    if out.pooled:
        at = image * final.image + (top >> 1) * final.row + (left >> 1) * final.pixel + column
        pool_blocks(final, at, space, out.row, 4, length, columns)


def correlate(problem: Correlation, may_round: bool) -> Iterator[Launch]:
    g, threads = problem.geometry, thread_count()
    total, fixed = tile_count(g), problem.weights.buffer.fixed
    in_int16 = may_round and int16.pays(g.channels, g.filters, total, fixed)
    starved = LANES == 16 and total <= FEW_TILES * g.images and g.channels * g.filters >= MANY_WEIGHTS
    short = in_int16 and fixed and starved and g.stride_x == 1
    width = 2 * LANES if short else panel_width(g.filters)
    panels = ceil_div(g.filters, width)
    # Transformed weights are four times as large, or twice in int16. Unless many tiles use them, remaking them beats
    # fetching them. Rounding them again does not.
    many = total > (MANY_TILES if fixed or in_int16 else MANY_TILES_TRAINING)
    ahead_of_time = many or g.channels * g.filters <= FEW_WEIGHTS or (in_int16 and fixed)
    # Blocks are sized so that a block's sums, and weights that are remade, stay in an L2 of 1 MB.
    chunk = round_up(even_share(g.channels, 128 if ahead_of_time else 64 if total > 24 else 32), LANES)
    most = 24 if g.channels * g.filters <= 64 * 64 else 48 if ahead_of_time else 64
    if in_int16:  # faster products need more tiles for each fetch of a weight, where narrow panels leave room
        chunk = round_up(even_share(g.channels, int16.RUN // 2), 2 * LANES)  # the transforms magnify rounding
        most *= 2 if width <= 32 else 1
    tiles = even_share(total, most)
    blocks = ceil_div(total, tiles)
    parts = 1 if blocks >= threads else min(panels, threads)  # too few tiles: threads share out the filters
    tiles = ceil_div(total, round_up(blocks, threads // math.gcd(threads, parts)))
    filters, chunks = ceil_div(panels, parts) * width, ceil_div(g.channels, chunk)
    arguments = Winograd(
        g=g,
        x=Floats(problem.x),
        weights=Floats(),
        weight_points=Floats(),
        short_taps=Floats(),
        out=output_of(problem),
        width=width,
        chunk=chunk,
        tiles=tiles,
        filters=filters,
        in_int16=in_int16,
    )
    input_plane, weight_plane, sum_plane = _planes(arguments, tiles)
    spare = POINTS * (chunk * LANES + SKEW) * in_int16  # which is more than a tile's inputs take
    if ahead_of_time:
        ready = Tensor.new(panels, chunks, chunk_size(chunk, width) if short else POINTS * weight_plane, fixed=fixed)
        arguments = (
            arguments._replace(short_taps=Floats(ready)) if short else arguments._replace(weight_points=Floats(ready))
        )
        scratch = 9 * chunk * width + spare + short * (9 * chunk * width + POINTS * weight_plane)
        step = winograd_weights.over(panels * chunks, Preparation(arguments, weights_of(problem.weights)), scratch)
        yield Launch(step, [problem.weights, ready], fixed)
    else:
        weights, pack = packed(problem.weights, width, taps_inside=True)
        arguments = arguments._replace(weights=Floats(weights))
        yield pack
    inputs, sums = (side * side for side in point_sides(g))
    scratch = sums * sum_plane + inputs * chunks * input_plane + POINTS * weight_plane + spare
    yield launch(conv_winograd.over(ceil_div(total, tiles) * ceil_div(g.filters, filters), arguments, scratch))
