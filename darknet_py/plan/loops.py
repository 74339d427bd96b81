"""The loop nest of a Contract, as both backends run it."""

from typing import NamedTuple

from darknet_py.plan.primitives import Contract

KEPT_AXES, SUMMED_AXES = 6, 3


class Axis(NamedTuple):
    length: int
    y: int  # strides
    a: int
    b: int


def loop_nest(op: Contract) -> tuple[list[Axis], list[Axis]]:
    """KEPT_AXES axes of y and SUMMED_AXES axes to sum over, outermost first, merged where they can be."""
    views, axes = (op.y, op.a, op.b), []
    for at in range(-max(len(view.shape) for view in views if view), 0):
        sides = [(v.shape[at], v.strides[at]) if v and len(v.shape) >= -at else (1, 0) for v in views]
        length = max(n for n, _ in sides)
        assert all(n in (1, length) for n, _ in sides)
        if length > 1:
            axes.append(Axis(length, *(stride if n > 1 else 0 for n, stride in sides)))
    axes.sort(key=lambda axis: (abs(axis.y), abs(axis.a)), reverse=True)
    return _merge([x for x in axes if x.y], KEPT_AXES), _merge([x for x in axes if not x.y], SUMMED_AXES)


def _merge(axes: list[Axis], count: int) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == tuple(axis.length * stride for stride in axis[1:]):
            axis = axis._replace(length=axis.length * merged.pop().length)
        merged.append(axis)
    assert len(merged) <= count
    return [Axis(1, 0, 0, 0)] * (count - len(merged)) + merged
