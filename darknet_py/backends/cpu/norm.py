"""Batch-norm statistics, and the coefficients that come from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from darknet_py.backends.cpu import contract
from darknet_py.backends.cpu.blocks import copy, launch, repeat, spill_clear
from darknet_py.backends.cpu.rows import AHEAD, Reduction, Rows, pixels_to_join, rows_of
from darknet_py.backends.cpu.short_rows import (
    better_scale,
    first_scale,
    larger_size,
    pixels_in_row,
    short_pitch,
    store_short,
)
from darknet_py.formulas.updates import inverse_deviation, rolled
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, Vector, load, prefetch, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.primitives import Contract, NormCoefficients
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div

SAMPLES = 5  # along each side of the first image, for a rough mean


@dataclass
class NormAndCopy(NormCoefficients):
    """Also writes x in short rows, less a rough mean, which would take up bits. y is for that copy."""

    WRITES = ("y", "short")
    short: Tensor


class Sums(NamedTuple):
    x: Floats
    short: Floats  # or null, like the next
    origin: Floats  # that rough mean
    rows: Rows
    partials: Floats  # [task][mean, sum of squares about it][row length]


def _sum_rows(a: Sums, first: int, count: int, tables: Floats, short: bool, scale: float) -> Vector:
    """Returns the largest sizes among what it made short."""
    r, sizes, factor = a.rows, splat(0.0), splat(1 / scale)
    sums, squares, pivots = tables, tables + r.pitch, tables + 2 * r.pitch
    spill_clear(tables, 2 * r.pitch)
    for row in range(first, first + count):
        x, short_row = a.x + row * r.length, a.short + row * short_pitch(r.length)
        if short:
            short_row[0] = scale
        for c in range(0, r.length, LANES):
            prefetch(x + (c + AHEAD))
            value = load(x + c) - load(pivots + c)
            if short:
                store_short(short_row, c, value, factor)
                sizes = larger_size(sizes, value)
            store(sums + c, load(sums + c) + value)
            store(squares + c, load(squares + c) + value * value)
    return sizes


@Kernel
def norm_sums(a: Sums, task: int, scratch: Floats) -> None:
    """Values are measured from some of their own, so that a large mean does not cancel the variance."""
    r, first = a.rows, task * a.rows.share
    sums, squares, pivots, count = scratch, scratch + r.pitch, scratch + 2 * r.pitch, min(r.share, r.height - first)
    if a.short:
        repeat(pivots, a.origin, r.channels, r.length, 0.0)
        first_row = sums  # which are not in use yet
        for c in range(0, r.length, LANES):
            store(first_row + c, load(a.x + (first * r.length + c)) - load(pivots + c))
        scale = first_scale(first_row, r.length)
        while scale:
            scale = better_scale(scale, _sum_rows(a, first, count, scratch, True, scale))
    else:
        repeat(pivots, a.x + first * r.length, r.length, r.length, 0.0)
        _sum_rows(a, first, count, scratch, False, 1.0)
    for c in range(0, r.length, LANES):
        offset = load(sums + c) / count
        store(squares + c, load(squares + c) - offset * load(sums + c))
        store(sums + c, load(pivots + c) + offset)
    copy(a.partials + 2 * task * r.length, sums, r.length)
    copy(a.partials + (2 * task + 1) * r.length, squares, r.length)


class Coefficients(NamedTuple):
    sums: Sums  # with null partials for the rolling statistics
    gamma: Floats
    beta: Floats
    rolling_mean: Floats
    rolling_variance: Floats
    y: Floats
    keep: float
    slices: int


@Kernel
def norm_coefficients(a: Coefficients, task: int, scratch: Floats) -> None:
    r, c = a.sums.rows, task * LANES
    lanes, joined = r.channels - c, r.length // r.channels
    mean, variance = load(a.rolling_mean + c), load(a.rolling_variance + c)
    if a.sums.partials:
        in_slice = ceil_div(r.height, r.share)  # tasks
        means, tasks, total = a.sums.partials + c, a.slices * in_slice, a.slices * r.height * joined
        offset, spread = splat(0.0), splat(0.0)
        for i in range(tasks):
            count = min(r.share, r.height - i % in_slice * r.share)
            for at in range(2 * i * r.length, (2 * i + 1) * r.length, r.channels):
                offset += (load(means + at) - load(means)) * count
        batch_mean = load(means) + offset / total
        for i in range(tasks):
            count = min(r.share, r.height - i % in_slice * r.share)
            for at in range(2 * i * r.length, (2 * i + 1) * r.length, r.channels):
                gap = load(means + at) - batch_mean
                spread += load(means + (at + r.length)) + gap * gap * count
        store_part(a.rolling_mean + c, rolled(mean, batch_mean, a.keep), lanes)
        store_part(a.rolling_variance + c, rolled(variance, spread / max(total - 1, 1), a.keep), lanes)
        mean, variance = batch_mean, spread / total
        if a.sums.origin:
            mean -= load(a.sums.origin + c)
    inverse = inverse_deviation(variance)
    scale = load(a.gamma + c) * inverse
    store_part(a.y + c, scale, lanes)
    store_part(a.y + (r.channels + c), load(a.beta + c) - scale * mean, lanes)
    store_part(a.y + (2 * r.channels + c), mean, lanes)
    store_part(a.y + (3 * r.channels + c), inverse, lanes)


def _coefficients(op: NormCoefficients, sums: Sums, slices: int) -> Launch:
    tensors = map(Floats, (op.gamma, op.beta, op.rolling_mean, op.rolling_variance, op.y))
    arguments = Coefficients(sums, *tensors, op.keep, slices)  # type: ignore[call-arg, arg-type]
    return launch(norm_coefficients.over(ceil_div(sums.rows.channels, LANES), arguments))


def _rough_mean(x: Tensor, mean: Tensor) -> Contract:
    """Away from the borders, where padding makes outliers."""
    down, across = (ceil_div(side, SAMPLES) for side in x.shape[1:3])
    grid = x[0, down // 2 :: down, across // 2 :: across]
    return Contract(mean, grid, scale=mean.size / grid.size)


def reduction(op: NormCoefficients, slices: int) -> Reduction:
    assert op.x
    short = op.short if isinstance(op, NormAndCopy) else None
    rows = rows_of(op.x, pixels_in_row(short, op.x) if short else pixels_to_join(op.x), slices)
    partials = Tensor.new(slices, rows.tasks, 2, rows.length)
    origin = Tensor.new(op.x.channels) if short else None
    opening = tuple(contract.lower(_rough_mean(op.x, origin))) if origin else ()
    sums = Sums(Floats(op.x), Floats(short), Floats(origin), rows, Floats(partials))
    summing = launch(norm_sums.over(rows.tasks, sums, scratch=3 * rows.pitch))
    return Reduction(partials, summing, _coefficients(op, sums._replace(x=Floats(), short=Floats()), slices), opening)


def lower(op: NormCoefficients) -> Sequence[Launch]:
    if op.x:
        return reduction(op, 1).launches
    return [_coefficients(op, Sums(Floats(), Floats(), Floats(), rows_of(op.gamma, 1), Floats()), 1)]
