"""Each activation and its slope, both as functions of the input. NaN goes in and NaN comes out."""

from collections.abc import Callable
from typing import NamedTuple

from darknet_py.formulas.maths import Real, absolute, exp, floor, log, sqrt, where


def clamp(x: Real, low: Real, high: Real) -> Real:
    return where(x < low, low, where(x > high, high, x))


def linear(x: Real) -> Real:
    return x


def linear_slope(x: Real) -> Real:
    return where(x > 0.0, 1.0, 1.0)


def leaky(x: Real) -> Real:
    return where(x > 0.0, x, 0.1 * x)


def leaky_slope(x: Real) -> Real:
    return where(x > 0.0, 1.0, 0.1)


def revleaky_slope(x: Real) -> Real:
    return where(x > 0.0, 1.0, 10.0)  # Darknet's GPU rule, not the derivative


def relie(x: Real) -> Real:
    return where(x > 0.0, x, 0.01 * x)


def relie_slope(x: Real) -> Real:
    return where(x > 0.0, 1.0, 0.01)


def relu(x: Real) -> Real:
    return where(x < 0.0, 0.0, x)


def relu_slope(x: Real) -> Real:
    return where(x > 0.0, 1.0, 0.0)


def relu6(x: Real) -> Real:
    return clamp(x, 0.0, 6.0)


def relu6_slope(x: Real) -> Real:
    return where(x < 6.0, relu_slope(x), 0.0)


def ramp(x: Real) -> Real:
    return relu(x) + 0.1 * x


def ramp_slope(x: Real) -> Real:
    return relu_slope(x) + 0.1


def logistic(x: Real) -> Real:
    return 1.0 / (1.0 + exp(-x))


def logistic_slope(x: Real) -> Real:
    y = logistic(x)
    return y * (1.0 - y)


def loggy(x: Real) -> Real:
    return 2.0 * logistic(x) - 1.0


def loggy_slope(x: Real) -> Real:
    return 2.0 * logistic_slope(x)


def hyperbolic_tangent(x: Real) -> Real:
    return loggy(2.0 * x)


def hyperbolic_tangent_slope(x: Real) -> Real:
    return 4.0 * logistic_slope(2.0 * x)


def swish(x: Real) -> Real:
    return x * logistic(x)


def swish_slope(x: Real) -> Real:
    gate = logistic(x)
    return gate + x * gate * (1.0 - gate)


def mish(x: Real) -> Real:
    # tanh(softplus(x)) = n / (n + 2) with n = e(e + 2): one exponential instead of three.
    e = exp(where(x > 20.0, 20.0, x))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def mish_slope(x: Real) -> Real:
    capped = where(x > 20.0, 20.0, x)
    e = exp(capped)
    n = e * (e + 2.0)
    share = 1.0 / (n + 2.0)
    return share * (n + 4.0 * e * (e + 1.0) * share * capped)


def hard_mish(x: Real) -> Real:
    return where(x > 0.0, x, where(x <= -2.0, 0.0, 0.5 * x * x + x))


def hard_mish_slope(x: Real) -> Real:
    return where(x > 0.0, 1.0, where(x <= -2.0, 0.0, x + 1.0))


def elu(x: Real) -> Real:
    return where(x >= 0.0, x, exp(x) - 1.0)


def elu_slope(x: Real) -> Real:
    return where(x >= 0.0, 1.0, exp(x))


def selu(x: Real) -> Real:
    return 1.0507 * where(x >= 0.0, x, 1.6732 * (exp(x) - 1.0))


def selu_slope(x: Real) -> Real:
    return 1.0507 * where(x >= 0.0, 1.0, 1.6732 * exp(x))


def gelu(x: Real) -> Real:
    return x * logistic(2.0 * x * (0.797885 + 0.035677 * x * x))


def gelu_slope(x: Real) -> Real:
    t = clamp(x, -10.0, 10.0)
    gate = logistic(2.0 * t * (0.797885 + 0.035677 * t * t))
    return gate + 2.0 * t * gate * (1.0 - gate) * (0.797885 + 0.107031 * t * t)


