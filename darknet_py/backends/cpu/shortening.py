"""Which maps of a training step are kept in 16 bits: the two that wait for a sum over the batch.

Batch norm's input waits for its statistics, and then for the way back. The delta of its output waits for DeltaSums.
The kernel that sums each also writes its short copy, so the float32 one need not leave the cache.
"""

from dataclasses import replace

from darknet_py.backends.cpu.activation import Delta, DeltaSums, joinable_pixels
from darknet_py.backends.cpu.norm import NormAndCopy
from darknet_py.backends.cpu.short_rows import short_map
from darknet_py.jit.simd import LANES
from darknet_py.plan import primitives as p
from darknet_py.plan.backend import Stages
from darknet_py.plan.tensor import Buffer, Tensor

FEWEST_FLOATS = 1 << 23  # in all normalised maps together. Fewer are still in cache on the way back


def _short_maps(op: p.Activate) -> tuple[Tensor, Tensor] | None:
    """For its x and its delta, if their rows can be whole vectors."""
    joined = joinable_pixels(op, op.y[:1])
    return None if joined * op.x.channels % LANES else (short_map(op.x, joined), short_map(op.y, joined))


def with_short_maps(stages: Stages) -> Stages:
    """For a plan whose ActivateBackwards are in halves."""
    activations = (op for stage in stages for op in stage if isinstance(op, p.Activate))
    normalised = {op.norm.y: op for op in activations if op.norm and op.norm.x}
    if sum(op.x.size for op in normalised.values()) < FEWEST_FLOATS:
        return stages
    short = {coefficients: _short_maps(op) for coefficients, op in normalised.items()}
    renamed: dict[Buffer, Buffer] = {}  # grows as the plan is walked

    def shortened(op: p.Primitive) -> p.Primitive:
        forward = op.forward if isinstance(op, DeltaSums | Delta) else op
        norm = forward.norm if isinstance(forward, p.Activate) else op
        if not (isinstance(norm, p.NormCoefficients) and (maps := short.get(norm.y))):
            return op
        x, g = maps
        match op:
            case DeltaSums():
                return replace(op, x=x, g=g)
            case Delta():
                if op.dx == op.x:  # or the float32 map would keep its memory until now
                    renamed[op.x.buffer] = replace(op.x.buffer)
                return replace(op, x=x, dy=g)
            case p.Activate():
                return replace(op, x=x)
            case _:
                return NormAndCopy(**vars(op), short=x)

    return [[shortened(op).with_buffers(renamed) for op in stage] for stage in stages]
