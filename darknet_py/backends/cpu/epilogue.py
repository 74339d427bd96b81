"""What every convolution does with its sums on the way out: scale, shift, function and addend."""

from typing import NamedTuple

from darknet_py.backends.cpu.functions import LEAKY, LINEAR, value_of
from darknet_py.formulas.activations import FUNCTION_CODES
from darknet_py.jit.simd import LANES, Floats, load, splat, store, store_part
from darknet_py.plan.correlation import Correlation


class Output(NamedTuple):
    y: Floats
    addend: Floats
    scale: Floats
    shift: Floats
    function: int
    image: int  # strides of y
    row: int
    pixel: int


def output_of(problem: Correlation) -> Output:
    tensors = map(Floats, (problem.y, problem.addend, problem.scale, problem.shift))
    return Output(*tensors, FUNCTION_CODES[problem.function], *problem.y.strides[:3])  # type: ignore[call-arg, arg-type]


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
