"""The loop nest of a Contract, as both backends run it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from darknet_py.plan.primitives import Contract
from darknet_py.plan.tensor import Tensor

KEPT_AXES, SUMMED_AXES = 6, 3


class Axis(NamedTuple):
    length: int
    y: int  # strides
    a: int
    b: int


def loop_nest(op: Contract) -> tuple[list[Axis], list[Axis]]:
    """KEPT_AXES axes of y and SUMMED_AXES axes to sum over, outermost first, merged where they can be."""
    kept, summed = _axes(op)
    assert len(kept) <= KEPT_AXES and len(summed) <= SUMMED_AXES
    idle = [Axis(1, 0, 0, 0)] * KEPT_AXES
    return (idle + kept)[-KEPT_AXES:], (idle + summed)[-SUMMED_AXES:]


def within_limits(op: Contract) -> Iterator[Contract]:
    """A sum over more axes than the loop nest has is made in steps, of which the first keeps the innermost axis."""
    if len(_axes(op)[1]) <= SUMMED_AXES:
        yield op
        return
    space = np.broadcast_shapes(*(view.shape for view in (op.y, op.a, op.b) if view))
    shape = [1] * (len(space) - len(op.y.shape)) + list(op.y.shape)
    last = max(axis for axis, length in enumerate(space) if shape[axis] < length)
    shape[last] = space[last]
    partial = Tensor.new(*shape)
    yield from within_limits(Contract(partial, op.a, op.b))
    yield replace(op, a=partial, b=None)


def _axes(op: Contract) -> tuple[list[Axis], list[Axis]]:
    views, axes = (op.y, op.a, op.b), []
    for at in range(-max(len(view.shape) for view in views if view), 0):
        sides = [(v.shape[at], v.strides[at]) if v and len(v.shape) >= -at else (1, 0) for v in views]
        length = max(n for n, _ in sides)
        assert all(n in (1, length) for n, _ in sides)
        if length > 1:
            axes.append(Axis(length, *(stride if n > 1 else 0 for n, stride in sides)))
    axes.sort(key=lambda axis: (abs(axis.y), abs(axis.a)), reverse=True)
    return _merge([x for x in axes if x.y]), _merge([x for x in axes if not x.y])


def _merge(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == tuple(axis.length * stride for stride in axis[1:]):
            axis = axis._replace(length=axis.length * merged.pop().length)
        merged.append(axis)
    return merged
