"""Which kernels carry out which primitive, and with what grid.

Arguments are listed in the kernel's order, with structs spelled out. A Tensor or None is a pointer, an int an int
and a float a float.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from darknet_py.formulas.activations import FUNCTION_CODES
from darknet_py.formulas.losses import LOSS_CODES
from darknet_py.plan import primitives as p
from darknet_py.plan.correlation import Geometry, correlations, weight_gradient_geometry, window_geometry
from darknet_py.plan.loops import loop_nest
from darknet_py.plan.tensor import Tensor

THREADS, CHANNEL_TILE = 256, 32  # as in kernels/common.cuh
TILE_M, TILE_N, TILE_K = 128, 64, 16  # as in kernels/conv.cu
BUSY_BLOCKS = 1024  # enough to fill a large GPU several times


class Call(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[Tensor | int | float | None, ...]


def _blocks(count: int, size: int = THREADS) -> int:
    return -(-count // size)


def _each(kernel: str, count: int, *arguments: Tensor | float | None) -> Call:
    """With a thread for each of `count` elements."""
    return Call(kernel, (_blocks(count), 1, 1), arguments)


def _shares(pixels: int, blocks_per_share: int) -> int:
    """Into how many parts to cut a sum over pixels."""
    return min(_blocks(BUSY_BLOCKS, blocks_per_share), _blocks(pixels, 128))


def _channel_grid(pixels: int, channels: int, depth: int = 1) -> tuple[int, int, int]:
    tiles = _blocks(channels, CHANNEL_TILE)
    return _shares(pixels, tiles * depth), tiles, depth


def _is_depthwise(g: Geometry) -> bool:
    return g.channels == g.filters == 1


def _correlate(op: p.Convolve | p.ConvolveBackwardData) -> Iterator[Call]:
    for problem in correlations(op):
        g, weights = problem.geometry, problem.weights.transpose(0, 1, 3, 2, 4)
        if weights.size and not weights.dense:
            source, weights = weights, Tensor.new(*weights.shape)
            yield from _contract(p.Contract(weights, source))
        output = (problem.y, problem.addend, problem.scale, problem.shift, FUNCTION_CODES[problem.function])
        arguments = (*output, *problem.y.strides[:3], problem.x, weights, *g)
        pixels = problem.y.size // problem.y.channels
        if _is_depthwise(g):
            yield _each("conv_depthwise", problem.y.size, *arguments)
        else:
            yield Call("conv_direct", (_blocks(pixels, TILE_M), _blocks(g.filters, TILE_N), g.groups), arguments)


def _weight_gradient(op: p.ConvolveBackwardWeights) -> Iterator[Call]:
    g = weight_gradient_geometry(op)
    pixels = op.dy.size // op.dy.channels
    dweights = op.dweights.reshape(1, -1)
    if _is_depthwise(g):
        grid = _channel_grid(pixels, g.groups, op.window.taps)
        partials = Tensor.new(grid[0], dweights.size)
        yield Call("conv_backward_weights_depthwise", grid, (op.x, op.dy, partials, *g))
    else:
        tiles = _blocks(op.window.taps * g.channels, TILE_M), _blocks(g.filters, TILE_N)
        share = _blocks(pixels, _shares(pixels, math.prod(tiles) * g.groups) * TILE_K) * TILE_K
        partials = Tensor.new(_blocks(pixels, share), dweights.size)
        grid = (*tiles, partials.shape[0] * g.groups)
        yield Call("conv_backward_weights_direct", grid, (op.x, op.dy, partials, *g, share))
    yield from _contract(p.Contract(dweights, partials, addend=dweights))


def _norm_coefficients(op: p.NormCoefficients) -> Iterator[Call]:
    channels, partials = op.gamma.size, None
    pixels = op.x.size // channels if op.x else 1
    grid = _channel_grid(pixels, channels)
    if op.x:
        partials = Tensor.new(2, grid[0], channels)
        yield Call("norm_sums", grid, (op.x, partials, pixels, channels))
    arrays = op.x, partials, op.gamma, op.beta, op.rolling_mean, op.rolling_variance, op.y
    yield _each("norm_coefficients", channels, *arrays, pixels, channels, grid[0], float(op.keep))


def _activation(op: p.Activate) -> tuple[Tensor | int | None, ...]:
    pixels, pooled_width = op.y.size // op.y.channels, op.y.shape[2] if op.pooled else 0
    mean = op.norm.y[2] if op.norm else None
    return op.x, op.scale, op.shift, mean, FUNCTION_CODES[op.function], pixels, op.y.channels, pooled_width


def _activate_backward(op: p.ActivateBackward) -> Iterator[Call]:
    forward, norm, channels = _activation(op.forward), op.forward.norm, op.dy.channels
    corrections = Tensor.new(2, channels) if op.through_statistics else None
    if corrections or op.dgamma or op.dshift:
        grid = _channel_grid(op.dy.size // channels, channels)
        partials = Tensor.new(2, grid[0], channels)
        yield Call("activate_backward_sums", grid, (*forward, op.dy, partials))
        arrays = partials, norm.y if norm else None, corrections, op.dgamma, op.dshift
        yield _each("activate_backward_totals", channels, *arrays, op.forward.x.size // channels, channels, grid[0])
    if op.dx:
        yield _each("activate_backward", op.dy.size, *forward, op.dy, corrections, op.dx)


def _contract(op: p.Contract) -> Iterator[Call]:
    kept, summed = loop_nest(op)
    outputs, terms = (math.prod(axis.length for axis in axes) for axes in (kept, summed))
    loops = (number for axis in (*kept, *summed) for number in axis)
    arguments = (op.y, op.a, op.b, op.addend, *loops, outputs, terms, float(op.scale))
    if terms >= THREADS and outputs <= 4 * BUSY_BLOCKS:
        yield Call("contract_long", (outputs, 1, 1), arguments)
    else:
        yield _each("contract", outputs, *arguments)


def _single(op: p.Primitive) -> Iterator[Call]:
    """The primitives that are one kernel each."""
    match op:
        case p.Activate():
            yield _each("activate", op.y.size, *_activation(op), op.y)
        case p.Pool():
            yield _each("pool", op.y.size, op.x, op.y, op.chosen, *window_geometry(op.x, op.y, op.window, 1), op.median)
        case p.PoolBackward():
            geometry = window_geometry(op.dx, op.dy, op.window, 1)
            yield _each("pool_backward", op.dx.size, op.dy, op.chosen, op.addend, op.dx, *geometry)
        case p.Softmax():
            yield Call(
                "softmax", (op.x.size // op.x.channels, 1, 1), (op.x, op.y, op.x.channels, float(op.temperature))
            )
        case p.Loss():
            arrays = op.output, op.target, op.delta, op.costs
            yield Call(
                "loss", (op.costs.size, 1, 1), (*arrays, op.output.channels, LOSS_CODES[op.rule], float(op.scale))
            )
        case p.Dropout():
            yield _each("dropout", op.y.size, op.x, op.y, op.seed, op.y.size, float(op.probability))
        case p.BytesToFloats():
            yield _each("bytes_to_floats", op.y.size, op.x, op.y, op.y.size)
        case p.Update():
            state = op.values, op.pending, op.means, op.squares, op.averages
            yield Call("update", (op.chunks.shape[0], 1, 1), (*state, op.rules, op.chunks, op.repairs))
        case _:
            raise TypeError(f"No kernel carries out {type(op).__name__}.")


_SEVERAL: dict[type, Callable[[Any], Iterator[Call]]] = {
    p.Convolve: _correlate,
    p.ConvolveBackwardData: _correlate,
    p.ConvolveBackwardWeights: _weight_gradient,
    p.NormCoefficients: _norm_coefficients,
    p.ActivateBackward: _activate_backward,
    p.Contract: _contract,
}


def calls_for(op: p.Primitive) -> list[Call]:
    return [call for call in _SEVERAL.get(type(op), _single)(op) if all(call.grid)]
