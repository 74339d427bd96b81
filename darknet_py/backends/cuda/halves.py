"""Which tensors of a plan are held in 16 bits.

Every kernel reads and writes either kind, so the choice trades only memory traffic against rounding. The maps that
flow between convolutions are halves. Parameters, statistics, logits, heads, losses and what the host sees are not.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from darknet_py.plan import primitives as p
from darknet_py.plan.backend import Stages
from darknet_py.plan.tensor import Buffer, DType, Tensor

EXACT_INTEGERS = 256  # in bf16


def with_halves(stages: Stages, kept: Collection[Tensor], half: DType) -> Stages:
    chosen = _half_buffers([op for stage in stages for op in stage], kept)
    halves = {buffer: replace(buffer, dtype=half) for buffer in chosen}
    return [[op.with_buffers(halves) for op in stage] for stage in stages]


def _half_buffers(ops: Sequence[p.Primitive], kept: Collection[Tensor]) -> set[Buffer]:
    halves, floats = set[Buffer](), {tensor.buffer for tensor in kept}
    for op in ops:
        maps: tuple[Tensor | None, ...] = ()
        match op:
            case p.Convolve():
                maps = (op.x, op.y) if op.scale else (op.x,)  # sums that no batch norm follows may be a head's
            case p.ConvolveBackwardData():
                maps = op.dy, op.dx
            case p.ConvolveBackwardWeights():
                maps = op.x, op.dy
            case p.Activate() if op.norm:
                maps = op.x, op.y
            case p.ActivateBackward() if op.forward.norm:
                maps = op.dy, op.dx
            case p.Pool() if op.x.buffer in halves:
                maps = op.y, op.chosen if op.window.taps <= EXACT_INTEGERS else None
            case p.Dropout() if op.x.buffer in halves:
                maps = (op.y,)
            case p.Softmax() | p.Loss():
                floats.update(tensor.buffer for tensor in (*op.inputs(), *op.outputs()))
        halves.update(tensor.buffer for tensor in maps if tensor)
    return {buffer for buffer in halves - floats if not (buffer.persistent or buffer.fixed)}
