"""Which kernels carry out which primitive, and with what grid."""

from collections.abc import Callable, Iterator
from typing import Any

from darknet_py.backends.cuda import convolutions
from darknet_py.backends.cuda.calls import THREADS, Call, Context, Grid, each, struct_call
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

LEAN_WIDTH = 4  # of the pooled and backward kernels in kernels/activation.cu
FOLDED_SHARES = 256  # of partial sums, that one block folds into one


def _totals_grid(channels: int, shares: int = 1) -> Grid:
    """For adding up partials: eight channels to a block, which is one sector of memory, and so 32 lanes."""
    return shares, ceil_div(channels, 8), 1


def _norm_coefficients(context: Context, op: p.NormCoefficients) -> Iterator[Call]:
    channels, pivots, partials = op.gamma.size, None, op.x and context.partials.get(op.x)
    pixels = op.x.size // channels if op.x else 1
    if op.x and not partials:
        grid = context.shares(pixels, channels, width := context.width(op.x))
        pivots, partials = op.x, Tensor.new(grid[0], 2, channels)
        yield struct_call("norm_sums", grid, op.x, partials, pixels, channels, width=width)
    if partials and partials.shape[0] > context.busy_blocks:
        many, partials = partials, Tensor.new(ceil_div(partials.shape[0], FOLDED_SHARES), 2, channels)
        yield Call(
            "fold_partials", _totals_grid(channels, partials.shape[0]), (many, partials, channels, many.shape[0])
        )
    arrays = pivots, partials, op.gamma, op.beta, op.rolling_mean, op.rolling_variance, op.y
    sizes = pixels, channels, partials.shape[0] if partials else 0
    yield Call("norm_coefficients", _totals_grid(channels), (*arrays, *sizes, float(op.keep)))


def _activation_grid(context: Context, op: p.Activate, y: Tensor, dx: Tensor | None = None) -> tuple[Grid, int]:
    width = context.width(op.x, y, op.scale, op.shift, dx)
    width = min(width, LEAN_WIDTH) if op.pooled or y is not op.y else width
    return context.shares(y.size // y.channels, y.channels, width), width


def _activation(
    op: p.Activate,
    ending: str,
    grid: Grid,
    width: int,
    y: Tensor,
    partials: Tensor | None = None,
    corrections: Tensor | None = None,
    dx: Tensor | None = None,
) -> Call:
    """The fields are those of Activation, in kernels/activation.cu."""
    tensors = op.x, y, op.scale, op.shift, op.norm.y[2] if op.norm else None, partials, corrections, dx
    pixels, pooled_width = y.size // y.channels, y.shape[2] if op.pooled else 0
    numbers = FUNCTION_CODES[op.function], pixels, y.channels, pooled_width, y.channels if y.dense else y.strides[2]
    return struct_call("activate" + "_pooled" * op.pooled + ending, grid, *tensors, *numbers, width=width)


def _activate(context: Context, op: p.Activate) -> Iterator[Call]:
    yield _activation(op, "", *_activation_grid(context, op, op.y), op.y)


def _activate_backward(context: Context, op: p.ActivateBackward) -> Iterator[Call]:
    forward, norm, channels = op.forward, op.forward.norm, op.dy.channels
    grid, width = _activation_grid(context, forward, op.dy, op.dx)
    corrections = Tensor.new(2, channels) if op.through_statistics else None
    if corrections or op.dgamma or op.dshift:
        partials = Tensor.new(grid[0], 2, channels)
        yield _activation(forward, "_sums", grid, width, op.dy, partials)
        arrays = partials, norm.y if norm else None, corrections, op.dgamma, op.dshift
        yield Call("activate_totals", _totals_grid(channels), (*arrays, forward.x.size // channels, channels, grid[0]))
    if op.dx:
        yield _activation(forward, "_backward", grid, width, op.dy, None, corrections, op.dx)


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
    for y in (None, op.y):
        yield Call("sift", (op.x.shape[0], 1, 1), (op.x, op.limit, op.counts, y, *op.x.shape[1:], op.column))


def _single(context: Context, op: p.Primitive) -> Iterator[Call]:
    """The primitives that are one kernel each."""
    match op:
        case p.Pool():
            width, geometry = 1 if op.median else context.width(op.x, op.y), window_geometry(op.x, op.y, op.window, 1)
            kernel = "median" if op.median else "pool"
            yield struct_call(kernel, each(op.y.size // width), op.x, op.y, op.chosen, None, *geometry, width=width)
        case p.PoolBackward():
            width, geometry = context.width(op.dx, op.dy, op.addend), window_geometry(op.dx, op.dy, op.window, 1)
            arrays = op.dx, op.dy, op.chosen, op.addend
            yield struct_call("pool_backward", each(op.dx.size // width), *arrays, *geometry, width=width)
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
            given = op.x, op.y, op.seed, size, float(op.probability)
            yield struct_call("dropout", each(size // width), *given, width=width)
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
    return [call for call in _SEVERAL.get(type(op), _single)(context, op) if all(call.grid)]
