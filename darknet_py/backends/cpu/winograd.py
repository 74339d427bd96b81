"""3x3 convolutions at stride 1 with a quarter of the multiplications: 36 products, one for each point of a tile."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import even_share, into, launch, matrices, multiply, panel_width
from darknet_py.backends.cpu.epilogue import Output, apply_function, in_registers, output_of
from darknet_py.backends.cpu.functions import rectified
from darknet_py.backends.cpu.packing import packed
from darknet_py.backends.cpu.partials import WeightGradient, add_or_store, split_sum
from darknet_py.backends.cpu.winograd_transforms import (
    Transform,
    both_sides,
    input_to_points,
    output_to_points,
    points_to_output,
    points_to_weights,
    weights_to_points,
)
from darknet_py.jit.kernel import Kernel, TrainingKernel
from darknet_py.jit.pool import thread_count
from darknet_py.jit.simd import LANES, Floats, load, local_vectors, outlined, prefetch, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights
from darknet_py.plan.tensor import Tensor
from darknet_py.rounding import ceil_div, round_up

POINTS = 36
SKEW = 16  # floats between the points' planes, which would otherwise share a few cache sets


def tiles_along(side: int, dilation: int) -> int:
    """With a dilation d, a tile takes every d-th pixel, and d tiles interleave."""
    return side // (4 * dilation) * dilation + min(side % (4 * dilation), dilation)


def overhang(g: Geometry) -> tuple[int, int]:
    """By how many rows the tiles start above the image and end below it.

    Only a tile's first row of outputs needs its first row of points, and only its last the last. So where the tiles
    overhang by two or more, one row goes to the top, and points are saved at both ends.
    """
    spare = -g.out_height % 4 if g.step_y == 1 else 0
    return spare // 2, spare - spare // 2


def tile_count(g: Geometry) -> int:
    return g.images * tiles_along(g.out_height, g.step_y) * tiles_along(g.out_width, g.step_x)


def suits(g: Geometry) -> bool:
    """Whether it saves work, once the transforms and the tiles' overhang are paid for."""
    plain = (g.groups, g.taps_y, g.taps_x, g.stride_y, g.stride_x, g.step_y) == (1, 3, 3, 1, 1, g.step_x)
    return plain and min(g.channels, g.filters) >= 12 and g.images * g.out_height * g.out_width >= 7 * tile_count(g)


def locate(g: Geometry, tile: int) -> tuple[int, int, int]:
    """A tile's image, and its first output row and column."""
    line, j = divmod(tile, tiles_along(g.out_width, g.step_x))
    image, i = divmod(line, tiles_along(g.out_height, g.step_y))
    if g.step_x == 1:
        return image, 4 * i - overhang(g)[0], 4 * j
    return image, 4 * i - 3 * (i % g.step_y), 4 * j - 3 * (j % g.step_x)


def transform_tile(
    transform: Transform, side: int, step: int, image: Floats, height: int, width: int, pixel: int,
    top: int, left: int, channels: int, points: Floats, plane: int,
) -> None:  # fmt: skip
    """points[point * plane + channel] from the square at (top, left), which may hang over the image's edge."""
    corner = image + (top * width + left) * pixel
    down = step * width * pixel
    across = step * pixel
    if top >= 0 and left >= 0 and top + (side - 1) * step < height and left + (side - 1) * step < width:
        for c in range(0, channels, LANES):
            for i in range(side):
                for j in range(side + 4, side + 8):  # the tile after the next
                    prefetch(corner + (c + i * down + j * across))
            both_sides(transform, side, 6, corner + c, down, across, points + c, plane)
        return
    padded = local_vectors()
    for index in range(side * side):
        store(padded + index * LANES, splat(0.0))
    first_i, end_i = max(0, ceil_div(-top, step)), min(side, ceil_div(height - top, step))
    first_j, end_j = max(0, ceil_div(-left, step)), min(side, ceil_div(width - left, step))
    for c in range(0, channels, LANES):
        for i in range(first_i, end_i):
            for j in range(first_j, end_j):
                store(padded + (i * side + j) * LANES, load(corner + (i * down + j * across + c)))
        both_sides(transform, side, 6, padded, side * LANES, LANES, points + c, plane)


@outlined
def transform_inputs(
    g: Geometry, x: Floats, first: int, count: int, channels: int, points: Floats, pitch: int, plane: int
) -> None:
    """points[point][tile][channel] for `count` tiles from `first`."""
    for t in range(count):
        image, i, j = locate(g, first + t)
        transform_tile(
            input_to_points, 6, g.step_x, x + image * g.in_height * g.in_width * g.in_pitch, g.in_height, g.in_width,
            g.in_pitch, i + g.origin_y, j + g.origin_x, channels, points + t * pitch, plane,
        )  # fmt: skip


def transform_weights(weights: Floats, channels: int, width: int, points: Floats, plane: int, early: int) -> None:
    """From weights[channel][tap][width] to points[point][channel][width]. Prefetches `early` ninths as many more."""
    for c in range(channels):
        for k in range(0, width, LANES):
            taps = weights + (c * 9 * width + k)
            for line in range(early):
                prefetch(weights + (channels * 9 * width + (c * width + k) * early + line * LANES))
            both_sides(weights_to_points, 3, 6, taps, 3 * width, width, points + (c * width + k), plane)


