"""Whole-number rounding, for the host and for CPU kernels."""


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
