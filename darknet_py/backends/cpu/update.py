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
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, Ints, load, load_record, prefetch, splat, store, sum_lanes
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


@Kernel
def update(a: Updating, task: int, scratch: Floats) -> None:
    """Arrays are padded with zeros to whole vectors, and zeros stay zeros."""
    chunk = a.chunks + 4 * task
    number, array, offset, length = chunk[0], chunk[1], chunk[2], chunk[3]
    start, end = array + offset, array + offset + length
    rule = load_record(UpdateRule, a.rules + number * RULE_SIZE)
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
    arguments = Updating(
        values=Floats(op.values),
        pending=Floats(op.pending),
        means=Floats(op.means),
        squares=Floats(op.squares),
        averages=Floats(op.averages),
        rules=Floats(op.rules),
        chunks=Ints(op.chunks),
        repairs=Floats(op.repairs),
    )
    yield launch(update.over(op.chunks.shape[0], arguments))
