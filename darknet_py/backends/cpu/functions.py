"""Applies an element-wise function that is chosen at run time. The commonest are inlined."""

from darknet_py.formulas.activations import (
    FUNCTION_CODES,
    FUNCTIONS,
    leaky,
    leaky_slope,
    logistic,
    logistic_slope,
    mish,
    mish_slope,
    relu,
    relu6,
    relu6_slope,
    relu_slope,
    swish,
    swish_slope,
)
from darknet_py.formulas.maths import where
from darknet_py.jit.simd import FormulaTable, Vector, call_numbered, outlined

LINEAR, LEAKY, MISH, SWISH, LOGISTIC = map(FUNCTION_CODES.__getitem__, ("linear", "leaky", "mish", "swish", "logistic"))
RELU, RELU6 = FUNCTION_CODES["relu"], FUNCTION_CODES["relu6"]
LEAKY_SLOPE = -float(leaky(-1.0))
VALUES, SLOPES = map(FormulaTable, zip(*FUNCTIONS.values(), strict=True))


@outlined
def _any_value(function: int, x: Vector) -> Vector:
    return call_numbered(VALUES, function, x)


@outlined
def _any_slope(function: int, x: Vector) -> Vector:
    return call_numbered(SLOPES, function, x)


def value_of(function: int, x: Vector, hot: bool) -> Vector:
    """`hot` inlines more of them, which is worth its time to compile only in the hottest loops."""
    if hot and function == MISH:
        return mish(x)
    if hot and function == SWISH:
        return swish(x)
    if hot and function == LOGISTIC:
        return logistic(x)
    if hot and function == RELU:
        return relu(x)
    if hot and function == RELU6:
        return relu6(x)
    return rectified(x, LEAKY_SLOPE) if function == LEAKY else x if function == LINEAR else _any_value(function, x)


def times_slope(function: int, x: Vector, delta: Vector, hot: bool) -> Vector:
    if hot and function == MISH:
        return delta * mish_slope(x)
    if hot and function == SWISH:
        return delta * swish_slope(x)
    if hot and function == LOGISTIC:
        return delta * logistic_slope(x)
    if hot and function == RELU:
        return delta * relu_slope(x)
    if hot and function == RELU6:
        return delta * relu6_slope(x)
    if function == LINEAR:
        return delta
    return delta * (leaky_slope(x) if function == LEAKY else _any_slope(function, x))


def rectified(x: Vector, slope: float) -> Vector:
    """For a slope above 0 and up to 1. Written so that it is one multiplication and one maximum."""
    return where(x > x * slope, x, x * slope)
