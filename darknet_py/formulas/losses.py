"""Per-element costs and their deltas (negative gradients), as functions of an output and its target."""

from collections.abc import Callable
from typing import NamedTuple

from darknet_py.formulas.activations import hardtan
from darknet_py.formulas.maths import Real, absolute, log, where


def difference(output: Real, target: Real) -> Real:
    return target - output


def cross_entropy(output: Real, target: Real) -> Real:
    # Weighted by the target, so that smoothed and mixed labels do not inflate the figure.
    return -target * log(where(output < 1e-37, 1e-37, output))


def squared_error(output: Real, target: Real) -> Real:
    return (target - output) * (target - output)


def masked_difference(output: Real, target: Real) -> Real:
    return where(target == -1234.0, 0.0, target - output)


def masked_error(output: Real, target: Real) -> Real:
    return masked_difference(output, target) * (target - output)


def smooth_difference(output: Real, target: Real) -> Real:
    return hardtan(target - output)


def smooth_error(output: Real, target: Real) -> Real:
    error = absolute(target - output)
    return where(error < 1.0, error * error, 2.0 * error - 1.0)


class LossRule(NamedTuple):
    cost: Callable[[Real, Real], Real]
    delta: Callable[[Real, Real], Real]


LOSSES = {
    "cross_entropy": LossRule(cross_entropy, difference),  # the delta is for the logits
    "sse": LossRule(squared_error, difference),
    "masked": LossRule(masked_error, masked_difference),
    "smooth": LossRule(smooth_error, smooth_difference),
}
LOSS_CODES = {name: code for code, name in enumerate(LOSSES)}
