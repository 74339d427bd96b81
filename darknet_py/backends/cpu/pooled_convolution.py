"""In inference a convolution also does the pooling Activate after it, so its full map is never written."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from darknet_py.plan.correlation import Correlation, correlations
from darknet_py.plan.primitives import Activate, Convolve, Primitive
from darknet_py.plan.tensor import Buffer, Tensor


@dataclass
class PooledConvolve(Primitive):
    convolve: Convolve
    activate: Activate

    def outputs(self) -> list[Tensor]:
        return self.activate.outputs()

    def inputs(self) -> list[Tensor]:
        return [*self.convolve.inputs(), *filter(None, (self.activate.scale, self.activate.shift))]

    @property
    def problem(self) -> Correlation:
        (sums,), last = correlations(self.convolve), self.activate
        return sums._replace(y=last.y, scale=last.scale, shift=last.shift, function=last.function, pooled=True)


def with_pooled_convolutions(ops: Sequence[Primitive], readers: Counter[Buffer]) -> list[Primitive]:
    plain = (op for op in ops if isinstance(op, Convolve) and op.plain and op.weights.buffer.fixed)
    makers = {op.y: op for op in plain if op.y.whole and readers[op.y.buffer] == 1}
    replacements: dict[int, Primitive | None] = {}
    for op in ops:
        if isinstance(op, Activate) and op.pooled and (first := makers.get(op.x)):
            replacements |= {id(first): None, id(op): PooledConvolve(first, op, layer=op.layer)}
    return [new for op in ops if (new := replacements.get(id(op), op))]
