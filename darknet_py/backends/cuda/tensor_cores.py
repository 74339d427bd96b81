"""Convolutions on the tensor cores: their operands and grids. See kernels/conv_tensor.cu."""

import itertools
from collections.abc import Generator, Iterator, Sequence

from darknet_py.backends.cuda import tilings
from darknet_py.backends.cuda.calls import (
    Call,
    Context,
    divisor,
    each,
    geometry_fields,
    is_aligned,
    is_half,
    output_fields,
    struct_call,
)
from darknet_py.backends.cuda.tilings import BAND, Problem
from darknet_py.plan.correlation import Correlation, Geometry
from darknet_py.plan.primitives import ConvolveBackwardWeights
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div, round_up

CHUNK = 8  # as in kernels/tensor_tile.cuh
PACKINGS = 16  # as in kernels/conv_operands.cu


def suits(context: Context, g: Geometry) -> bool:
    """Not if padding would take an operand past 32-bit indices."""
    channels, filters = round_up(g.channels, CHUNK), round_up(g.filters, BAND)
    sizes = g.images * g.in_height * g.in_width * channels, g.images * g.out_height * g.out_width * filters
    fits = g.groups * max(*sizes, 2 * g.taps_y * g.taps_x * channels * filters) < 2**31
    return fits and bool(context.tilings)


def _in_chunks(context: Context, x: Tensor, groups: int) -> Generator[Call, None, Tensor]:
    """Returns x as halves with whole chunks in each group: itself, or a padded copy."""
    channels, pixels = x.channels // groups, x.size // x.channels
    if is_half(x) and is_aligned(x, CHUNK) and channels % CHUNK == 0:
        return x
    if (x, groups) not in (copies := context.padded.setdefault(x.buffer, {})):
        copies[x, groups] = padded = context.new_halves(*x.shape[:3], groups * round_up(channels, CHUNK))
        sizes = pixels, x.strides[2], groups, channels, padded.channels // groups
        yield Call("pad_channels", each(padded.size // CHUNK), (x, padded, *sizes))
    return copies[x, groups]


def packed_together(packings: Sequence[Call]) -> Iterator[Call]:
    """Merges calls that each have one Packing."""
    for first in range(0, len(packings), PACKINGS):
        own = packings[first : first + PACKINGS]
        unused = (None, None, *[0] * (len(own[0].arguments) - 2)) * (PACKINGS - len(own))
        arguments = (*itertools.chain(*(call.arguments for call in own)), *unused)
        yield Call("pack_weights", (sum(call.grid[0] for call in own), 1, 1), arguments)


def _packed(
    context: Context, weights: Tensor, g: Geometry, columns: int, aligned: bool
) -> Generator[Call, None, Tensor]:
    """`g` has the padded channels. Parameters are left to be packed together, before the first is needed."""
    taps, pitch = g.taps_y * g.taps_x, round_up(g.filters, columns)
    packed = context.new_halves(g.groups, taps * g.channels, pitch, fixed=weights.buffer.fixed)
    blocks = g.groups * taps * ceil_div(g.channels, BAND) * pitch // BAND
    sizes = blocks, g.taps_x, taps, weights.shape[3], g.channels, g.filters, columns, *weights.strides
    packing = Call("pack_weights", (blocks, 1, 1), (weights, packed, *sizes, aligned, 0))  # and C++'s padding
    if not blocks:  # a phase of a stride may meet no tap
        return packed
    if weights.buffer.persistent and not weights.buffer.fixed:
        context.packings.append(packing)
    else:
        yield from packed_together([packing])
    return packed


def correlate(context: Context, problems: Sequence[Correlation]) -> Iterator[Call]:
    """The problems are the phases of one primitive, and so have the same x."""
    x = yield from _in_chunks(context, problems[0].x, problems[0].geometry.groups)
    for problem in problems:
        g, y = problem.geometry, problem.y
        g = g._replace(channels=x.channels // g.groups, in_pitch=x.strides[2])
        outputs = filter(None, (y, problem.addend, problem.scale, problem.shift))
        aligned = g.filters % CHUNK == 0 and all(is_aligned(tensor, CHUNK) for tensor in outputs)
        sizes = Problem(y.size // y.channels, g.filters, g.taps_y * g.taps_x * g.channels, g.groups)
        tiling, shares = tilings.for_convolution(context.tilings, context.processors, sizes)
        packed = yield from _packed(context, problem.weights, g, tiling.columns, aligned)
        output = output_fields(problem, partials := context.partials_for(y, shares))
        numbers = *geometry_fields(g), *divisor(g.channels), *divisor(g.taps_x), aligned
        grid = ceil_div(g.filters, tiling.columns), shares, g.groups
        call = struct_call(f"conv_{tiling.name}", grid, *output, x, packed, *numbers)
        yield call._replace(shared_bytes=tiling.shared_bytes(partials is not None))


def weight_gradient(context: Context, op: ConvolveBackwardWeights, g: Geometry) -> Generator[Call, None, Tensor | None]:
    """Returns the shares that are still to be added to dweights, if there are several."""
    x = yield from _in_chunks(context, op.x, g.groups)
    dy = yield from _in_chunks(context, op.dy, g.groups)
    padded = g._replace(channels=x.channels // g.groups, filters=dy.channels // g.groups, in_pitch=x.strides[2])
    sizes = Problem(op.window.taps * padded.channels, padded.filters, dy.size // dy.channels, g.groups)
    tiling, wanted = tilings.for_weight_gradient(context.tilings, context.processors, sizes)
    share = round_up(ceil_div(sizes.terms, wanted), tiling.terms)
    shares = ceil_div(sizes.terms, share)
    partials = Tensor.new(shares, op.dweights.size) if shares > 1 else None
    grid = ceil_div(sizes.rows, tiling.rows) * ceil_div(sizes.columns, tiling.columns), g.groups, shares
    numbers = *geometry_fields(padded), g.channels, g.filters, share
    call = struct_call(f"conv_backward_weights_{tiling.name}", grid, x, dy, partials or op.dweights, *numbers)
    yield call._replace(shared_bytes=tiling.shared_bytes(False))
    return partials
