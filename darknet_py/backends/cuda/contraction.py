"""The calls that carry out a Contract."""

import math
from collections.abc import Iterator

from darknet_py.backends.cuda.calls import THREADS, Call, Context, each, struct_call
from darknet_py.plan.loops import Axis, loop_nest
from darknet_py.plan.primitives import Contract


def contract(context: Context, op: Contract) -> Iterator[Call]:
    (*outer, last), summed = loop_nest(op)
    starts = [last.length, op.y.offset, *(axis.y for axis in outer), op.addend.offset if op.addend else 0]
    for name, factor in (("a", op.a), ("b", op.b)):
        if factor and getattr(last, name):
            starts += [factor.offset, *(getattr(axis, name) for axis in (*outer, *summed))]
    adjacent = last.y == 1 and {last.a, last.b} <= {0, 1}
    width = context.wide if adjacent and not any(start % context.wide for start in starts) else 1
    kept = [*outer, Axis(last.length // width, last.y * width, last.a * width, last.b * width)]
    outputs, terms = (math.prod(axis.length for axis in axes) for axes in (kept, summed))
    loops = (number for axis in (*kept, *summed) for number in axis)
    fields = (op.y, op.a, op.b, op.addend, *loops, outputs, terms, float(op.scale))
    if terms >= THREADS and outputs <= 4 * context.busy_blocks:
        yield struct_call("contract_long", (outputs, 1, 1), *fields, width=width)
    else:
        yield struct_call("contract", each(outputs), *fields, width=width)
