"""What every convolution does with its sums on the way out: scale, shift, function and addend."""

from typing import NamedTuple

from darknet_py.backends.cpu.blocks import multiply
from darknet_py.backends.cpu.functions import LEAKY, LINEAR, value_of
from darknet_py.formulas.activations import FUNCTION_CODES, FUNCTIONS
from darknet_py.jit.simd import LANES, Factors, Floats, Sink, load, no_floats, splat, store, store_part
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
    multiply(rows, factors, sink, ahead, ahead_size)
    rest = Output(out.y, out.addend, null, null, out.function, out.slope, out.image, out.row, out.pixel)
    for k in range(0, 0 if whole else factors.columns, LANES):
        finish(rest, out.y + (at + k), out.pixel, rows, at + k, out.pixel, 0, factors.columns - k)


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
