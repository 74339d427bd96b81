"""Softmax and losses. One task is one row."""

from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import launch
from darknet_py.formulas.losses import LOSS_CODES, LOSSES
from darknet_py.formulas.maths import exp
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import (
    LANES,
    Floats,
    FormulaTable,
    call_numbered,
    load,
    load_part,
    splat,
    store,
    store_part,
    sum_lanes,
)
from darknet_py.plan.backend import Launch
from darknet_py.plan.primitives import Loss, Softmax

COSTS, DELTAS = map(FormulaTable, zip(*LOSSES.values(), strict=True))


class SoftmaxRows(NamedTuple):
    x: Floats
    y: Floats
    length: int
    temperature: float


@Kernel
def softmax(a: SoftmaxRows, task: int, scratch: Floats) -> None:
    x, y = a.x + task * a.length, a.y + task * a.length
    largest, total = x[0], splat(0.0)
    for i in range(a.length):
        largest = max(largest, x[i])
    for i in range(0, a.length, LANES):
        store(scratch + i, exp((load(x + i) - largest) / a.temperature))
        total += load_part(scratch + i, a.length - i)
    denominator = sum_lanes(total)
    for i in range(0, a.length, LANES):
        store_part(y + i, load(scratch + i) / denominator, a.length - i)


class LossRows(NamedTuple):
    output: Floats
    target: Floats
    delta: Floats
    costs: Floats
    length: int
    rule: int
    scale: float


@Kernel
def loss(a: LossRows, task: int, scratch: Floats) -> None:
    total, end = splat(0.0), (task + 1) * a.length
    for at in range(task * a.length, end, LANES):
        output, target = load(a.output + at), load(a.target + at)
        store_part(a.delta + at, call_numbered(DELTAS, a.rule, output, target) * a.scale, end - at)
        store(scratch, call_numbered(COSTS, a.rule, output, target))
        total += load_part(scratch, end - at)
    a.costs[task] = sum_lanes(total)


def lower_softmax(op: Softmax) -> Iterator[Launch]:
    length = op.x.channels
    arguments = SoftmaxRows(Floats(op.x), Floats(op.y), length, op.temperature)
    yield launch(softmax.over(op.x.size // length, arguments, length + LANES))


def lower_loss(op: Loss) -> Iterator[Launch]:
    arguments = LossRows(
        output=Floats(op.output),
        target=Floats(op.target),
        delta=Floats(op.delta),
        costs=Floats(op.costs),
        length=op.output.channels,
        rule=LOSS_CODES[op.rule],
        scale=op.scale,
    )
    yield launch(loss.over(op.costs.size, arguments, LANES))
