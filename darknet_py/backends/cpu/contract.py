"""The Contract primitive: strided copies, products and sums."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import even_share, launch
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, Vector, load, local_vectors, prefetch, splat, store, store_part
from darknet_py.plan.backend import Launch
from darknet_py.plan.loops import Axis, loop_nest
from darknet_py.plan.primitives import Contract
from darknet_py.support.rounding import ceil_div, round_up

TASK_WORK = 1 << 15  # terms, so that taking a task costs little beside doing it
VECTORS = 4  # at a time, where there is a sum or a second factor
SHORTEST_ROW = 32  # a row of fewer columns costs as much, in cache lines


class Contraction(NamedTuple):
    y: Floats
    a: Floats
    b: Floats
    addend: Floats
    scale: float
    outer: tuple[Axis, Axis, Axis, Axis]
    rows: Axis
    columns: Axis
    summed: tuple[Axis, Axis, Axis]
    lanes: int  # columns at a time: 1 unless they are adjacent
    task_rows: int
    task_columns: int
    ahead: int  # floats of `a` to prefetch by


def _factor(values: Floats, at: int, stride: int) -> Vector:
    if not values:
        return splat(1.0)
    return load(values + at) if stride == 1 else splat(values[at])


def _add_term(c: Contraction, a: int, b: int, vectors: int, totals: Floats) -> None:
    for k in range(0, vectors * LANES, LANES):
        left = load(c.a + (a + k)) if vectors > 1 else _factor(c.a, a, c.columns.a)
        store(totals + k, load(totals + k) + left * _factor(c.b, b + k * c.columns.b, c.columns.b))


def _make_columns(c: Contraction, y: int, a: int, b: int, vectors: int, lanes: int) -> None:
    """Of one row. Several vectors are whole ones, and adjacent in `a`."""
    totals, (slow, middle, fast) = local_vectors(), c.summed
    for k in range(0, vectors * LANES, LANES):
        store(totals + k, splat(-0.0))  # which leaves a single term as it is
    if fast.length == 1:
        _add_term(c, a, b, vectors, totals)
    else:
        for i in range(slow.length):
            for j in range(middle.length):
                a_line, b_line = a + i * slow.a + j * middle.a, b + i * slow.b + j * middle.b
                for term in range(fast.length):
                    _add_term(c, a_line + term * fast.a, b_line + term * fast.b, vectors, totals)
    for k in range(0, vectors * LANES, LANES):
        total = load(totals + k) * c.scale
        store_part(c.y + (y + k), total + load(c.addend + (y + k)) if c.addend else total, lanes)


@Kernel
def contract(c: Contraction, task: int, scratch: Floats) -> None:
    rest, part = divmod(task, ceil_div(c.columns.length, c.task_columns))
    rest, share = divmod(rest, ceil_div(c.rows.length, c.task_rows))
    y_base = a_base = b_base = 0
    for axis in c.outer[::-1]:
        rest, index = divmod(rest, axis.length)
        y_base = y_base + index * axis.y
        a_base = a_base + index * axis.a
        b_base = b_base + index * axis.b
    first, end = part * c.task_columns, min(c.columns.length, (part + 1) * c.task_columns)
    along_a = c.lanes > 1 and c.columns.a == 1
    for row in range(share * c.task_rows, min(c.rows.length, (share + 1) * c.task_rows)):
        y, a, b = y_base + row * c.rows.y, a_base + row * c.rows.a, b_base + row * c.rows.b
        if along_a and c.summed[2].length == 1 and not c.b:  # most of the work: routes and shortcuts
            for at in range(first, end, LANES):
                prefetch(c.a + (a + at + c.ahead))
                value = load(c.a + (a + at)) * c.scale
                store_part(c.y + (y + at), value + load(c.addend + (y + at)) if c.addend else value, end - at)
            continue
        rest = end - (end - first) % (VECTORS * LANES) if along_a else first
        for at in range(first, rest, VECTORS * LANES):
            _make_columns(c, y + at, a + at, b + at * c.columns.b, VECTORS, LANES)
        for at in range(rest, end, c.lanes):
            lanes = min(c.lanes, end - at)
            _make_columns(c, y + at * c.columns.y, a + at * c.columns.a, b + at * c.columns.b, 1, lanes)


def lower(op: Contract) -> Iterator[Launch]:
    (*outer, rows, columns), summed = loop_nest(op)
    adjacent = columns.y == 1 and columns.a in (0, 1) and columns.b in (0, 1)
    outputs = ceil_div(TASK_WORK, math.prod(axis.length for axis in summed))
    task_columns = round_up(even_share(columns.length, outputs), VECTORS * LANES)
    task_rows = even_share(rows.length, outputs // max(min(task_columns, columns.length), SHORTEST_ROW))
    ahead = rows.a * ceil_div(1024, columns.length) or 1024
    arguments = Contraction(
        y=Floats(op.y),
        a=Floats(op.a),
        b=Floats(op.b),
        addend=Floats(op.addend),
        scale=op.scale,
        outer=tuple(outer),  # type: ignore[arg-type]
        rows=rows,
        columns=columns,
        summed=tuple(summed),  # type: ignore[arg-type]
        lanes=LANES if adjacent else 1,
        task_rows=task_rows,
        task_columns=task_columns,
        ahead=ahead,
    )
    tasks = ceil_div(rows.length, task_rows) * ceil_div(columns.length, task_columns)
    yield launch(contract.over(tasks * math.prod(axis.length for axis in outer), arguments))
