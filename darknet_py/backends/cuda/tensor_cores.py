"""Convolutions on the tensor cores: their operands, tiles and grids. See kernels/conv_tensor.cu."""

from collections.abc import Generator, Iterator, Sequence

from darknet_py.backends.cuda.calls import (
    TENSOR_CORES,
    Call,
    Context,
    each,
    is_aligned,
    is_half,
    output_fields,
    struct_call,
)
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div, round_up

TERMS, CHUNK, WARP_COLUMNS = 32, 8, 32  # as in kernels/tensor_product.cuh
RESIDENT = 2  # blocks on a multiprocessor
SHORTEST_SHARE = 8 * TERMS  # pixels of a weight gradient, or writing the partial sums would take longer than they do


def suits(context: Context, g: Geometry) -> bool:
    """Not if padding would take an operand past 32-bit indices."""
    channels, filters = round_up(g.channels, CHUNK), round_up(g.filters, WARP_COLUMNS)
    sizes = g.images * g.in_height * g.in_width * channels, g.images * g.out_height * g.out_width * filters
    return (
        TENSOR_CORES in context.fast_paths and g.groups * max(*sizes, g.taps_y * g.taps_x * channels * filters) < 2**31
    )


def _tile(rows: int, columns: int, groups: int, wanted: int) -> tuple[int, int]:
    """The largest that wastes little and still makes `wanted` blocks."""
    if columns <= 32:
        return 128, 32
    for across in (128, 64) if rows > 64 else ():
        fits = round_up(columns, across) == round_up(columns, 64)
        if fits and ceil_div(rows, 128) * ceil_div(columns, across) * groups >= wanted:
            return 128, across
    return 64, 64


def _in_chunks(context: Context, x: Tensor, groups: int) -> Generator[Call, None, Tensor]:
    """Returns x as halves with whole chunks in each group: itself, or a padded copy."""
    channels, pixels = x.channels // groups, x.size // x.channels
    if is_half(x) and is_aligned(x, CHUNK) and channels % CHUNK == 0:
        return x
    padded = context.new_halves(*x.shape[:3], groups * round_up(channels, CHUNK))
    sizes = pixels, x.strides[2], groups, channels, padded.channels // groups
    yield Call("pad_channels", each(padded.size // CHUNK), (x, padded, *sizes))
    return padded


def correlate(context: Context, problems: Sequence[Correlation]) -> Iterator[Call]:
    """The problems are the phases of one primitive, and so have the same x."""
    x = yield from _in_chunks(context, problems[0].x, problems[0].geometry.groups)
    for problem in problems:
        g, weights, y = problem.geometry, problem.weights, problem.y
        padded, taps, pixels = x.channels // g.groups, g.taps_y * g.taps_x, y.size // y.channels
        pitch = round_up(g.filters, WARP_COLUMNS)
        packed = context.new_halves(g.groups, taps * padded, pitch, fixed=weights.buffer.fixed)
        squares = ceil_div(padded, WARP_COLUMNS) * pitch // WARP_COLUMNS
        sizes = g.taps_x, g.channels, padded, g.filters, *weights.strides
        yield Call("pack_weights", (squares, taps, g.groups), (weights, packed, *sizes))

        down, across = _tile(pixels, g.filters, g.groups, context.processors)
        outputs = filter(None, (y, problem.addend, problem.scale, problem.shift))
        aligned = g.filters % CHUNK == 0 and all(is_aligned(tensor, CHUNK) for tensor in outputs)
        partials = context.partials_for(y, ceil_div(pixels, down)) if aligned else None
        yield struct_call(
            f"conv_tensor_{down}x{across}",
            (ceil_div(pixels, down) * ceil_div(g.filters, across), g.groups, 1),
            *output_fields(problem, partials),
            x,
            packed,
            *g._replace(channels=padded, in_pitch=x.strides[2]),
            aligned,
        )


def weight_gradient(context: Context, op: ConvolveBackwardWeights, g: Geometry) -> Generator[Call, None, Tensor | None]:
    """Returns the shares that are still to be added to dweights, if there are several."""
    x = yield from _in_chunks(context, op.x, g.groups)
    dy = yield from _in_chunks(context, op.dy, g.groups)
    padded = g._replace(channels=x.channels // g.groups, filters=dy.channels // g.groups, in_pitch=x.strides[2])
    depth, pixels = op.window.taps * padded.channels, dy.size // dy.channels
    down, across = _tile(depth, padded.filters, g.groups, 0)  # shares of the pixels make the blocks
    tiles = ceil_div(depth, down) * ceil_div(padded.filters, across)
    wanted = max(1, RESIDENT * context.processors // (tiles * g.groups))
    share = max(SHORTEST_SHARE, round_up(ceil_div(pixels, wanted), TERMS))
    shares = ceil_div(pixels, share)
    partials = Tensor.new(shares, op.dweights.size) if shares > 1 else None
    kernel = f"conv_backward_weights_tensor_{down}x{across}"
    yield struct_call(
        kernel, (tiles, g.groups, shares), x, dy, partials or op.dweights, *padded, g.channels, g.filters, share
    )
    return partials
