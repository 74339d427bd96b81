"""Rounds the operands of a product to int16, which a processor multiplies twice as fast as float32.

The terms of each sum are scaled to a norm of LIMIT. By Cauchy-Schwarz no value and no int32 sum can then overflow, and
nothing needs calibrating. With h words, word k holds terms k and k + h, and word h is the scale, as a float.
"""

from darknet_py.formulas.maths import absolute, sqrt, where
from darknet_py.jit.simd import (
    LANES,
    Floats,
    Vector,
    add_neighbours,
    load,
    load_part,
    local_vectors,
    outlined,
    pair_up,
    splat,
    store,
    sum_lanes,
)
from darknet_py.support.rounding import ceil_div, round_up

LIMIT = 32000.0  # below 2^15, with room for rounding
RUN = 256  # terms that share a scale: they fill as much of L1 as 128 floats. More would lose accuracy
# Terms in a sum, and uses of each rounded value. One may be half of this if the other makes up for it. With fewer,
# the rounding costs more than the products save.
FEWEST_TERMS = 64


def pays(channels: int, filters: int, pixels: int, fixed_weights: bool = False) -> bool:
    """`pixels`, or tiles, share the cost of rounding the weights, unless that is done once.

    So in inference the choice does not depend on the batch, and neither does an image's result.
    """
    wide = 2 * min(channels, filters) >= FEWEST_TERMS and channels * filters >= FEWEST_TERMS**2
    return wide and (fixed_weights or pixels >= FEWEST_TERMS)


def row_words(terms: int) -> int:
    """For terms that lie along vectors, and for those that they are multiplied by."""
    return round_up(ceil_div(terms, 2), LANES)


def row_pitch(terms: int) -> int:
    """With the scale, in whole vectors."""
    return row_words(terms) + LANES


def _gain_for(squares: Vector) -> Vector:
    """1, unless the squares have left float32's range. They are then summed again, from values times this."""
    return where(squares < 1e36, where(squares > 1e-24, splat(1.0), 2.0**70), 2.0**-70)


def _scale_of(squares: Vector, gain: Vector) -> Vector:
    """What one step of int16 is worth. It is NaN or infinite if a term is, and passes that on to the sums."""
    return sqrt(squares) * (1 / LIMIT) / gain + 2e-38


@outlined
def round_columns(x: Floats, x_row: int, terms: int, columns: int, words: Floats, row: int, half: int) -> None:
    """From x[term][column] to words[half + 1][column], whose rows are `row` apart."""
    for k in range(0, columns, LANES):
        gain, squares = splat(1.0), splat(0.0)
        for attempt in range(2):
            low, high = splat(0.0), splat(0.0)
            for term in range(0, terms - 1, 2):
                a, b = load(x + (term * x_row + k)) * gain, load(x + ((term + 1) * x_row + k)) * gain
                low, high = low + a * a, high + b * b
            last = load(x + ((terms - 1) * x_row + k)) * gain if terms % 2 else splat(0.0)
            squares = low + high + last * last
            if attempt or not sum_lanes(absolute(_gain_for(squares) - 1.0)):
                break
            gain = _gain_for(squares)
        scale = _scale_of(squares, gain)
        factor = 1.0 / scale
        for term in range(half):
            low = load(x + (term * x_row + k)) if term < terms else splat(0.0)
            high = load(x + ((term + half) * x_row + k)) if term + half < terms else splat(0.0)
            store(words + (term * row + k), pair_up(low, high, factor))
        store(words + (half * row + k), scale)


def _row_squares(x: Floats, x_row: int, rows: int, terms: int, gains: Floats) -> Vector:
    """A lane for each of up to LANES rows."""
    sums, whole = local_vectors(), terms - terms % (2 * LANES)
    for i in range(LANES):
        low, high, gain, source = splat(0.0), splat(0.0), splat(gains[i]), x + i * x_row
        for k in range(0, whole if i < rows else 0, 2 * LANES):
            a, b = load(source + k) * gain, load(source + (k + LANES)) * gain
            low, high = low + a * a, high + b * b
        for k in range(whole, terms if i < rows else 0, LANES):
            a = load_part(source + k, terms - k) * gain
            low += a * a
        store(sums + i * LANES, low + high if i < rows else splat(1.0))
    for i in range(LANES - 1):  # a tree of sums, each level after the one before
        store(sums + (LANES + i) * LANES, add_neighbours(load(sums + 2 * i * LANES), load(sums + (2 * i + 1) * LANES)))
    return load(sums + (2 * LANES - 2) * LANES)


@outlined
def round_rows(x: Floats, x_row: int, rows: int, terms: int, words: Floats, row: int) -> None:
    """From x[row][term] to words[row][row_words(terms) + 1], whose rows are `row` apart."""
    half, gains = row_words(terms), local_vectors()
    scales, factors = gains + LANES, gains + 2 * LANES
    for first in range(0, rows, LANES):
        squares = splat(0.0)
        store(gains, splat(1.0))
        for attempt in range(2):
            squares = _row_squares(x + first * x_row, x_row, rows - first, terms, gains)
            if attempt or not sum_lanes(absolute(_gain_for(squares) - 1.0)):
                break
            store(gains, _gain_for(squares))
        store(scales, _scale_of(squares, load(gains)))
        store(factors, 1.0 / load(scales))
        for i in range(min(LANES, rows - first)):
            source, target, factor = x + (first + i) * x_row, words + (first + i) * row, splat(factors[i])
            if terms == 2 * half:
                for k in range(0, half, LANES):
                    store(target + k, pair_up(load(source + k), load(source + (half + k)), factor))
            else:
                for k in range(0, half, LANES):
                    low, high = load_part(source + k, terms - k), load_part(source + (half + k), terms - half - k)
                    store(target + k, pair_up(low, high, factor))
            target[half] = scales[i]
