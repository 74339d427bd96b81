"""Batch-norm statistics, and the coefficients that come from them."""

from collections.abc import Sequence
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import copy, launch, repeat, spill_clear
from darknet_py.backends.cpu.rows import Reduction, Rows, rows_of
from darknet_py.formulas.updates import inverse_deviation, rolled
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, load, prefetch, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.primitives import NormCoefficients
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div

AHEAD = 1024  # floats


class Sums(NamedTuple):
    x: Floats
    rows: Rows
    partials: Floats  # [task][mean, sum of squares about it][row length]


@Kernel
def norm_sums(a: Sums, task: int, scratch: Floats) -> None:
    """Values are measured from the task's first ones, so that a large mean does not cancel the variance."""
    r = a.rows
    sums = scratch
    squares = scratch + a.rows.pitch
    pivots = scratch + 2 * a.rows.pitch
    x, count = a.x + task * r.share * r.length, min(r.share, r.height - task * r.share)
    spill_clear(scratch, 2 * r.pitch)
    repeat(pivots, x, r.length, r.length, 0.0)
    for row in range(count):
        for c in range(0, r.length, LANES):
            prefetch(x + (row * r.length + c + AHEAD))
            value = load(x + (row * r.length + c)) - load(pivots + c)
            store(sums + c, load(sums + c) + value)
            store(squares + c, load(squares + c) + value * value)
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


def reduction(op: NormCoefficients, slices: int) -> Reduction:
    assert op.x
    rows = rows_of(op.x, slices=slices)
    partials = Tensor.new(slices, rows.tasks, 2, rows.length)
    sums = Sums(Floats(op.x), rows, Floats(partials))
    summing = launch(norm_sums.over(rows.tasks, sums, scratch=3 * rows.pitch))
    return Reduction(partials, summing, _coefficients(op, sums._replace(x=Floats()), slices))


def lower(op: NormCoefficients) -> Sequence[Launch]:
    return reduction(op, 1)[1:] if op.x else [_coefficients(op, Sums(Floats(), rows_of(op.gamma), Floats()), 1)]
