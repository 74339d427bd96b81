"""Which tensors of a plan are held in 16 bits.

Every kernel reads and writes either kind, so the choice trades only memory traffic against rounding. The maps that
flow between convolutions are halves. Parameters, statistics, logits, heads, losses and what the host sees are not.
"""

from collections.abc import Collection, Sequence

from darknet_py.plan import primitives as p
from darknet_py.plan.tensor import Buffer, Tensor

EXACT_INTEGERS = 256  # in bf16


def half_buffers(ops: Sequence[p.Primitive], kept: Collection[Tensor]) -> set[Buffer]:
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
    return {buffer for buffer in halves - floats if not (buffer.home or buffer.fixed)}
