"""Which kernels carry out a convolution and its gradients: direct ones, the tensor cores, or the plain product."""

import math
from collections.abc import Iterator

from darknet_py.backends.cuda import tensor_cores
from darknet_py.backends.cuda.calls import Call, Context, geometry_fields, output_fields, struct_call
from darknet_py.backends.cuda.contraction import contract
from darknet_py.plan import primitives as p
from darknet_py.plan.correlation import Geometry, correlations, weight_gradient_geometry
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div

TILE_M, TILE_N, TILE_K = 128, 64, 16  # as in kernels/conv.cu
THIN_TERMS, THIN_RESIDENT = 9, 2  # as in kernels/conv_thin.cu
IMAGE_CHANNELS = 4  # or fewer would leave most of a tile's TILE_K empty


def _thin_kind(context: Context, g: Geometry) -> str:
    """Its kernels in conv_thin.cu, if any."""
    if g.channels == g.filters == 1:
        return "depthwise"
    return "image" if g.groups == 1 and g.channels <= IMAGE_CHANNELS and not tensor_cores.suits(context, g) else ""


def _thin_ending(
    context: Context, g: Geometry, x: Tensor, maps: tuple[Tensor | None, ...], *others: Tensor | None
) -> tuple[str, int]:
    """As Context.kind. An image is read a value at a time, and has no kernel for halves."""
    ending, width = context.kind((*maps, x if g.groups > 1 else None), *others)
    return ending if g.groups > 1 else ending.replace("_halves", "_wide"), width


def correlate(context: Context, op: p.Convolve | p.ConvolveBackwardData) -> Iterator[Call]:
    problems = list(correlations(op))
    kind = _thin_kind(context, problems[0].geometry)
    if not kind and all(tensor_cores.suits(context, problem.geometry) for problem in problems):
        yield from tensor_cores.correlate(context, problems)
        return
    for problem in problems:
        g, y, weights = problem.geometry, problem.y, problem.weights.transpose(0, 1, 3, 2, 4)
        if weights.size and not weights.dense:
            source, weights = weights, Tensor.new(*weights.shape, fixed=weights.buffer.fixed)
            yield from contract(context, p.Contract(weights, source))
        pixels = y.size // y.channels
        if kind:
            ending, width = _thin_ending(context, g, problem.x, (y, problem.addend), problem.scale, problem.shift)
            grid = context.shares(pixels, y.channels, width, THIN_RESIDENT)
            output = output_fields(problem, context.partials_for(y, grid[0]))
            yield struct_call(f"conv_{kind}{ending}", grid, *output, problem.x, weights, *geometry_fields(g))
        else:
            grid = ceil_div(pixels, TILE_M), ceil_div(g.filters, TILE_N), g.groups
            yield Call("conv_direct", grid, (*output_fields(problem), problem.x, weights, *geometry_fields(g)))


def weight_gradient(context: Context, op: p.ConvolveBackwardWeights) -> Iterator[Call]:
    g, dweights = weight_gradient_geometry(op), op.dweights.reshape(1, -1)
    pixels, depth = op.dy.size // op.dy.channels, op.window.taps * g.channels
    partials: Tensor | None
    if kind := _thin_kind(context, g):
        ending, width = _thin_ending(context, g, op.x, (op.dy,))
        grid = context.shares(pixels, op.dy.channels, width, THIN_RESIDENT, ceil_div(depth, THIN_TERMS))
        partials = Tensor.new(grid[0], dweights.size)
        yield struct_call(f"conv_backward_weights_{kind}{ending}", grid, op.x, op.dy, partials, *geometry_fields(g))
    elif tensor_cores.suits(context, g):
        partials = yield from tensor_cores.weight_gradient(context, op, g)
    else:
        tiles = ceil_div(depth, TILE_M), ceil_div(g.filters, TILE_N)
        shares = min(ceil_div(context.busy_blocks, math.prod(tiles) * g.groups), ceil_div(pixels, 8 * TILE_K))
        share = ceil_div(pixels, shares * TILE_K) * TILE_K
        partials = Tensor.new(ceil_div(pixels, share), dweights.size)
        grid = (*tiles, partials.shape[0] * g.groups)
        yield Call("conv_backward_weights_direct", grid, (op.x, op.dy, partials, *geometry_fields(g), share))
    if partials:
        yield from contract(context, p.Contract(dweights, partials, addend=dweights))
