"""What every convolution does with its sums on the way out: scale, shift, function, addend and pooling."""

from typing import NamedTuple

from darknet_py.backends.cpu.blocks import multiply_from
from darknet_py.backends.cpu.functions import LOGISTIC, MISH, RELU, RELU6, SWISH, value_of
from darknet_py.backends.cpu.narrow import multiply_narrow
from darknet_py.formulas.activations import FUNCTION_CODES, FUNCTIONS
from darknet_py.formulas.maths import where
from darknet_py.jit.simd import (
    LANES,
    Epilogue,
    Factors,
    Floats,
    load,
    load_part,
    no_floats,
    outlined,
    splat,
    store_part,
)
from darknet_py.plan.correlation import Correlation

RECTIFIERS = ("linear", "leaky", "revleaky", "relie")  # x above 0, and a multiple of x below


class Output(NamedTuple):
    y: Floats
    addend: Floats
    scale: Floats
    shift: Floats
    function: int
    slope: float  # below 0, if the function is one of the RECTIFIERS; else -1
    image: int  # strides of y
    row: int
    pixel: int
    pooled: bool  # the kernel then writes `unpooled`, and calls `pool_blocks`


def output_of(problem: Correlation) -> Output:
    y, function = problem.y, problem.function
    slope = -float(FUNCTIONS[function].value(-1.0)) if function in RECTIFIERS else -1.0
    return Output(
        y=Floats(y),
        addend=Floats(problem.addend),
        scale=Floats(problem.scale),
        shift=Floats(problem.shift),
        function=FUNCTION_CODES[function],
        slope=slope,
        image=y.strides[0],
        row=y.strides[1],
        pixel=y.strides[2],
        pooled=problem.pooled,
    )


def placed_at(out: Output, y: Floats) -> Output:
    return _laid_out(out, y, out.image, out.row, out.pixel)


def _laid_out(out: Output, y: Floats, image: int, row: int, pixel: int) -> Output:
    return Output(y, out.addend, out.scale, out.shift, out.function, out.slope, image, row, pixel, out.pooled)


def unpooled(out: Output, space: Floats, top: int, left: int, column: int, width: int, columns: int) -> Output:
    """Where the kernel writes. If pooled, that is `space`, with rows of `width` pixels from this pixel and column."""
    if not out.pooled:
        return out
    return _laid_out(out, space + -((top * width + left) * columns + column), 0, width * columns, columns)


def pool_blocks(out: Output, at: int, space: Floats, pitch: int, height: int, width: int, columns: int) -> None:
    """From space[height][width][columns], with rows `pitch` apart, to a quarter of the pixels from out.y[at]."""
    for i in range(height >> 1):
        for j in range(width >> 1):
            for k in range(0, columns, LANES):
                corner = space + (2 * (i * pitch + j * columns) + k)
                best = load(corner)
                for tap in range(1, 4):
                    value = load(corner + ((tap >> 1) * pitch + (tap & 1) * columns))
                    best = where(value > best, value, best)
                store_part(out.y + (at + i * out.row + j * out.pixel + k), best, columns - k)


def in_registers(out: Output) -> tuple[float, Floats]:
    """The slope and the addend for a kernel to apply itself. Unless it is a rectifier, apply_function does both."""
    return (out.slope, out.addend) if out.slope >= 0 else (1.0, no_floats())


def multiply_out(
    rows: int, factors: Factors, out: Output, at: int, channel: int, earlier: Floats, ahead: Floats, ahead_size: int
) -> None:
    """A product whose rows are pixels from out.y[at]. A rectifier is applied in registers, any other function after."""
    at, null, (slope, addend) = at + channel, no_floats(), in_registers(out)
    epilogue = Epilogue(
        c=out.y + at,
        c_row=out.pixel,
        earlier=earlier,
        earlier_row=factors.b_row,
        scale=out.scale + channel if out.scale else null,
        shift=out.shift + channel if out.shift else null,
        slope=slope,
        addend=addend + at if addend else null,
        addend_row=out.pixel,
    )
    multiply_from(multiply_narrow(rows, factors, epilogue), rows, factors, epilogue, ahead, ahead_size)
    if out.slope < 0:
        apply_function(out, at, factors.columns, rows, out.pixel)


@outlined
def apply_function(out: Output, at: int, length: int, runs: int, step: int) -> None:
    """Applies the function and the addend in place, to runs of `length` floats that start `step` apart."""
    if out.function == MISH:
        _apply(MISH, True, out, at, length, runs, step)
    elif out.function == SWISH:
        _apply(SWISH, True, out, at, length, runs, step)
    elif out.function == LOGISTIC:
        _apply(LOGISTIC, True, out, at, length, runs, step)
    elif out.function == RELU:
        _apply(RELU, True, out, at, length, runs, step)
    elif out.function == RELU6:
        _apply(RELU6, True, out, at, length, runs, step)
    else:
        _apply(out.function, False, out, at, length, runs, step)


def _apply(function: int, hot: bool, out: Output, at: int, length: int, runs: int, step: int) -> None:
    for run in range(runs):
        for k in range(0, length, LANES):
            place = at + run * step + k
            value = value_of(function, load_part(out.y + place, length - k), hot)
            # Without that zero, LLVM makes relu a masked store, which is slow.
            store_part(out.y + place, value + (load(out.addend + place) if out.addend else splat(0.0)), length - k)
