"""Products whose columns fill only a half or a quarter of a vector.

Each column takes `fold` neighbouring lanes, which work on consecutive terms and are added up at the end. Every lane
is then busy, and `fold` rows of the result make one whole vector.
"""

from darknet_py.backends.cpu.functions import rectified
from darknet_py.jit.simd import (
    LANES,
    LOCAL_VECTORS,
    Epilogue,
    Factors,
    Floats,
    Ints,
    add_neighbours,
    as_ints,
    interleave,
    load,
    load_repeated,
    local_vectors,
    outlined,
    splat,
    store,
)
from darknet_py.support.rounding import ceil_div

ROWS = 8  # at a time


@outlined
def multiply_narrow(rows: int, f: Factors, epilogue: Epilogue) -> int:
    """Makes as many rows as suit this method, which may be none, and returns their number."""
    dense = f.a_step == 1 and epilogue.c_row == f.columns and not epilogue.earlier and not f.in_int16
    if not dense or rows < ROWS or f.depth < 4 or f.runs * ceil_div(f.depth, 2) > LOCAL_VECTORS:
        return 0
    if 2 * f.columns == LANES:
        _multiply_folded(rows, f, epilogue, 2)
    elif 4 * f.columns == LANES:
        _multiply_folded(rows, f, epilogue, 4)
    else:
        return 0
    return rows - rows % ROWS


def _fold_weights(f: Factors, fold: int, folded: Floats, offsets: Ints) -> int:
    """A vector for every `fold` terms, and where those lie in a row of `a`. Returns how many there are."""
    rows, steps = local_vectors(), 0
    for run in range(f.runs):
        for k in range(0, f.depth, fold):
            start = min(k, f.depth - fold)  # the last step may overlap the one before, with zeros for weights
            for i in range(fold):
                b = f.b + (run * f.b_run + (start + i) * f.b_row)
                store(rows + i * LANES, load(b) if start + i >= k else splat(0.0))
            even, odd = load(rows), load(rows + LANES)
            if fold == 4:
                even, odd = interleave(even, load(rows + 2 * LANES)), interleave(odd, load(rows + 3 * LANES))
            store(folded + steps * LANES, interleave(even, odd))
            offsets[steps] = run * f.a_run + start
            steps += 1
    return steps


def _multiply_folded(rows: int, f: Factors, epilogue: Epilogue, fold: int) -> None:
    folded, offsets, sums = local_vectors(), as_ints(local_vectors()), local_vectors()
    steps = _fold_weights(f, fold, folded, offsets)
    scale = load_repeated(epilogue.scale, LANES // fold) if epilogue.scale else splat(1.0)
    shift = load_repeated(epilogue.shift, LANES // fold) if epilogue.shift else splat(0.0)
    for first in range(0, rows - ROWS + 1, ROWS):
        for i in range(ROWS):
            store(sums + i * LANES, splat(0.0))
        for step in range(steps):
            a, weights = f.a + (first * f.a_row + offsets[step]), load(folded + step * LANES)
            for i in range(ROWS):
                store(sums + i * LANES, load(sums + i * LANES) + load_repeated(a + i * f.a_row, fold) * weights)
        for i in range(ROWS // fold):
            own, at = sums + i * fold * LANES, first * f.columns + i * LANES
            value = add_neighbours(load(own), load(own + LANES))
            if fold == 4:
                value = add_neighbours(value, add_neighbours(load(own + 2 * LANES), load(own + 3 * LANES)))
            value = rectified(value * scale + shift, epilogue.slope)
            store(epilogue.c + at, value + load(epilogue.addend + at) if epilogue.addend else value)