def hardtan(x: Real) -> Real:
    return clamp(x, -1.0, 1.0)


def hardtan_slope(x: Real) -> Real:
    return where(absolute(x) < 1.0, 1.0, 0.0)


def lhtan(x: Real) -> Real:
    inner = clamp(x, 0.0, 1.0)
    return inner + 0.001 * (x - inner)


def lhtan_slope(x: Real) -> Real:
    return where(absolute(x - 0.5) < 0.5, 1.0, 0.001)


def plse(x: Real) -> Real:
    inner = clamp(x, -4.0, 4.0)
    return 0.125 * inner + 0.5 + 0.01 * (x - inner)


def plse_slope(x: Real) -> Real:
    return where(absolute(x) <= 4.0, 0.125, 0.01)


def stair(x: Real) -> Real:
    step = floor(0.5 * x)
    return step + relu(x - 2.0 * step - 1.0)


def stair_slope(x: Real) -> Real:
    return relu_slope(x - 2.0 * floor(0.5 * x) - 1.0)


def sign(x: Real) -> Real:
    return where(x >= 0.0, 1.0, -1.0)


def magnitude(x: Real) -> Real:
    return absolute(x)


def exponential(x: Real) -> Real:
    return exp(x)


def logarithm(x: Real) -> Real:
    return log(x)


def reciprocal(x: Real) -> Real:
    return 1.0 / x


def reciprocal_slope(x: Real) -> Real:
    return -1.0 / (x * x)


def root(x: Real) -> Real:
    return sqrt(x)


def root_slope(x: Real) -> Real:
    return 0.5 / sqrt(x)


def finite_or_zero(x: Real) -> Real:
    return where(absolute(x) <= 3.4028234e38, x, 0.0)


def count_non_finite(x: Real) -> Real:
    return where(absolute(x) <= 3.4028234e38, 0.0, 1.0)


class Function(NamedTuple):
    value: Callable[[Real], Real]
    slope: Callable[[Real], Real]


# What a cfg may name after `activation=`.
ACTIVATIONS = {
    "linear": Function(linear, linear_slope),
    "leaky": Function(leaky, leaky_slope),
    "revleaky": Function(leaky, revleaky_slope),
    "relie": Function(relie, relie_slope),
    "relu": Function(relu, relu_slope),
    "relu6": Function(relu6, relu6_slope),
    "ramp": Function(ramp, ramp_slope),
    "logistic": Function(logistic, logistic_slope),
    "loggy": Function(loggy, loggy_slope),
    "tanh": Function(hyperbolic_tangent, hyperbolic_tangent_slope),
    "swish": Function(swish, swish_slope),
    "mish": Function(mish, mish_slope),
    "hard_mish": Function(hard_mish, hard_mish_slope),
    "elu": Function(elu, elu_slope),
    "selu": Function(selu, selu_slope),
    "gelu": Function(gelu, gelu_slope),
    "hardtan": Function(hardtan, hardtan_slope),
    "lhtan": Function(lhtan, lhtan_slope),
    "plse": Function(plse, plse_slope),
    "stair": Function(stair, stair_slope),
}

# Those, and the pieces from which layers compose rarer maths.
FUNCTIONS = ACTIVATIONS | {
    "sign": Function(sign, hardtan_slope),  # the straight-through estimate of XNOR nets
    "magnitude": Function(magnitude, sign),
    "exponential": Function(exponential, exponential),
    "logarithm": Function(logarithm, reciprocal),
    "reciprocal": Function(reciprocal, reciprocal_slope),
    "root": Function(root, root_slope),
    "finite_or_zero": Function(finite_or_zero, linear_slope),
    "count_non_finite": Function(count_non_finite, linear_slope),
}

# How kernels name a function.
FUNCTION_CODES = {name: code for code, name in enumerate(FUNCTIONS)}
