"""A kernel with known results. It goes through each compilation too, which leans on Numba's internals."""

from typing import NamedTuple

import numpy as np

from darknet_py.formulas.maths import exp, where
from darknet_py.jit import machine
from darknet_py.jit.arguments import pack
from darknet_py.jit.simd import (
    LANES,
    Epilogue,
    Factors,
    Floats,
    FormulaTable,
    Longs,
    Vector,
    atomic_add,
    call_numbered,
    load,
    load_part,
    multiply_tile,
    no_floats,
    pair_up,
    splat,
    store,
    store_part,
    sum_lanes,
)


def _doubled(x: Vector) -> Vector:
    return 2.0 * x


def _rectified(x: Vector) -> Vector:
    return where(x < 0.0, 0.0, x)


FORMULAS = FormulaTable([_doubled, _rectified])


class Inputs(NamedTuple):
    x: Floats  # [2][LANES]
    y: Floats  # [6][LANES]
    counter: Longs
    nested: tuple[int, float]


def canary(a: Inputs, task: int, scratch: Floats) -> None:
    count, gain = a.nested
    store(a.y, exp(load(a.x)) * gain)
    store_part(a.y + LANES, load_part(a.x, count - 1) + 1.0, count)
    store(a.y + 2 * LANES, call_numbered(FORMULAS, task, load(a.x + LANES)))
    null = no_floats()
    product = Factors(
        columns=LANES,
        depth=1,
        a=a.x + 1,
        a_row=0,
        a_step=1,
        b=a.x,
        b_row=LANES,
        runs=1,
        a_run=0,
        b_run=0,
        in_int16=0,
    )
    multiply_tile(
        product,
        Epilogue(
            c=a.y + 3 * LANES,
            c_row=LANES,
            earlier=null,
            earlier_row=0,
            scale=null,
            shift=a.x,
            slope=1.0,
            addend=null,
            addend_row=0,
        ),
        0,
        1,
        a.x,
    )
    store(a.y + 5 * LANES, pair_up(splat(2.0), load(a.x), splat(100.0)))
    a.y[4 * LANES] = sum_lanes(load(a.x)) + atomic_add(a.counter, count)


def sings(address: int) -> bool:
    """Whether the compiled canary gives NumPy's results."""
    x = np.linspace(-3, 2, LANES, dtype=np.float32) * np.ones((2, 1), np.float32)
    x[1, 1] = np.nan  # which must come through
    y, expected = np.zeros((2, 6, LANES), np.float32)
    counter = np.array([5], np.int64)
    machine.bound(address, pack(Inputs(Floats(x), Floats(y), Longs(counter), (3, 0.5))), 1, x)()
    expected[0], expected[2], expected[3] = np.exp(x[0]) / 2, np.maximum(x[1], 0), x[0] * (x[0, 1] + 1)
    expected[1, :3], expected[4, 0] = (x[0, 0] + 1, x[0, 1] + 1, 1), x[0].sum() + 5
    pairs = y[5].view(np.int16).tolist() == [n for value in x[0] for n in (200, round(100 * value))]
    return bool(pairs and counter[0] == 8 and np.allclose(y[:5], expected[:5], 1e-5, 1e-5, equal_nan=True))
