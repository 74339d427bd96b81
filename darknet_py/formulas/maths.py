"""The operations that a formula may use besides arithmetic and comparisons."""

from typing import Any

import numpy as np

type Real = Any  # a float, an array or a SIMD vector of float32


def where(condition: Any, if_true: Real, if_false: Real) -> Real:
    return np.where(condition, if_true, if_false)


def exp(x: Real) -> Real:
    """Saturates instead of overflowing, so it is finite for every finite input."""
    return np.exp(np.clip(x, -87.0, 88.0))


def log(x: Real) -> Real:
    return np.log(x)


def sqrt(x: Real) -> Real:
    return np.sqrt(x)


def floor(x: Real) -> Real:
    return np.floor(x)


def absolute(x: Real) -> Real:
    return np.abs(x)
