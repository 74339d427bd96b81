"""Dropout, and turning bytes into floats."""

from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import launch
from darknet_py.formulas.maths import where
from darknet_py.formulas.randomness import scramble, uniform
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Bytes, Floats, Ints, counting, load, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.primitives import BytesToFloats, Dropout
from darknet_py.support.rounding import ceil_div

TASK_SIZE = 1 << 14  # values, so that taking a task costs little beside doing it


class Dropping(NamedTuple):
    x: Floats
    y: Floats
    seed: Ints
    size: int
    probability: float


@Kernel
def dropout(a: Dropping, task: int, scratch: Floats) -> None:
    seed, gain = scramble(a.seed[0]), 1.0 / (1.0 - a.probability)
    for i in range(task * TASK_SIZE, min(a.size, (task + 1) * TASK_SIZE), LANES):
        store_part(a.y + i, load(a.x + i) * where(uniform(seed, counting(i)) < a.probability, 0.0, gain), a.size - i)


class Conversion(NamedTuple):
    x: Bytes
    y: Floats
    size: int


@Kernel
def bytes_to_floats(a: Conversion, task: int, scratch: Floats) -> None:
    for i in range(task * TASK_SIZE, min(a.size, (task + 1) * TASK_SIZE)):
        a.y[i] = a.x[i] * (1 / 255)


def lower_dropout(op: Dropout) -> Iterator[Launch]:
    arguments = Dropping(Floats(op.x), Floats(op.y), Ints(op.seed), op.y.size, op.probability)
    yield launch(dropout.over(ceil_div(op.y.size, TASK_SIZE), arguments))


def lower_bytes(op: BytesToFloats) -> Iterator[Launch]:
    yield launch(bytes_to_floats.over(ceil_div(op.y.size, TASK_SIZE), Conversion(Bytes(op.x), Floats(op.y), op.y.size)))