class Winograd(NamedTuple):
    g: Geometry
    x: Floats
    weights: Floats  # [panel][channel][tap][width]
    weight_points: Floats  # [panel][chunk][point][channel][width]; null if tasks transform the weights as they go
    out: Output
    width: int  # of a panel
    chunk: int  # channels multiplied at a time
    tiles: int  # in a task, like filters
    filters: int


@Kernel
def winograd_weights(a: Winograd, task: int, scratch: Floats) -> None:
    panel, chunk = divmod(task, ceil_div(a.g.channels, a.chunk))
    weights = a.weights + (panel * a.g.channels + chunk * a.chunk) * 9 * a.width
    plane = a.chunk * a.width + SKEW
    channels = min(a.chunk, a.g.channels - chunk * a.chunk)
    transform_weights(weights, channels, a.width, a.weight_points + task * POINTS * plane, plane, 0)


@Kernel
def conv_winograd(a: Winograd, task: int, scratch: Floats) -> None:
    """One task: a block of tiles, which stays in cache from x to y, for some of the filters."""
    g, chunks = a.g, ceil_div(a.g.channels, a.chunk)
    part, block = divmod(task, ceil_div(tile_count(g), a.tiles))
    first = block * a.tiles
    count = min(a.tiles, tile_count(g) - first)
    input_plane = count * a.chunk + SKEW
    weight_plane = a.chunk * a.width + SKEW
    sum_plane = count * a.width + SKEW
    sums, inputs = scratch, scratch + POINTS * sum_plane
    own_weights = inputs + chunks * POINTS * input_plane
    for chunk in range(chunks):
        channels = min(a.chunk, g.channels - chunk * a.chunk)
        points = inputs + chunk * POINTS * input_plane
        transform_inputs(g, a.x + chunk * a.chunk, first, count, channels, points, a.chunk, input_plane)

    for column in range(part * a.filters, min(g.filters, (part + 1) * a.filters), a.width):
        panel, columns = column // a.width, min(a.width, g.filters - column)
        for chunk in range(chunks):
            channels = min(a.chunk, g.channels - chunk * a.chunk)
            if a.weight_points:
                weights = a.weight_points + (panel * chunks + chunk) * POINTS * weight_plane
                ahead, ahead_step = weights + weight_plane, weight_plane
            else:
                taps = a.weights + (panel * g.channels + chunk * a.chunk) * 9 * a.width
                # The products of a few tiles are over too soon to fetch the whole of the next chunk.
                weights, early = own_weights, 7 if count <= 8 else 0
                transform_weights(taps, channels, a.width, weights, weight_plane, early)
                ahead, ahead_step = taps + channels * (9 + early) * a.width, channels * a.width * (9 - early) // POINTS
            for point in range(POINTS):
                points = inputs + (chunk * POINTS + point) * input_plane
                kernels = weights + point * weight_plane
                low, high = _tiles_needing(g, point, first, count)
                factors = matrices(columns, channels, points + low * a.chunk, a.chunk, 1, kernels, a.width)
                sink = into(sums + (point * sum_plane + low * a.width), a.width, chunk > 0)
                multiply(high - low, factors, sink, ahead + point * ahead_step, ahead_step)
        for t in range(count):
            _write_tile(g, a.out, first + t, sums + t * a.width, sum_plane, column, columns)


def _tiles_needing(g: Geometry, point: int, first: int, count: int) -> tuple[int, int]:
    """Of `count` tiles from `first`, the start and end of those that have a use for this point."""
    across, (above, below) = tiles_along(g.out_width, g.step_x), overhang(g)
    low = across - first if point < 6 and above else 0
    high = tile_count(g) - across - first if point >= POINTS - 6 and below else count
    return max(low, 0), min(high, count)


@outlined
def _write_tile(g: Geometry, out: Output, tile: int, sums: Floats, plane: int, column: int, columns: int) -> None:
    image, top, left = locate(g, tile)
    corner = image * out.image + top * out.row + left * out.pixel + column
    pixels, down, across = local_vectors(), g.step_x * out.row, g.step_x * out.pixel
    first, end = int(top < 0), min(4, ceil_div(g.out_height - top, g.step_x))
    length = min(4, ceil_div(g.out_width - left, g.step_x))
    slope, addend = in_registers(out)
    last_plain = columns - LANES if end - first == length == 4 and not addend else -1
    for k in range(0, columns, LANES):
        both_sides(points_to_output, 6, 4, sums + k, 6 * plane, plane, pixels, LANES)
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


