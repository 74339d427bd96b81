"""A whole plan's calls: what its primitives hand to each other, and which calls go aside."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

from darknet_py.backends.cuda.calls import Call, Context, is_half
from darknet_py.backends.cuda.launches import calls_for
from darknet_py.backends.cuda.tensor_cores import packed_together
from darknet_py.plan import primitives as p
from darknet_py.plan.backend import Launch
from darknet_py.plan.tensor import Tensor

HELD = 2  # weight gradients whose memory is not reused, so that they may fall behind the main lane


def _calls(context: Context, ops: Sequence[p.Primitive]) -> list[list[Call]]:
    """For each primitive. The first that needs a parameter packed starts the packing of them all."""
    calls, first = list[list[Call]](), 0
    for op in ops:
        first += not context.packings
        own = calls_for(context, op)
        if isinstance(op, p.ConvolveBackwardWeights):  # its padded copies serve the input gradient too
            own = [call._replace(aside=call.kernel != "pad_channels") for call in own]
        calls.append(own)
    if context.packings:
        calls[first - 1][:0] = (call._replace(aside=True) for call in packed_together(context.packings))
    return calls


def lowered(context: Context, ops: Sequence[p.Primitive]) -> Iterator[list[Launch]]:
    """The launches of each primitive in turn."""
    # An epilogue has no pivot to measure its sums from. That loses less than rounding to 16 bits has already.
    context.normalized = {
        first.y
        for first, second in itertools.pairwise(ops)
        if isinstance(first, p.Convolve) and isinstance(second, p.NormCoefficients) and second.x == first.y
        if is_half(first.y) and first.plain
    }
    context.pooled_back = {op.forward.y for op in ops if isinstance(op, p.ActivateBackward) and op.forward.pooled}
    known = {tensor.buffer for op in ops for tensor in (*op.inputs(), *op.outputs())}
    held = deque[list[Tensor]](maxlen=HELD)
    for op, calls in zip(ops, _calls(context, ops), strict=True):
        outputs, launches = {tensor.buffer for tensor in op.outputs()}, []
        for call in calls:
            # Work space is written by the first call that has it.
            written = tuple(t for t in call.tensors if t.buffer in outputs or t.buffer not in known)
            known.update(tensor.buffer for tensor in call.tensors)
            once = all(tensor.buffer.fixed for tensor in call.tensors)
            launches.append(Launch(call._replace(written=written), [*call.tensors, *itertools.chain(*held)], once))
        if isinstance(op, p.ConvolveBackwardWeights):
            held.append([tensor for call in calls for tensor in call.tensors])
        yield launches
