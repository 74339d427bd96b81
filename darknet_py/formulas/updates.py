"""Darknet's update rules. `pending` is its update buffer: the summed negative gradient plus the momentum."""

from darknet_py.formulas.activations import count_non_finite, finite_or_zero, sign
from darknet_py.formulas.maths import Real, absolute, exp, log, sqrt, where


def repaired_weight(index: int, taps: int, channels: int, filters: int) -> Real:
    """1 / (i + 1), where i is the place in a .weights file of element `index` of [taps][channels][filters]."""
    row = index // filters
    return 1.0 / ((index % filters * channels + row % channels) * taps + row // channels + 1)


def decayed(pending: Real, weight: Real, decay: Real) -> Real:
    return pending - decay * weight


def reversed_update(pending: Real, power: Real) -> Real:
    return finite_or_zero(sign(pending) * exp(power * log(10.0 * absolute(pending) + 1.0)))


def blend(old: Real, new: Real, keep: Real) -> Real:
    """One step of a moving average: Adam's moments, or the EMA of weights."""
    return keep * old + (1.0 - keep) * new


def rolled(old: Real, new: Real, keep: Real) -> Real:
    """A rolling statistic, which one non-finite batch must not spoil for good."""
    return where(count_non_finite(new) > 0.0, old, blend(old, new, keep))


def adam_direction(mean: Real, square: Real, mean_bias: Real, square_bias: Real, epsilon: Real) -> Real:
    return mean / mean_bias / (sqrt(square / square_bias) + epsilon)


def inverse_deviation(variance: Real) -> Real:
    return 1.0 / sqrt(variance + 1e-5)
