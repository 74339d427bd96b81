"""Random numbers as a pure function of a seed and an index, so that backends and passes agree on them."""

from darknet_py.formulas.maths import Real


def scramble(bits: int) -> int:
    """A 32-bit mixing function: each input bit flips about half of the output bits."""
    first = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    second = ((first ^ (first >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return second ^ (second >> 15)


def uniform(seed: int, index: int) -> Real:
    """In [0, 1), and exact in float32. `seed` is below 2^32."""
    return float(scramble(scramble(index & 0xFFFFFFFF) ^ seed) >> 8) * 5.9604644775390625e-08
