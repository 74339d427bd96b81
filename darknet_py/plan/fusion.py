"""Rewrites that let a plan touch each activation fewer times."""

from collections import Counter
from collections.abc import Iterable, Sequence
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
            if moves_statistics or any(tensor.buffer.home or tensor.buffer in needed for tensor in op.outputs()):
                needed.update(tensor.buffer for tensor in op.inputs())
                live.append(op)
        pruned.append(live[::-1])
    return pruned[::-1]


def fuse(ops: Sequence[p.Primitive], kept: Iterable[Tensor], training: bool) -> list[p.Primitive]:
    """Merges a primitive into the only one that reads its result. Training needs convolutions' plain sums."""
    readers = count_readers(ops, kept)
    for merge in (_pool_activation,) if training else (_pool_activation, _finish_convolution):
        merged: dict[Tensor | int, p.Primitive] = {}  # in order; under its result, if that is free to take
        for index, op in enumerate(ops):
            for tensor in op.inputs():
                if tensor in merged and (both := merge(merged[tensor], op)):
                    del merged[tensor]
                    op = both
                    break
            free = isinstance(op, p.Activate | p.Convolve) and readers[op.y.buffer] == 1
            merged[op.outputs()[0] if free else index] = op
        ops = list(merged.values())
    return list(ops)


def _pool_activation(first: p.Primitive, second: p.Primitive) -> p.Primitive | None:
    if not (isinstance(first, p.Activate) and isinstance(second, p.Pool)) or first.pooled or second.median:
        return None
    halves = second.window == p.Window(2, 2, 2, 2) and second.x.shape[1:3] == tuple(2 * n for n in second.y.shape[1:3])
    return replace(first, y=second.y, pooled=True) if halves else None


def _finish_convolution(first: p.Primitive, second: p.Primitive) -> p.Primitive | None:
    if not isinstance(first, p.Convolve) or first.addend:
        return None
    plain = not (first.scale or first.shift) and first.function == "linear"
    if isinstance(second, p.Activate) and plain and second.x == first.y and not second.pooled:
        return replace(first, y=second.y, scale=second.scale, shift=second.shift, function=second.function)
    if isinstance(second, p.Contract) and second.a and second.addend and not second.b and second.scale == 1:
        other = second.addend if second.a == first.y else second.a
        if all(t.dense and t.shape == first.y.shape for t in (other, second.y)) and second.addend != second.y:
            return replace(first, y=second.y, addend=other)
    return None
