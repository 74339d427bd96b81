"""The whole update, with its repair, in one pass over the parameters."""

from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import launch
from darknet_py.formulas.activations import clamp, count_non_finite, finite_or_zero
from darknet_py.formulas.updates import (
    adam_direction,
    blend,
    decayed,
    repaired_weight,
    reversed_update,
)
from darknet_py.jit.kernel import TrainingKernel
from darknet_py.jit.simd import LANES, Floats, Ints, load, prefetch, splat, store, sum_lanes
from darknet_py.plan.backend import Launch
from darknet_py.plan.primitives import Update, UpdateRule

RULE_SIZE = len(UpdateRule._fields)


class Updating(NamedTuple):
    values: Floats
    pending: Floats
    means: Floats
    squares: Floats
    averages: Floats
    rules: Floats
    chunks: Ints
    repairs: Floats


@TrainingKernel
def update(a: Updating, task: int, scratch: Floats) -> None:
    """Arrays are padded with zeros to whole vectors, and zeros stay zeros."""
    chunk = a.chunks + 4 * task
    r = a.rules + chunk[0] * RULE_SIZE
    array = chunk[1]
    start = chunk[1] + chunk[2]
    end = chunk[1] + chunk[2] + chunk[3]
    rule = UpdateRule(
        r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9], r[10], r[11], r[12], r[13], r[14], r[15], r[16]
    )
    zeroed, replaced = splat(0.0), 0
    if rule.repair:
        broken = splat(0.0)
        for at in range(start, end, LANES):
            prefetch(a.pending + at)
            broken += count_non_finite(load(a.values + at))
        for at in range(start, end if sum_lanes(broken) else start):
            if count_non_finite(a.values[at]):
                a.values[at] = repaired_weight(at - array, int(rule.taps), int(rule.channels), int(rule.filters))
                replaced += 1
    for at in range(start, end, LANES):
        value, pending = load(a.values + at), load(a.pending + at) * (1.0 / rule.loss_scale)
        zeroed += count_non_finite(pending)
        pending = finite_or_zero(pending)
        if rule.adam:
            step = decayed(pending, value, rule.decay)
            mean = blend(load(a.means + at), step, rule.beta1)
            square = blend(load(a.squares + at), step * step, rule.beta2)
            store(a.means + at, mean)
            store(a.squares + at, square)
            step = adam_direction(mean, square, rule.bias1, rule.bias2, rule.epsilon)
        elif rule.reverse:
            step = decayed(reversed_update(pending, rule.reverse), value, rule.decay)
        else:
            step = pending = decayed(pending, value, rule.decay)
        value += rule.rate * step
        if rule.clip:
            value = clamp(value, -rule.clip, rule.clip)
        store(a.values + at, value)
        store(a.pending + at, pending * rule.momentum * rule.loss_scale)
        if a.averages:
            store(a.averages + at, blend(load(a.averages + at), value, rule.average_keep))
    a.repairs[2 * task], a.repairs[2 * task + 1] = sum_lanes(zeroed), replaced


def lower(op: Update) -> Iterator[Launch]:
    arrays = map(Floats, (op.values, op.pending, op.means, op.squares, op.averages, op.rules))
    yield launch(update.over(op.chunks.shape[0], Updating(*arrays, Ints(op.chunks), Floats(op.repairs))))  # type: ignore[call-arg, arg-type]
