"""Machine code for `simd.multiply_tile`: one unrolled loop for each tile shape, behind a switch."""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from darknet_py.jit import lowering, simd
from darknet_py.jit.lowering import (
    F32,
    FLOATS,
    FUSE,
    I32,
    I64,
    INDICES_IR,
    INT,
    VECTOR_IR,
    constant,
    define,
    load,
    numba_type,
    splat,
    store,
)
from darknet_py.jit.simd import LANES, NARROW_TILE_ROWS, TILE_ROWS, TILE_VECTORS, Epilogue, Factors


@define(simd.multiply_tile, types.void, numba_type(Factors), numba_type(Epilogue), INT, INT, FLOATS)
def _multiply_tile(builder: ir.IRBuilder, *values: ir.Value) -> None:
    factors = Factors(*cgutils.unpack_tuple(builder, values[0]))
    epilogue = Epilogue(*cgutils.unpack_tuple(builder, values[1]))
    first, rows, ahead = values[2:]
    vectors = builder.udiv(builder.add(factors.columns, I64(LANES - 1)), I64(LANES))
    end = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(vectors, I64(NARROW_TILE_ROWS)), rows), end)
    for width in range(1, TILE_VECTORS + 1):
        for height in range(1, (TILE_ROWS if 2 * width > TILE_VECTORS else NARROW_TILE_ROWS) + 1):
            switch.add_case(I64(width * NARROW_TILE_ROWS + height), case := builder.append_basic_block())
            builder.position_at_end(case)
            tile = _Tile(builder, first, height, width)
            with builder.if_else(builder.trunc(factors.in_int16, ir.IntType(1))) as (in_int16, in_float32):
                with in_int16:
                    tile.multiply_int16(factors, ahead)
                with in_float32:
                    tile.multiply(factors, ahead)
            tile.write(epilogue, builder.sub(factors.columns, I64((width - 1) * LANES)))
            builder.branch(end)
    builder.position_at_end(end)


_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _pair_products(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """In each lane, the sum of its two int16 products. With VNNI, LLVM joins this to the addition that follows."""

    def lanes(x: ir.Value, y: ir.Value, start: int, count: int) -> ir.Value:
        return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, count), list(range(start, start + count))))

    if (count := a.type.count) > simd.INT16_LANES:  # only where DARKNET_PY_LANES asks for it
        halves = (_pair_products(builder, *(lanes(x, x, at, count // 2) for x in (a, b))) for at in (0, count // 2))
        return lanes(next(halves), next(halves), 0, count)
    operands = (builder.bitcast(x, ir.VectorType(ir.IntType(16), 2 * count)) for x in (a, b))
    return lowering.call(builder, f"llvm.x86.{_PAIR_PRODUCTS[count]}", ir.VectorType(I32, count), *operands)


class _Tile:
    """Emits the code of one shape. Each sum is a variable that LLVM keeps in a register."""

    def __init__(self, builder: ir.IRBuilder, first: ir.Value, height: int, width: int) -> None:
        self.builder, self.first, self.height, self.width = builder, first, height, width
        places = itertools.product(range(height), range(width))
        self.sums = {place: cgutils.alloca_once_value(builder, constant(0.0)) for place in places}

    def at(self, start: Any, index: ir.Value, stride: Any, vector: int = 0) -> ir.Value:
        return self.builder.gep(self.builder.gep(start, [self.builder.mul(index, stride)]), [I64(vector * LANES)])

    def element(self, matrix: Any, stride: Any, i: int, j: int) -> ir.Value:
        return self.at(self.at(matrix, self.first, stride), I64(i), stride, j)

    def row_starts(self, a: Any, stride: Any) -> list[ir.Value]:
        """Each in its own register."""
        return [lowering.unrelated(self.builder, self.element(a, stride, i, 0)) for i in range(self.height)]

    def change(self, new: Callable[[ir.Value, int, int], ir.Value]) -> None:
        for (i, j), total in self.sums.items():
            self.builder.store(new(self.builder.load(total), i, j), total)

    def multiply(self, f: Factors, ahead: ir.Value) -> None:
        builder = self.builder
        with cgutils.for_range(builder, f.runs) as run:
            rows, b = self.row_starts(self.at(f.a, run.index, f.a_run), f.a_row), self.at(f.b, run.index, f.b_run)
            with cgutils.for_range(builder, f.depth) as term:
                right = [load(builder, self.at(b, term.index, f.b_row, j)) for j in range(self.width)]
                lowering.prefetch(builder, self.at(ahead, term.index, I64(LANES)))
                for i, row in enumerate(rows):
                    left = splat(builder, builder.load(self.at(row, term.index, f.a_step)))
                    for j in range(self.width):
                        total, product = self.sums[i, j], builder.fmul(left, right[j], flags=FUSE)
                        builder.store(builder.fadd(builder.load(total), product, flags=FUSE), total)

    def multiply_int16(self, f: Factors, ahead: ir.Value) -> None:
        if not simd.INT16_LANES:  # no plan asks for it then
            return
        builder = self.builder
        sums = {place: cgutils.alloca_once_value(builder, constant(0, INDICES_IR)) for place in self.sums}
        rows = self.row_starts(f.a, f.a_row)

        def terms(k: ir.Value) -> tuple[Callable[[int], ir.Value], list[ir.Value]]:
            right = [load(builder, self.at(f.b, k, f.b_row, j)) for j in range(self.width)]
            return lambda i: splat(builder, builder.load(self.at(rows[i], k, f.a_step))), right

        with cgutils.for_range(builder, f.depth) as term:
            left, right = terms(term.index)
            lowering.prefetch(builder, self.at(ahead, term.index, I64(LANES)))
            for i in range(self.height):
                word = left(i)
                for j in range(self.width):
                    builder.store(
                        builder.add(builder.load(sums[i, j]), _pair_products(builder, word, right[j])), sums[i, j]
                    )
        left, right = terms(f.depth)
        self.change(
            lambda _, i, j: builder.fmul(
                builder.fmul(builder.sitofp(builder.load(sums[i, j]), VECTOR_IR), right[j]), left(i)
            )
        )

    def write(self, s: Epilogue, last_lanes: ir.Value) -> None:
        builder = self.builder

        def combine(instruction: Callable[..., ir.Value], matrix: Any, stride: Any) -> None:
            with builder.if_then(cgutils.is_not_null(builder, matrix)):
                self.change(lambda total, i, j: instruction(total, load(builder, self.element(matrix, stride, i, j))))

        def larger(a: ir.Value, b: ir.Value) -> ir.Value:
            return builder.select(builder.fcmp_ordered(">", a, b), a, b)

        # Earlier sums come last, which hides the wait for them and keeps long sums accurate.
        combine(builder.fadd, s.earlier, s.earlier_row)
        combine(builder.fmul, s.scale, I64(0))
        combine(builder.fadd, s.shift, I64(0))
        with builder.if_then(builder.fcmp_ordered("!=", s.slope, ir.DoubleType()(1))):
            slope = splat(builder, builder.fptrunc(s.slope, F32))
            self.change(lambda x, i, j: larger(x, builder.fmul(x, slope)))
        combine(builder.fadd, s.addend, s.addend_row)

        def write_all(mask: ir.Value | None = None) -> None:
            for (i, j), total in self.sums.items():
                target = self.element(s.c, s.c_row, i, j)
                store(builder, target, builder.load(total), mask if j == self.width - 1 else None)

        lowering.whole_or_masked(builder, last_lanes, write_all, write_all)
