"""The weight gradient of a 3x3 convolution at stride 1, summed as Winograd's points."""

from collections.abc import Iterator

from darknet_py.backends.cpu import int16, winograd
from darknet_py.backends.cpu.blocks import even_share, into, matrices, multiply, panel_width
from darknet_py.backends.cpu.int16 import round_columns
from darknet_py.backends.cpu.partials import TASK_FILTERS, Blocking, WeightGradient, add_or_store, split_sum
from darknet_py.backends.cpu.winograd_tiles import (
    POINTS,
    SKEW,
    Square,
    locate,
    tile_count,
    transform_inputs,
    transform_tile,
)
from darknet_py.backends.cpu.winograd_transforms import both_sides, output_to_points, points_to_weights
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, load, local_vectors, prefetch
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights
from darknet_py.support.rounding import ceil_div, round_up

TILES, CHANNELS = 64, 128  # at a time: one point of their inputs is 32 kB, which stays in L1


def suits(g: Geometry) -> bool:
    return g.stride_x == 1 and winograd.suits(g)


@Kernel
def conv_backward_weights_winograd(a: WeightGradient, task: int, scratch: Floats) -> None:
    """One task: some channels and filters, summed over some tiles while they are still points."""
    g = a.g
    rest, part = divmod(task, ceil_div(g.filters, a.filters))
    share, strip = divmod(rest, ceil_div(g.channels, a.channels))
    channels = min(a.channels, g.channels - strip * a.channels)
    filters = min(a.filters, g.filters - part * a.filters)
    pitch = (ceil_div(channels, LANES) | 1) * LANES  # odd, or a column would sit in a few cache sets
    input_plane = max(a.block, 2) * pitch + SKEW  # one tile, once rounded, also has its scale
    delta_plane = max(a.block, 2) * a.width + SKEW
    sum_plane = channels * a.width + SKEW
    inputs, deltas = scratch, scratch + POINTS * input_plane
    sums = deltas + POINTS * delta_plane
    start = share * a.share
    end = min((share + 1) * a.share, tile_count(g))
    result = a.result + ((share * 9 * g.channels + strip * a.channels) * g.filters + part * a.filters)
    for first in range(start, end, a.block):
        count = min(a.block, end - first)
        transform_inputs(g, a.x + strip * a.channels, first, count, channels, inputs, pitch, input_plane)
        half = ceil_div(count, 2)
        for point in range(POINTS if a.in_int16 else 0):  # in place: a word takes the place of its first term
            own = inputs + point * input_plane
            round_columns(own, pitch, count, channels, own, pitch, half)
        for column in range(0, filters, a.width):
            columns = min(a.width, filters - column)
            panel = sums + (column // a.width * POINTS * sum_plane if end - start > a.block else 0)
            for t in range(count):
                image, i, j = locate(g, first + t)
                dy = a.dy + (image * g.out_height * g.out_width * g.filters + part * a.filters + column)
                square = Square(dy, g.out_height, g.out_width, pixel=g.filters, top=i, left=j, step=g.step_x)
                transform_tile(output_to_points, 4, square, columns, deltas + t * a.width, delta_plane)
            for point in range(POINTS):
                own = deltas + point * delta_plane
                if a.in_int16:
                    round_columns(own, a.width, count, columns, own, a.width, half)
                depth = half if a.in_int16 else count
                factors = matrices(columns, depth, inputs + point * input_plane, 1, pitch, own, a.width, a.in_int16)
                epilogue = into(panel + point * sum_plane, a.width, first > start)
                multiply(channels, factors, epilogue, own + delta_plane, delta_plane)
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


def weight_gradient(op: ConvolveBackwardWeights, g: Geometry, may_round: bool) -> Iterator[Launch]:
    width, total = panel_width(g.filters), tile_count(g)
    in_int16 = may_round and int16.pays(g.channels, g.filters, total)
    block = max(2, even_share(total, 2 * TILES if in_int16 else TILES))
    channels = round_up(even_share(g.channels, CHANNELS), LANES)
    filters = even_share(ceil_div(g.filters, width), TASK_FILTERS // width) * width
    parts = ceil_div(g.channels, channels) * ceil_div(g.filters, filters)
    scratch = POINTS * (block * (channels + LANES + width) + 2 * SKEW + filters // width * (channels * width + SKEW))
    yield from split_sum(
        conv_backward_weights_winograd,
        op,
        g,
        Blocking(total, parts, block, channels, filters, width, in_int16),
        scratch,
    )
