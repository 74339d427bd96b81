"""Keeps 3x3 weights as int16 taps, from which each task remakes their points, which are four times as large.

Where a map has few tiles, that is faster than fetching the points. A chunk of channels, for one panel, is
[word][tap][width] as `round_columns` leaves it, and then the points' scales, [point][width].
"""

from darknet_py.backends.cpu.int16 import round_columns, row_words
from darknet_py.backends.cpu.winograd_tiles import POINTS
from darknet_py.backends.cpu.winograd_transforms import weights_to_points
from darknet_py.jit.simd import LANES, Floats, load, local_vectors, outlined, pair_up, prefetch, store, unpair


def chunk_size(channels: int, width: int) -> int:
    return ((row_words(channels) + 1) * 9 + POINTS) * width


def scales_in(chunk: Floats, channels: int, width: int) -> Floats:
    return chunk + (row_words(channels) + 1) * 9 * width


def round_taps(taps: Floats, channels: int, width: int, chunk: Floats, rounded: Floats) -> None:
    """From taps[channel][tap][width] to a chunk without its points' scales, and back to floats in `rounded`."""
    half, row = row_words(channels), 9 * width
    round_columns(taps, row, channels, row, chunk, row, half)
    for word in range(half):
        for k in range(0, row, LANES):
            for upper in range(2):
                value = unpair(load(chunk + (word * row + k)), upper) * load(chunk + (half * row + k))
                store(rounded + ((word + upper * half) * row + k), value)


@outlined
def remake_points(chunk: Floats, channels: int, width: int, points: Floats, plane: int, ahead: Floats) -> None:
    """points[point][word][width], as a product takes them. Prefetches two thirds of a chunk from `ahead`."""
    half, scales = row_words(channels), scales_in(chunk, channels, width)
    factors, taps, columns, line = local_vectors(), local_vectors(), local_vectors(), local_vectors()
    for k in range(0, width, LANES):
        for point in range(POINTS):
            store(points + (point * plane + half * width + k), load(scales + (point * width + k)))
            store(factors + point * LANES, 1.0 / load(scales + (point * width + k)))
        for word in range(half):
            for i in range(6):
                prefetch(ahead + ((k * half + word * LANES) * 6 + i * LANES))
            # A word's two channels go through the transform side by side, so that few values wait in memory.
            for j in range(3):
                for upper in range(2):
                    for i in range(3):
                        at = (3 * i + j) * width + k
                        value = unpair(load(chunk + (word * 9 * width + at)), upper)
                        store(taps + i * LANES, value * load(chunk + (half * 9 * width + at)))
                    weights_to_points(taps, LANES, columns + (18 * upper + j) * LANES, 3 * LANES)
            for i in range(6):
                for upper in range(2):
                    weights_to_points(columns + (18 * upper + 3 * i) * LANES, LANES, line + 6 * upper * LANES, LANES)
                for j in range(6):
                    point = 6 * i + j
                    pair = pair_up(load(line + j * LANES), load(line + (6 + j) * LANES), load(factors + point * LANES))
                    store(points + (point * plane + word * width + k), pair)
