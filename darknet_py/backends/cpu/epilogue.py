"""What every convolution does with its sums on the way out: scale, shift, function and addend."""

from typing import NamedTuple

from darknet_py.backends.cpu.blocks import multiply_from
from darknet_py.backends.cpu.functions import LEAKY, LINEAR, value_of
from darknet_py.backends.cpu.narrow import multiply_narrow
from darknet_py.formulas.activations import FUNCTION_CODES, FUNCTIONS
from darknet_py.jit.simd import (
    LANES,
    Factors,
    Floats,
    Sink,
    load,
    load_part,
    no_floats,
    outlined,
    splat,
    store,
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


def output_of(problem: Correlation) -> Output:
    y, function = problem.y, problem.function
    slope = -float(FUNCTIONS[function].value(-1.0)) if function in RECTIFIERS else -1.0
    return Output(
        Floats(y), Floats(problem.addend), Floats(problem.scale), Floats(problem.shift),
        FUNCTION_CODES[function], slope, y.strides[0], y.strides[1], y.strides[2],
    )  # fmt: skip


def multiply_out(
    rows: int, factors: Factors, out: Output, at: int, channel: int, earlier: Floats, ahead: Floats, ahead_size: int
) -> None:
    """A product whose rows are pixels from out.y[at]. A rectifier is applied in registers, any other function after."""
    at, whole, null = at + channel, out.slope >= 0, no_floats()
    sink = Sink(
        out.y + at, out.pixel, earlier, factors.b_row, out.scale + channel if out.scale else null,
        out.shift + channel if out.shift else null, out.slope if whole else 1.0,
        out.addend + at if out.addend and whole else null, out.pixel,
    )  # fmt: skip
    multiply_from(multiply_narrow(rows, factors, sink), rows, factors, sink, ahead, ahead_size)
    if not whole:
        apply_function(out, at, factors.columns, rows, out.pixel)


@outlined
def apply_function(out: Output, at: int, length: int, runs: int, step: int) -> None:
    """Applies the function and the addend in place, to runs of `length` floats that start `step` apart."""
    for run in range(runs):
        for k in range(0, length, LANES):
            place = at + run * step + k
            value = value_of(out.function, load_part(out.y + place, length - k))
            store_part(out.y + place, value + load(out.addend + place) if out.addend else value, length - k)


def finish(out: Output, sums: Floats, pitch: int, count: int, at: int, step: int, channel: int, lanes: int) -> None:
    """Writes `count` vectors, `pitch` apart in `sums`, to out.y[at], out.y[at + step] ... `lanes` floats of each."""
    scale = load(out.scale + channel) if out.scale else splat(1.0)
    shift = load(out.shift + channel) if out.shift else splat(0.0)
    common = lanes >= LANES and not out.addend
    if common and out.function == LINEAR:
        for i in range(count):
            store(out.y + (at + i * step), load(sums + i * pitch) * scale + shift)
    elif common and out.function == LEAKY:
        for i in range(count):
            store(out.y + (at + i * step), value_of(LEAKY, load(sums + i * pitch) * scale + shift))
    else:
        for i in range(count):
            value = value_of(out.function, load(sums + i * pitch) * scale + shift)
            if out.addend:
                value += load(out.addend + (at + i * step))
            store_part(out.y + (at + i * step), value, lanes)
