"""Rewrites that let a plan touch each activation fewer times."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from darknet_py.plan import primitives as p
from darknet_py.plan.tensor import Buffer, Tensor


def count_readers(ops: Iterable[p.Primitive], kept: Iterable[Tensor] = ()) -> Counter[Buffer]:
    return Counter(tensor.buffer for tensor in (*kept, *(tensor for op in ops for tensor in op.inputs())))


def prune(stages: Sequence[Sequence[p.Primitive]], kept: Iterable[Tensor]) -> list[list[p.Primitive]]:
    """Only what leads to a kept tensor, or changes something that outlives the plan."""
    needed, pruned = {tensor.buffer for tensor in kept}, []
    for stage in reversed(stages):
        live = []
        for op in reversed(stage):
            moves_statistics = isinstance(op, p.NormCoefficients) and op.x is not None
            if moves_statistics or any(tensor.buffer.persistent or tensor.buffer in needed for tensor in op.outputs()):
                needed.update(tensor.buffer for tensor in op.inputs())
                live.append(op)
        pruned.append(live[::-1])
    return pruned[::-1]


def fuse(ops: Sequence[p.Primitive], kept: Sequence[Tensor], backward_from: float = math.inf) -> list[p.Primitive]:
    """Merges a primitive into the only one that reads its result.

    The layers that a backward pass reaches keep their convolutions' plain sums.
    """
    readers = count_readers(ops, kept)
    for merge, end in ((_pool_activation, math.inf), (_finish_convolution, backward_from)):
        merged: dict[Tensor | int, p.Primitive] = {}  # in order; under its result, if that is free to take
        for index, op in enumerate(ops):
            for tensor in op.inputs():
                if op.layer < end and tensor in merged and (both := merge(merged[tensor], op)):
                    del merged[tensor]
                    op = both
                    break
            free = isinstance(op, p.Activate | p.Convolve) and readers[op.y.buffer] == 1
            merged[op.outputs()[0] if free else index] = op
        ops = list(merged.values())
    return [part for op in ops for part in _along_each_axis(op)]


def _along_each_axis(op: p.Primitive) -> Iterator[p.Primitive]:
    """A wide maximum is taken along rows and then down columns, which finds the same first tap with fewer reads."""
    if not isinstance(op, p.Pool) or op.median or (w := op.window).taps < 2 * (w.size_x * w.stride_y + w.size_y):
        yield op
        return
    rows = Tensor.new(*op.x.shape[:2], *op.y.shape[2:], fixed=op.y.buffer.fixed)
    yield replace(op, y=rows, window=w._replace(size_y=1, stride_y=1, pad_y=0))
    yield replace(op, x=rows, window=w._replace(size_x=1, stride_x=1, pad_x=0))


def elide_copies(original: Sequence[p.Primitive], kept: Iterable[Tensor]) -> list[p.Primitive]:
    """A convolution reads its channels of a route where they lie, and its result is written straight in.

    Tensors that come to share a buffer share its delta too, which sums what the copies would have handed back.
    """
    ops, pinned = [copy.copy(op) for op in original], {tensor.buffer for tensor in kept}
    steered = {t.buffer for op in ops if isinstance(op, p.Seed | p.Redirect) for t in op.inputs()}
    users: defaultdict[Buffer, list[p.Primitive]] = defaultdict(list)
    for op in ops:
        for buffer in {tensor.buffer for tensor in (*op.inputs(), *op.outputs())}:
            users[buffer].append(op)

    def move(tensor: Tensor, place: Tensor, dropped: p.Primitive) -> bool:
        """Makes `place` the home of a whole tensor, if all its users can follow it there."""
        others = [op for op in users[tensor.buffer] if op is not dropped]
        if (
            tensor.buffer in pinned
            or not (tensor.whole and tensor.dense)
            or not all(_follows(op, tensor) for op in others)
        ):
            return False
        for op in others:
            for name, view in vars(op).items():
                if isinstance(view, Tensor) and view.buffer is tensor.buffer:
                    setattr(op, name, place[:, :, :, view.offset : view.offset + view.channels])
        users[place.buffer] = [*{id(op): op for op in users[place.buffer] + others if op is not dropped}.values()]
        return True

    def elided(op: p.Primitive) -> bool:
        if not (isinstance(op, p.Contract) and op.a and (op.b, op.addend, op.scale) == (None, None, 1)):
            return False
        if op.a.shape != op.y.shape or not (is_channels(op.a) and is_channels(op.y)) or op.a.buffer.fixed:
            return False
        if steered & {op.a.buffer, op.y.buffer}:  # a delta that is redirected must stay apart
            return False
        written = sum(t.size for other in users[op.y.buffer] for t in other.outputs() if t.buffer is op.y.buffer)
        return written == op.y.buffer.size and (move(op.y, op.a, op) or move(op.a, op.y, op))  # each value just once

    return [op for op in ops if not elided(op)]


def is_channels(view: Tensor) -> bool:
    """Whether it is every pixel of an NHWC buffer, with some or all of the channels."""
    if len(view.shape) != 4 or view.size // view.channels * view.strides[2] != view.buffer.size:
        return False
    return view.strides == Tensor.new(*view.shape[:3], view.strides[2]).strides


def _follows(op: p.Primitive, tensor: Tensor) -> bool:
    """Whether the op still works when the pixels of `tensor` are further apart."""
    names = {name for name, view in vars(op).items() if isinstance(view, Tensor) and view.buffer is tensor.buffer}
    if not all(is_channels(view := getattr(op, name)) and view.shape[:3] == tensor.shape[:3] for name in names):
        return False
    if isinstance(op, p.Activate):
        return names == {"y"}
    free = {"x", "a", "b"} | ({"y"} if getattr(op, "addend", None) is None else set())
    return isinstance(op, p.Convolve | p.Contract) and names <= free


def _pool_activation(first: p.Primitive, second: p.Primitive) -> p.Primitive | None:
    if not (isinstance(first, p.Activate) and isinstance(second, p.Pool)) or first.pooled or second.median:
        return None
    halves = second.window == p.Window(2, 2, 2, 2) and second.x.shape[1:3] == tuple(2 * n for n in second.y.shape[1:3])
    return replace(first, y=second.y, pooled=True) if halves else None


def _finish_convolution(first: p.Primitive, second: p.Primitive) -> p.Primitive | None:
    if not isinstance(first, p.Convolve) or first.addend:
        return None
    if isinstance(second, p.Activate) and first.plain and second.x == first.y and not second.pooled:
        return replace(first, y=second.y, scale=second.scale, shift=second.shift, function=second.function)
    if isinstance(second, p.Contract) and second.a and second.addend and not second.b and second.scale == 1:
        other = second.addend if second.a == first.y else second.a
        if all(t.dense and t.shape == first.y.shape for t in (other, second.y)) and second.addend != second.y:
            return replace(first, y=second.y, addend=other)
    return None