def correlate(problem: Correlation) -> Iterator[Launch]:
    g, threads = problem.geometry, thread_count()
    width, total = panel_width(g.filters), tile_count(g)
    panels = ceil_div(g.filters, width)
    weights, pack = packed(problem.weights, width, taps_inside=True)
    # Transformed weights are four times as large. Unless many tiles use them, remaking them beats fetching them.
    ahead_of_time = total > (40 if pack.once else 256) or g.channels * g.filters <= 128 * 128
    # Blocks are sized so that a block's sums, and weights that are remade, stay in an L2 of 1 MB.
    chunk = round_up(even_share(g.channels, 128 if ahead_of_time else 64 if total > 24 else 32), LANES)
    tiles = even_share(total, 24 if g.channels * g.filters <= 64 * 64 else 48 if ahead_of_time else 64)
    blocks = ceil_div(total, tiles)
    parts = 1 if blocks >= threads else min(panels, threads)  # too few tiles: threads share out the filters
    tiles = ceil_div(total, round_up(blocks, threads // math.gcd(threads, parts)))
    filters, chunks = ceil_div(panels, parts) * width, ceil_div(g.channels, chunk)
    weight_plane = chunk * width + SKEW
    points = Tensor.new(panels, chunks, POINTS, weight_plane, fixed=pack.once) if ahead_of_time else None
    arguments = Winograd(
        g, Floats(problem.x), Floats(None if points else weights), Floats(points), output_of(problem),
        width, chunk, tiles, filters,
    )  # fmt: skip
    yield pack
    if points:
        step = winograd_weights.over(panels * chunks, arguments._replace(weights=Floats(weights)))
        yield Launch(step, [weights, points], pack.once)
    scratch = POINTS * (tiles * width + SKEW + chunks * (tiles * chunk + SKEW) + weight_plane)
    yield launch(conv_winograd.over(ceil_div(total, tiles) * ceil_div(g.filters, filters), arguments, scratch))


@TrainingKernel
def conv_backward_weights_winograd(a: WeightGradient, task: int, scratch: Floats) -> None:
    """One task: some channels and filters, summed over some tiles while they are still points."""
    g = a.g
    rest, part = divmod(task, ceil_div(g.filters, a.filters))
    share, strip = divmod(rest, ceil_div(g.channels, a.channels))
    channels = min(a.channels, g.channels - strip * a.channels)
    filters = min(a.filters, g.filters - part * a.filters)
    pitch = (ceil_div(channels, LANES) | 1) * LANES  # odd, or a column would sit in a few cache sets
    input_plane = a.block * pitch + SKEW
    delta_plane = a.block * a.width + SKEW
    sum_plane = channels * a.width + SKEW
    inputs, deltas = scratch, scratch + POINTS * input_plane
    sums = deltas + POINTS * delta_plane
    start = share * a.share
    end = min((share + 1) * a.share, tile_count(g))
    result = a.result + ((share * 9 * g.channels + strip * a.channels) * g.filters + part * a.filters)
    for first in range(start, end, a.block):
        count = min(a.block, end - first)
        transform_inputs(g, a.x + strip * a.channels, first, count, channels, inputs, pitch, input_plane)
        for column in range(0, filters, a.width):
            columns = min(a.width, filters - column)
            panel = sums + (column // a.width * POINTS * sum_plane if end - start > a.block else 0)
            for t in range(count):
                image, i, j = locate(g, first + t)
                dy = a.dy + (image * g.out_height * g.out_width * g.filters + part * a.filters + column)
                transform_tile(
                    output_to_points, 4, g.step_x, dy, g.out_height, g.out_width, g.filters, i, j, columns,
                    deltas + t * a.width, delta_plane,
                )  # fmt: skip
            for point in range(POINTS):
                own = deltas + point * delta_plane
                factors = matrices(columns, count, inputs + point * input_plane, 1, pitch, own, a.width)
                sink = into(panel + point * sum_plane, a.width, first > start)
                multiply(channels, factors, sink, own + delta_plane, delta_plane)
            if first + count == end:
                _write_taps(a, panel, sum_plane, channels, columns, result + column)


def _write_taps(a: WeightGradient, sums: Floats, plane: int, channels: int, columns: int, result: Floats) -> None:
    taps, tap_size = local_vectors(), a.g.channels * a.g.filters
    for c in range(channels):
        for k in range(0, columns, LANES):
            both_sides(points_to_weights, 6, 3, sums + (c * a.width + k), 6 * plane, plane, taps, LANES)
            for tap in range(9):
                target = result + (tap * tap_size + c * a.g.filters + k)
                prefetch(target + 2 * a.g.filters)
                add_or_store(target, load(taps + tap * LANES), columns - k, a.add)


def weight_gradient(op: ConvolveBackwardWeights, g: Geometry) -> Iterator[Launch]:
    width, total = panel_width(g.filters), tile_count(g)
    block = even_share(total, 64)
    channels = round_up(even_share(g.channels, 128), LANES)
    filters = even_share(ceil_div(g.filters, width), 256 // width) * width
    parts = ceil_div(g.channels, channels) * ceil_div(g.filters, filters)
    scratch = POINTS * (block * (channels + LANES + width) + 2 * SKEW + filters // width * (channels * width + SKEW))
    yield from split_sum(
        conv_backward_weights_winograd, op, g, total, parts, (block, channels, filters, width), scratch
    )
