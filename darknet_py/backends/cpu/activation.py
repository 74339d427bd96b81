"""Normalisation, activation and 2x2 pooling in one pass. Going back they are recomputed rather than stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import copy, launch, repeat, spill_clear
from darknet_py.backends.cpu.functions import LEAKY, times_slope, value_of
from darknet_py.backends.cpu.rows import AHEAD, Reduction, Rows, pixels_to_join, rows_of
from darknet_py.backends.cpu.short_rows import (
    better_scale,
    first_scale,
    is_short,
    larger_size,
    load_from,
    short_pitch,
    store_short,
)
from darknet_py.formulas.activations import FUNCTION_CODES
from darknet_py.formulas.maths import where
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, Vector, load, prefetch, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.primitives import Activate, ActivateBackward, Primitive
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div

FORWARD, SUMS, BACKWARD = range(3)
TABLES = 5  # in scratch: scale, shift, mean, and two that each pass uses in its own way


class Activation(NamedTuple):
    x: Floats
    y: Floats  # or dy, going back
    g: Floats  # the delta before the function, in short rows, if x is in those
    dx: Floats
    scale: Floats
    shift: Floats
    mean: Floats
    partials: Floats  # [task][g, g * (x - mean)][row length]
    corrections: Floats  # [p, q][channel]: dx = scale * g + p * (x - mean) + q
    function: int
    rows: Rows  # of y
    y_pitch: int  # from one of those to the next
    pooled_width: int  # of y; 0 without pooling
    short: bool  # x is in short rows


class _Block(NamedTuple):
    """The rows of x that make one row of y: four with pooling."""

    x: Floats
    right: int
    down: int
    short: bool


def _tap_row(block: _Block, tap: int) -> Floats:
    return block.x + ((tap & 1) * block.right + (tap >> 1) * block.down)


def _select(
    function: int, taps: int, block: _Block, c: int, scale: Vector, shift: Vector
) -> tuple[Vector, Vector, Vector]:
    """The largest output among the `taps` pixels of a block, with its input and its tap."""
    chosen, winner = load_from(block.x, block.short, c), splat(0.0)
    best = value_of(function, chosen * scale + shift, taps == 1)
    for tap in range(1, taps):
        other = load_from(_tap_row(block, tap), block.short, c)
        value = value_of(function, other * scale + shift, False)
        better = value > best
        best = where(better, value, best)
        chosen = where(better, other, chosen)
        winner = where(better, tap, winner)
    return best, chosen, winner


def _walk(
    a: Activation, task: int, tables: Floats, direction: int, g_scale: float, function: int, taps: int, short: bool
) -> Vector:
    """The three passes differ only in what they do with a block, and each is compiled with its own constants.

    Returns the largest sizes among what it made short.
    """
    r, width, has_g = a.rows, 2 * a.pooled_width, short and direction == BACKWARD
    pitch, sizes, factor = short_pitch(r.length) if short else r.length, splat(0.0), splat(1 / g_scale)
    mean, first, second = tables + 2 * r.pitch, tables + 3 * r.pitch, tables + 4 * r.pitch
    line, column = divmod(task * r.share, max(a.pooled_width, 1))
    for row in range(task * r.share, min(r.height, (task + 1) * r.share)):
        y = a.g + row * pitch if has_g else a.y + row * a.y_pitch
        x_row = row if taps == 1 else 2 * (line * width + column)
        block = _Block(a.x + x_row * pitch, pitch, width * pitch, short)
        line, column = (line + 1, 0) if column + 1 == a.pooled_width else (line, column + 1)
        if short and direction == SUMS:
            a.g[row * pitch] = g_scale
        for c in range(0, r.length, LANES):
            scale, shift = load(tables + c), load(tables + (r.pitch + c))
            for tap in range(taps):
                prefetch(_tap_row(block, tap) + ((c >> 1 if short else c) + AHEAD))
            prefetch(y + ((c >> 1 if has_g else c) + AHEAD))
            best, chosen, winner = _select(function, taps, block, c, scale, shift)
            if direction == FORWARD:
                store_part(y + c, best, r.length - c)
                continue
            g = load_from(y, has_g, c)
            if not has_g:
                g = times_slope(function, chosen * scale + shift, g, taps == 1)
            if direction == SUMS:
                store(first + c, load(first + c) + g)
                store(second + c, load(second + c) + g * (chosen - load(mean + c)))
                if short:
                    store_short(a.g + row * pitch, c, g, factor)
                    sizes = larger_size(sizes, g)
                continue
            for tap in range(taps):
                dx = where(winner == tap, g * scale, 0.0)
                if a.corrections:
                    x = chosen if taps == 1 else load_from(_tap_row(block, tap), short, c)
                    dx += load(first + c) * (x - load(mean + c)) + load(second + c)
                store_part(a.dx + ((x_row + (tap & 1) + (tap >> 1) * width) * r.length + c), dx, r.length - c)
    return sizes


def _run(a: Activation, task: int, tables: Floats, direction: int, g_scale: float) -> Vector:
    r, short, common = a.rows, a.short != 0, (a, task, tables, direction, g_scale)
    repeat(tables, a.scale, r.channels, r.length, 1.0)
    repeat(tables + r.pitch, a.shift, r.channels, r.length, 0.0)
    repeat(tables + 2 * r.pitch, a.mean, r.channels, r.length, 0.0)
    if a.pooled_width and a.function == LEAKY and short:
        return _walk(*common, LEAKY, 4, True)
    if a.pooled_width and a.function == LEAKY:
        return _walk(*common, LEAKY, 4, False)
    if a.pooled_width:
        return _walk(*common, a.function, 4, short)
    if a.function == LEAKY and short:
        return _walk(*common, LEAKY, 1, True)
    if a.function == LEAKY:
        return _walk(*common, LEAKY, 1, False)
    return _walk(*common, a.function, 1, short)


@Kernel
def activate(a: Activation, task: int, scratch: Floats) -> None:
    _run(a, task, scratch, FORWARD, 1.0)


@Kernel
def activate_backward_sums(a: Activation, task: int, scratch: Floats) -> None:
    r = a.rows
    scale = first_scale(a.y + task * r.share * a.y_pitch, r.length) if a.short else 1.0
    while scale:
        spill_clear(scratch + 3 * r.pitch, 2 * r.pitch)
        scale = better_scale(scale, _run(a, task, scratch, SUMS, scale))
    for which in range(2):
        copy(a.partials + (2 * task + which) * r.length, scratch + (3 + which) * r.pitch, r.length)


@Kernel
def activate_backward(a: Activation, task: int, scratch: Floats) -> None:
    r = a.rows
    for which in range(2 if a.corrections else 0):
        repeat(scratch + (3 + which) * r.pitch, a.corrections + which * r.channels, r.channels, r.length, 0.0)
    _run(a, task, scratch, BACKWARD, 1.0)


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

    WRITES = ("corrections", "dgamma", "dshift", "g")
    dgamma: Tensor | None
    dshift: Tensor | None
    g: Tensor | None = None  # with a short x: the delta before the function, which is short too


@dataclass
class Delta(_Half):
    """The rest, which takes each image apart. With a short x, its dy is the g of DeltaSums."""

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


def joinable_pixels(op: Activate, y: Tensor) -> int:
    """In a row of y, which is some images of the op's or of its delta."""
    return pixels_to_join(y) if y.dense and not op.pooled else 1


def _arguments(op: Activate, x: Tensor, y: Tensor, slices: int = 1) -> Activation:
    """x and y are some images of the op's, or of their deltas."""
    joined = joinable_pixels(op, y[:1] if is_short(x) else y)  # a short row lies within one image
    rows, null = rows_of(y, joined, slices), Floats()
    return Activation(
        x=Floats(x),
        y=Floats(y),
        g=null,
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
        short=is_short(x),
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
        pixels=op.forward.x.size // a.rows.channels,
    )
    summing = _launch(activate_backward_sums, a._replace(partials=Floats(partials), g=Floats(op.g)))
    return Reduction(partials, summing, launch(activate_backward_totals.over(ceil_div(totals.channels, LANES), totals)))


def lower_delta(op: Delta) -> Iterator[Launch]:
    if is_short(op.x):  # y only gives the rows their shape
        a = _arguments(op.forward, op.x, op.forward.y[: op.x.shape[0]])._replace(y=Floats(), g=Floats(op.dy))
    else:
        a = _arguments(op.forward, op.x, op.dy)
    yield _launch(activate_backward, a._replace(dx=Floats(op.dx), corrections=Floats(op.corrections)))
