"""Normalisation, activation and 2x2 pooling in one pass. Going back they are recomputed rather than stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import copy, launch, repeat, spill_clear
from darknet_py.backends.cpu.functions import LEAKY, times_slope, value_of
from darknet_py.backends.cpu.rows import Reduction, Rows, rows_of
from darknet_py.formulas.activations import FUNCTION_CODES
from darknet_py.formulas.maths import where
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, Vector, load, load_part, prefetch, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.primitives import Activate, ActivateBackward, Primitive
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div

AHEAD = 1024  # floats
FORWARD, SUMS, BACKWARD = range(3)
TABLES = 5  # in scratch: scale, shift, mean, and two that each pass uses in its own way


class Activation(NamedTuple):
    x: Floats
    y: Floats  # or dy, going back
    dx: Floats
    scale: Floats
    shift: Floats
    mean: Floats
    partials: Floats  # [task][g, g * (x - mean)][row length], where g is the delta before the function
    corrections: Floats  # [p, q][channel]: dx = scale * g + p * (x - mean) + q
    function: int
    rows: Rows  # of y
    y_pitch: int  # from one of those to the next
    pooled_width: int  # of y; 0 without pooling


def _select(
    function: int, taps: int, x: Floats, right: int, down: int, scale: Vector, shift: Vector
) -> tuple[Vector, Vector, Vector]:
    """The largest output among the `taps` pixels of a block, with its input and its tap."""
    chosen, winner = load(x), splat(0.0)
    best = value_of(function, chosen * scale + shift, taps == 1)
    for tap in range(1, taps):
        other = load(x + ((tap & 1) * right + (tap >> 1) * down))
        value = value_of(function, other * scale + shift, False)
        better = value > best
        best = where(better, value, best)
        chosen = where(better, other, chosen)
        winner = where(better, tap, winner)
    return best, chosen, winner


def _walk(a: Activation, task: int, tables: Floats, direction: int, function: int, taps: int) -> None:
    """The three passes differ only in what they do with a block, and each is compiled with its own constants."""
    r, right, down = a.rows, a.rows.channels, 2 * a.pooled_width * a.rows.channels
    mean, first, second = tables + 2 * r.pitch, tables + 3 * r.pitch, tables + 4 * r.pitch
    line, column = divmod(task * r.share, max(a.pooled_width, 1))
    for row in range(task * r.share, min(r.height, (task + 1) * r.share)):
        y = a.y + row * a.y_pitch
        at = row * r.length if taps == 1 else 2 * (line * down + column * right)
        line, column = (line + 1, 0) if column + 1 == a.pooled_width else (line, column + 1)
        for c in range(0, r.length, LANES):
            x, scale, shift = a.x + (at + c), load(tables + c), load(tables + (r.pitch + c))
            for tap in range(taps):
                prefetch(x + ((tap & 1) * right + (tap >> 1) * down + AHEAD))
            prefetch(y + (c + AHEAD))
            best, chosen, winner = _select(function, taps, x, right, down, scale, shift)
            if direction == FORWARD:
                store_part(y + c, best, r.length - c)
                continue
            g = times_slope(function, chosen * scale + shift, load(y + c), taps == 1)
            if direction == SUMS:
                store(first + c, load(first + c) + g)
                store(second + c, load(second + c) + g * (chosen - load(mean + c)))
                continue
            for tap in range(taps):
                step = (tap & 1) * right + (tap >> 1) * down
                dx = where(winner == tap, g * scale, 0.0)
                if a.corrections:
                    dx += load(first + c) * (load_part(x + step, r.length - c) - load(mean + c)) + load(second + c)
                store_part(a.dx + (at + c + step), dx, r.length - c)


def _run(a: Activation, task: int, tables: Floats, direction: int) -> None:
    r = a.rows
    repeat(tables, a.scale, r.channels, r.length, 1.0)
    repeat(tables + r.pitch, a.shift, r.channels, r.length, 0.0)
    repeat(tables + 2 * r.pitch, a.mean, r.channels, r.length, 0.0)
    if a.pooled_width and a.function == LEAKY:
        _walk(a, task, tables, direction, LEAKY, 4)
    elif a.pooled_width:
        _walk(a, task, tables, direction, a.function, 4)
    elif a.function == LEAKY:
        _walk(a, task, tables, direction, LEAKY, 1)
    else:
        _walk(a, task, tables, direction, a.function, 1)


@Kernel
def activate(a: Activation, task: int, scratch: Floats) -> None:
    _run(a, task, scratch, FORWARD)


@Kernel
def activate_backward_sums(a: Activation, task: int, scratch: Floats) -> None:
    r = a.rows
    spill_clear(scratch + 3 * r.pitch, 2 * r.pitch)
    _run(a, task, scratch, SUMS)
    for which in range(2):
        copy(a.partials + (2 * task + which) * r.length, scratch + (3 + which) * r.pitch, r.length)


@Kernel
def activate_backward(a: Activation, task: int, scratch: Floats) -> None:
    r = a.rows
    for which in range(2 if a.corrections else 0):
        repeat(scratch + (3 + which) * r.pitch, a.corrections + which * r.channels, r.channels, r.length, 0.0)
    _run(a, task, scratch, BACKWARD)


class Totals(NamedTuple):
    partials: Floats
    coefficients: Floats  # of NormCoefficients
    corrections: Floats
    dgamma: Floats
    dshift: Floats
    channels: int
    length: int  # of a row
    tasks: int  # that left partial sums
    pixels: int


@Kernel
def activate_backward_totals(a: Totals, task: int, scratch: Floats) -> None:
    c, lanes = task * LANES, a.channels - task * LANES
    plain, weighted = splat(0.0), splat(0.0)
    for i in range(a.tasks):
        for at in range(2 * i * a.length + c, (2 * i + 1) * a.length, a.channels):
            plain += load(a.partials + at)
            weighted += load(a.partials + (at + a.length))
    if a.dshift:
        store_part(a.dshift + c, load(a.dshift + c) + plain, lanes)
    if a.coefficients:
        scale, inverse = load(a.coefficients + c), load(a.coefficients + (3 * a.channels + c))
        if a.dgamma:
            store_part(a.dgamma + c, load(a.dgamma + c) + weighted * inverse, lanes)
        if a.corrections:
            store_part(a.corrections + c, -scale * inverse * inverse * weighted / a.pixels, lanes)
            store_part(a.corrections + (a.channels + c), -scale * plain / a.pixels, lanes)


@dataclass
class _Half(Primitive):
    """Of an ActivateBackward."""

    forward: Activate
    x: Tensor  # the forward one's
    dy: Tensor
    corrections: Tensor | None

    def inputs(self) -> list[Tensor]:
        return [*super().inputs(), *filter(None, (self.forward.scale, self.forward.shift))]


@dataclass
class DeltaSums(_Half):
    """Its sums over the batch."""

    WRITES = ("corrections", "dgamma", "dshift")
    dgamma: Tensor | None
    dshift: Tensor | None


@dataclass
class Delta(_Half):
    """The rest, which takes each image apart."""

    WRITES = ("dx",)
    dx: Tensor


def halves(op: Primitive) -> Iterator[Primitive]:
    if not isinstance(op, ActivateBackward):
        yield op
        return
    common = op.forward, op.forward.x, op.dy, Tensor.new(2, op.dy.channels) if op.through_statistics else None
    if op.through_statistics or op.dgamma or op.dshift:
        yield DeltaSums(*common, op.dgamma, op.dshift, layer=op.layer)
    if op.dx:
        yield Delta(*common, op.dx, layer=op.layer)


def _arguments(op: Activate, x: Tensor, y: Tensor, slices: int = 1) -> Activation:
    rows, null = rows_of(y, y.dense and not op.pooled, slices), Floats()
    return Activation(
        x=Floats(x),
        y=Floats(y),
        dx=null,
        scale=Floats(op.scale),
        shift=Floats(op.shift),
        mean=Floats(op.norm and op.norm.y[2]),
        partials=null,
        corrections=null,
        function=FUNCTION_CODES[op.function],
        rows=rows,
        y_pitch=rows.length if y.dense else y.strides[2],
        pooled_width=y.shape[2] if op.pooled else 0,
    )


def _launch(kernel: Kernel[Activation], a: Activation) -> Launch:
    return launch(kernel.over(a.rows.tasks, a, TABLES * a.rows.pitch))


def lower(op: Activate) -> Iterator[Launch]:
    yield _launch(activate, _arguments(op, op.x, op.y))


def reduction(op: DeltaSums, slices: int) -> Reduction:
    a, norm = _arguments(op.forward, op.x, op.dy, slices), op.forward.norm
    partials = Tensor.new(slices, a.rows.tasks, 2, a.rows.length)
    totals = Totals(
        partials=Floats(partials),
        coefficients=Floats(norm and norm.y),
        corrections=Floats(op.corrections),
        dgamma=Floats(op.dgamma),
        dshift=Floats(op.dshift),
        channels=a.rows.channels,
        length=a.rows.length,
        tasks=slices * a.rows.tasks,
        pixels=slices * op.x.size // a.rows.channels,
    )
    summing = _launch(activate_backward_sums, a._replace(partials=Floats(partials)))
    return Reduction(partials, summing, launch(activate_backward_totals.over(ceil_div(totals.channels, LANES), totals)))


def lower_delta(op: Delta) -> Iterator[Launch]:
    a = _arguments(op.forward, op.x, op.dy)
    yield _launch(activate_backward, a._replace(dx=Floats(op.dx), corrections=Floats(op.corrections)))
