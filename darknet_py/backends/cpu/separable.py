"""A depthwise convolution with the 1x1 layers before and after it, a band of rows at a time.

The wide maps between them stay in a task's scratch space, and so in its core's cache.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from darknet_py.backends.cpu import depthwise, direct
from darknet_py.backends.cpu.blocks import even_share, launch, spill_copy
from darknet_py.backends.cpu.depthwise import ROWS, Depthwise, convolve_rows, fill_tables
from darknet_py.backends.cpu.direct import Direct, multiply_block
from darknet_py.backends.cpu.epilogue import Output, placed_at
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, outlined
from darknet_py.plan.backend import Launch
from darknet_py.plan.correlation import Geometry, correlations
from darknet_py.plan.primitives import Convolve, Primitive
from darknet_py.plan.tensor import Buffer, Tensor
from darknet_py.support.rounding import ceil_div, round_up
from darknet_py.support.threads import thread_count

BAND_FLOATS = 1 << 16  # of both wide maps: half of a small L2
FEWEST_ROWS = 4  # for each thread, since the rows where two tasks meet are expanded by both


@dataclass
class Separable(Primitive):
    """One of the 1x1 layers may be missing."""

    expand: Convolve | None
    depthwise: Convolve
    project: Convolve | None

    def outputs(self) -> list[Tensor]:
        return (self.project or self.depthwise).outputs()

    def inputs(self) -> list[Tensor]:
        parts = [op for op in (self.expand, self.depthwise, self.project) if op]
        return [tensor for op in parts for tensor in op.inputs() if all(tensor != other.y for other in parts)]


def _geometry(op: Convolve) -> Geometry:
    return next(correlations(op)).geometry


def with_separables(ops: Sequence[Primitive], readers: Counter[Buffer]) -> list[Primitive]:
    """Each takes the place of the last of its layers."""
    convolutions = [op for op in ops if isinstance(op, Convolve)]
    passed_on = {op.y for op in convolutions if readers[op.y.buffer] == 1 and op.y.whole and not op.addend}
    pointwise = [op for op in convolutions if (g := _geometry(op)).groups == 1 and direct.is_pointwise(g)]
    makers = {op.y: op for op in pointwise if op.y in passed_on}
    takers = {op.x: op for op in pointwise if op.x in passed_on}
    replacements: dict[int, Primitive | None] = {}
    for op in convolutions:
        if depthwise.suits(g := _geometry(op)) and g.images * g.out_height >= FEWEST_ROWS * thread_count():
            expand, project = makers.get(op.x), takers.get(op.y)
            expand = None if id(expand) in replacements else expand  # the block before has it
            if expand or project:
                replacements |= {id(part): None for part in (expand, op) if part}
                replacements[id(project or op)] = Separable(expand, op, project, layer=op.layer)
    return [new for op in ops if (new := replacements.get(id(op), op))]


class Chain(NamedTuple):
    expand: Direct  # a missing layer has no panels
    depthwise: Depthwise
    project: Direct
    rows: int  # of output in a task
    band: int  # of those at a time
    # Where these start in scratch, after the depthwise tables:
    expanded: int
    filtered: int
    sums: int


@outlined
def _multiply_pixels(a: Direct, x: Floats, out: Output, start: int, end: int, sums: Floats) -> None:
    block = ceil_div(end - start, max(1, ceil_div(end - start, a.block)))
    for first in range(start, end, max(1, block)):
        multiply_block(a, x, out, 0, first, min(block, end - first), 0, a.g.filters, sums)


@Kernel
def conv_separable(a: Chain, task: int, scratch: Floats) -> None:
    """A map in scratch is addressed as the whole tensor would be, from an origin that moves with the band."""
    g, x, out, sums = a.depthwise.g, a.depthwise.x, a.depthwise.out, scratch + a.sums
    image, share = divmod(task, ceil_div(g.out_height, a.rows))
    in_row, end = g.in_width * g.groups, min(g.out_height, (share + 1) * a.rows)
    fill_tables(a.depthwise, scratch)
    made = 0  # the end of the input rows that are in scratch, counted over all images
    for first in range(share * a.rows, end, a.band):
        last = min(end, first + a.band)
        if a.expand.panels:
            top = image * g.in_height + max(0, first * g.stride_y + g.origin_y)
            reach = (last - 1) * g.stride_y + g.origin_y + (g.taps_y - 1) * g.step_y + 1
            bottom = image * g.in_height + min(g.in_height, reach)
            if made > top:  # the rows that this band shares with the one before
                spill_copy(scratch + a.expanded, x + top * in_row, (made - top) * in_row)
            x, start, made = scratch + (a.expanded - top * in_row), max(top, made), bottom
            _multiply_pixels(
                a.expand, a.expand.x, placed_at(a.expand.out, x), start * g.in_width, bottom * g.in_width, sums
            )
        line = image * g.out_height + first
        if a.project.panels:
            out = placed_at(out, scratch + (a.filtered - line * out.row))
        convolve_rows(g, x, scratch, out, image, first, last, 0, g.out_width)
        if a.project.panels:
            _multiply_pixels(
                a.project, out.y, a.project.out, line * g.out_width, (line + last - first) * g.out_width, sums
            )


def lower(op: Separable, may_round: bool) -> Iterator[Launch]:
    (problem,) = correlations(op.depthwise)
    middle, g = depthwise.arguments_for(problem), problem.geometry
    products, sums = [], 0
    for part in filter(None, (op.expand, op.project)):
        product = direct.product_for(next(correlations(part)), may_round)
        yield from product.preparation
        products.append(product.arguments)
        sums = max(sums, product.scratch)
    null = Floats()
    missing = products[0]._replace(x=null, panels=null, out=placed_at(products[0].out, null))
    expand, project = products[0] if op.expand else missing, products[-1] if op.project else missing
    if op.expand:
        expand, middle = expand._replace(out=placed_at(expand.out, null)), middle._replace(x=null)
    if op.project:
        middle, project = middle._replace(out=placed_at(middle.out, null)), project._replace(x=null)

    shares = thread_count() // math.gcd(thread_count(), g.images)  # of an image
    rows = ceil_div(g.out_height, shares)
    in_row, out_row = g.in_width * g.groups * bool(op.expand), g.out_width * g.groups * bool(op.project)
    band = round_up(even_share(rows, max(ROWS, BAND_FLOATS // (g.stride_y * in_row + out_row))), ROWS)
    expanded = round_up(depthwise.tables_size(g), 2 * LANES)
    filtered = expanded + round_up((band * g.stride_y + g.taps_y * g.step_y) * in_row + LANES, 2 * LANES)
    start = filtered + round_up(band * out_row + LANES, 2 * LANES)
    arguments = Chain(expand, middle, project, rows, band, expanded, filtered, start)
    yield launch(conv_separable.over(g.images * ceil_div(g.out_height, rows), arguments, start + sums))
