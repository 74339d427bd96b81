"""Machine code for `simd.multiply_tile`: one unrolled loop for each tile shape, behind a switch."""

import itertools

from llvmlite import ir
from numba import types
from numba.core import cgutils

from darknet_py.jit import simd
from darknet_py.jit.lowering import FLOATS, FUSE, I64, INT, constant, define, load, prefetch, splat, store
from darknet_py.jit.simd import LANES, NARROW_TILE_ROWS, TILE_ROWS, TILE_VECTORS


@define(simd.multiply_tile, types.void, INT, INT, INT, FLOATS, INT, INT, FLOATS, FLOATS, INT, types.boolean, FLOATS)
def _multiply_tile(builder: ir.IRBuilder, rows: ir.Value, vectors: ir.Value, *operands: ir.Value) -> None:
    end = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(vectors, I64(NARROW_TILE_ROWS)), rows), end)
    for width in range(1, TILE_VECTORS + 1):
        for height in range(1, (TILE_ROWS if 2 * width > TILE_VECTORS else NARROW_TILE_ROWS) + 1):
            switch.add_case(I64(width * NARROW_TILE_ROWS + height), case := builder.append_basic_block())
            builder.position_at_end(case)
            _emit_tile(builder, height, width, *operands)
            builder.branch(end)
    builder.position_at_end(end)


def _emit_tile(builder: ir.IRBuilder, height: int, width: int, *operands: ir.Value) -> None:
    depth, a, a_row, a_step, b, c, pitch, accumulate, ahead = operands

    def at(start: ir.Value, row: ir.Value, stride: ir.Value, vector: int = 0) -> ir.Value:
        return builder.gep(builder.gep(start, [builder.mul(row, stride)]), [I64(vector * LANES)])

    places = list(itertools.product(range(height), range(width)))
    sums = {place: cgutils.alloca_once_value(builder, constant(0.0)) for place in places}
    with cgutils.for_range(builder, depth) as loop:
        right = [load(builder, at(b, loop.index, pitch, j)) for j in range(width)]
        column = at(a, loop.index, a_step)
        prefetch(builder, at(ahead, loop.index, I64(LANES)))
        for i in range(height):
            left = splat(builder, builder.load(at(column, I64(i), a_row)))
            for j in range(width):
                product = builder.fmul(left, right[j], flags=FUSE)
                builder.store(builder.fadd(builder.load(sums[i, j]), product, flags=FUSE), sums[i, j])
    # Adding c last hides the wait for it, and keeps long sums accurate.
    with builder.if_then(accumulate):
        for i, j in places:
            builder.store(builder.fadd(builder.load(sums[i, j]), load(builder, at(c, I64(i), pitch, j))), sums[i, j])
    for i, j in places:
        store(builder, at(c, I64(i), pitch, j), builder.load(sums[i, j]))
