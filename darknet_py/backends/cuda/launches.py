"""Which kernels carry out which primitive, and with what grid."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from darknet_py.backends.cuda import convolutions
from darknet_py.backends.cuda.calls import THREADS, Call, Context, Grid, divisor, each, geometry_fields, struct_call
from darknet_py.backends.cuda.contraction import contract
from darknet_py.formulas.activations import FUNCTION_CODES
from darknet_py.formulas.losses import LOSS_CODES
from darknet_py.heads.yolo_loss import YoloLoss, YoloPass
from darknet_py.jit.arguments import field_types, fields
from darknet_py.jit.simd import Floats, Pointer
from darknet_py.plan import primitives as p
from darknet_py.plan.correlation import window_geometry
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div

RESIDENT = 4  # blocks on a multiprocessor, as in kernels/activation.cu


def _totals_grid(channels: int) -> Grid:
    """For adding up partials: eight channels to a block, which is one sector of memory, and so 32 lanes."""
    return 1, ceil_div(channels, 8), 1


def _norm_coefficients(context: Context, op: p.NormCoefficients) -> Iterator[Call]:
    channels, pivots, partials = op.gamma.size, None, op.x and context.partials.get(op.x)
    pixels = op.x.size // channels if op.x else 1
    if op.x and not partials:
        grid = context.shares(pixels, channels, width := context.width(op.x), RESIDENT)
        pivots, partials = op.x, Tensor.new(grid[0], 2, channels)
        yield struct_call("norm_sums", grid, op.x, partials, pixels, channels, width=width)
    arrays = pivots, partials, op.gamma, op.beta, op.rolling_mean, op.rolling_variance, op.y
    sizes = pixels, channels, partials.shape[0] if partials else 0
    yield Call("norm_coefficients", _totals_grid(channels), (*arrays, *sizes, float(op.keep)))


def _activation(
    context: Context,
    name: str,
    op: p.Activate,
    y: Tensor,
    dx: Tensor | None = None,
    corrections: Tensor | None = None,
) -> tuple[Call, Tensor]:
    """The fields are those of Activation, in kernels/activation.cu. Returns the partials too, if it makes sums."""
    ending, width = context.kind((op.x, y, dx), op.scale, op.shift)
    pixels, pooled_width = y.size // y.channels, y.shape[2] if op.pooled else 0
    grid = context.shares(pixels, y.channels, width, RESIDENT)
    partials = Tensor.new(grid[0], 2, y.channels)
    mean = op.norm.y[2] if op.norm else None
    tensors = op.x, y, op.scale, op.shift, mean, partials if name == "_sums" else None, corrections, dx
    numbers = FUNCTION_CODES[op.function], pixels, y.channels, y.channels if y.dense else y.strides[2], pooled_width
    kernel = f"activate{'_pooled' * op.pooled}{name}{ending}"
    return struct_call(kernel, grid, *tensors, *numbers, *divisor(pooled_width)), partials


def _activate(context: Context, op: p.Activate) -> Iterator[Call]:
    if op.y in context.pooled_back:
        context.chosen[op.y] = Tensor.new(*op.y.shape, dtype=op.x.dtype)
    yield _activation(context, "", op, op.y, context.chosen.get(op.y))[0]


def _activate_backward(context: Context, op: p.ActivateBackward) -> Iterator[Call]:
    forward, norm, channels = op.forward, op.forward.norm, op.dy.channels
    corrections = Tensor.new(2, channels) if op.through_statistics else None
    if corrections or op.dgamma or op.dshift:
        winners = replace(forward, x=context.chosen[forward.y], pooled=False) if forward.pooled else forward
        sums, partials = _activation(context, "_sums", winners, op.dy)
        arrays = partials, norm.y if norm else None, corrections, op.dgamma, op.dshift
        yield sums
        yield Call(
            "activate_totals", _totals_grid(channels), (*arrays, forward.x.size // channels, channels, sums.grid[0])
        )
    if op.dx:
        yield _activation(context, "_backward", forward, op.dy, op.dx, corrections)[0]


def _update(context: Context, op: p.Update) -> Iterator[Call]:
    grid, state = (op.chunks.shape[0], 1, 1), (op.values, op.pending, op.means, op.squares, op.averages)
    if op.overflow:
        yield Call("find_overflow", grid, (op.pending, op.chunks, op.overflow))
    yield Call("update", grid, (*state, op.rules, op.chunks, op.repairs, op.overflow, op.backup))


def _yolo_loss(context: Context, op: YoloLoss) -> Iterator[Call]:
    a, images = op.arguments(), op.totals.shape[0]
    partials = Tensor.new(images, ceil_div(a.rows * a.columns * a.slots, THREADS), 5)
    typed = zip(fields(a._replace(totals=Floats(partials))), field_types(YoloPass), strict=True)
    values = (v.target if isinstance(v, Pointer) else float(v) if kind is float else int(v) for v, (_, kind) in typed)
    yield struct_call("yolo_loss", (partials.shape[1], images, 1), *values)
    yield from contract(context, p.Contract(op.totals.reshape(images, 1, 5), partials))


def _sift(context: Context, op: p.Sift) -> Iterator[Call]:
    images, rows, length = op.x.shape
    passes = Tensor.new(images * rows)
    yield Call("mark_rows", each(passes.size), (op.x, op.limit, passes, passes.size, length, op.column))
    for y in (None, op.y):
        yield Call("sift", (images, 1, 1), (op.x, passes, op.counts, y, rows, length))


def _pool_sizes(x: Tensor, y: Tensor, window: p.Window) -> tuple[int, ...]:
    g = window_geometry(x, y, window, 1)
    divisors = map(divisor, (g.channels, g.in_height, g.in_width, g.stride_y, g.stride_x))
    return *geometry_fields(g), *itertools.chain(*divisors)


def _single(context: Context, op: p.Primitive) -> Iterator[Call]:
    """The primitives that are one kernel each."""
    match op:
        case p.Pool():
            width = 1 if op.median else context.width(op.x, op.y)
            given = op.x, op.y, op.chosen, None, *_pool_sizes(op.x, op.y, op.window)
            yield struct_call("median" if op.median else "pool", each(op.y.size // width), *given, width=width)
        case p.PoolBackward():
            width = context.width(op.dx, op.dy, op.addend)
            given = op.dx, op.dy, op.chosen, op.addend, *_pool_sizes(op.dx, op.dy, op.window)
            yield struct_call("pool_backward", each(op.dx.size // width), *given, width=width)
        case p.Softmax():
            rows = op.x.size // op.x.channels
            yield Call("softmax", (rows, 1, 1), (op.x, op.y, op.x.channels, float(op.temperature)))
        case p.Loss():
            arrays = op.output, op.target, op.delta, op.costs
            yield Call(
                "loss", (op.costs.size, 1, 1), (*arrays, op.output.channels, LOSS_CODES[op.rule], float(op.scale))
            )
        case p.Dropout():
            width, size = context.width(op.x.reshape(-1), op.y.reshape(-1)), op.y.size
            dropping = op.x, op.y, op.seed, size, float(op.probability)
            yield struct_call("dropout", each(size // width), *dropping, width=width)
        case p.BytesToFloats():
            width = context.width(op.y.reshape(-1))
            yield struct_call("bytes_to_floats", each(op.y.size // width), op.x, op.y, op.y.size, width=width)
        case _:
            raise TypeError(f"No kernel carries out {type(op).__name__}.")


_SEVERAL: dict[type, Callable[[Context, Any], Iterator[Call]]] = {
    p.Convolve: convolutions.correlate,
    p.ConvolveBackwardData: convolutions.correlate,
    p.ConvolveBackwardWeights: convolutions.weight_gradient,
    p.NormCoefficients: _norm_coefficients,
    p.Activate: _activate,
    p.ActivateBackward: _activate_backward,
    p.Contract: contract,
    p.Update: _update,
    p.Sift: _sift,
    YoloLoss: _yolo_loss,
}


def calls_for(context: Context, op: p.Primitive) -> list[Call]:
    calls = [call for call in _SEVERAL.get(type(op), _single)(context, op) if all(call.grid)]
    for tensor in op.outputs():
        context.padded.pop(tensor.buffer, None)
    return calls
