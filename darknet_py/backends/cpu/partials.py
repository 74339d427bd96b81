"""A weight gradient is a sum over pixels. Tasks that share one sum write partial results, added in a fixed order."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu import contract
from darknet_py.backends.cpu.blocks import even_share, launch
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import Floats, Vector, load_part, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Geometry
from darknet_py.plan.primitives import Contract, ConvolveBackwardWeights
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div
from darknet_py.support.threads import thread_count

TASK_FILTERS = 256  # at most, so that a task's sums stay in L2


class WeightGradient(NamedTuple):
    g: Geometry
    x: Floats
    dy: Floats
    result: Floats  # [share] arrays like dweights
    add: bool  # there is one share, and the result is dweights itself
    share: int  # items (pixels, tiles or bands) in a task
    block: int  # items at a time
    channels: int  # in a task, like filters
    filters: int
    width: int  # of a panel
    in_int16: bool


def add_or_store(target: Floats, value: Vector, lanes: int, add: bool) -> None:
    store_part(target, value + load_part(target, lanes) if add else value, lanes)


class Blocking(NamedTuple):
    """How a weight gradient is cut up. The last five are as in WeightGradient."""

    items: int  # in the whole sum
    parts: int  # of dweights
    block: int
    channels: int
    filters: int
    width: int
    in_int16: bool = False


def split_sum(
    kernel: Kernel[WeightGradient], op: ConvolveBackwardWeights, g: Geometry, blocking: Blocking, scratch: int
) -> Iterator[Launch]:
    """Launches `kernel` for each part of dweights, times enough shares of the items to keep the threads busy."""
    items, parts, block, threads = blocking.items, blocking.parts, blocking.block, thread_count()
    step = threads // math.gcd(threads, parts)  # so that the tasks divide among the threads
    # Four tasks a thread even out the load. But each share adds a partial result, so it gets four blocks or more.
    wanted = max(step, min(ceil_div(4 * threads, parts), items // (4 * block)) // step * step)
    share = ceil_div(items, wanted) if parts < 8 * threads else items
    shares, dweights = ceil_div(items, share), op.dweights.reshape(1, -1)
    result = Tensor.new(shares, dweights.size) if shares > 1 else dweights
    arguments = WeightGradient(
        g=g,
        x=Floats(op.x),
        dy=Floats(op.dy),
        result=Floats(result),
        add=shares == 1,
        share=share,
        block=even_share(share, block),
        channels=blocking.channels,
        filters=blocking.filters,
        width=blocking.width,
        in_int16=blocking.in_int16,
    )
    yield launch(kernel.over(shares * parts, arguments, scratch))
    if shares > 1:
        yield from contract.lower(Contract(dweights, result, addend=dweights))
