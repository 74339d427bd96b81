"""The learning rate, and which layers train, at each iteration. The first update is iteration 1."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from darknet_py.layers.settings import Schedule
from darknet_py.layers.update_rules import LayerTraining


def learning_rate(s: Schedule, n: int) -> float:
    try:
        return s.learning_rate * ((n / s.burn_in) ** s.power if n < s.burn_in else _factor(s, n))
    except OverflowError:
        return math.inf


def _factor(s: Schedule, n: int) -> float:
    match s.policy:
        case "step":
            return s.scale ** (n // s.step)
        case "steps":
            passed = next((i for i, (step, _) in enumerate(s.steps) if step > n), None)
            return math.prod(scale for _, scale in s.steps[:passed])
        case "exp":
            return s.gamma**n
        case "poly":
            return math.pow(max(0, 1 - n / s.max_batches), s.power) if s.max_batches else 1.0
        case "sigmoid":
            return 1 / (1 + math.exp(min(s.gamma * (n - s.step), 700)))
        case "random":
            return math.pow(random.Random(n).random(), s.power)
        case "sgdr":
            start, length = 0, max(s.sgdr_cycle, 1)
            while start + length < n:
                start, length = start + length, length * s.sgdr_mult
            floor = s.learning_rate_min / s.learning_rate if s.learning_rate else 0
            return floor + (1 - floor) * (1 + math.cos(math.pi * (n - start) / length)) / 2
    return 1.0


class Freeze(NamedTuple):
    backward_from: int  # the first layer that the backward pass reaches
    rolling_before: int  # earlier layers use their rolling statistics
    frozen: frozenset[int]  # layers that get no update


class Freezer:
    """Which layers the cfg keeps from training, at each iteration."""

    def __init__(self, layers: Sequence[LayerTraining]) -> None:
        self._stops = [(index, layer.stops_backward) for index, layer in enumerate(layers) if layer.stops_backward]
        self._rolling_before = max((index for index, stop in self._stops if stop == 1), default=0)
        only_statistics = max((index + 1 for index, layer in enumerate(layers) if layer.only_statistics), default=0)
        self._always = frozenset(range(max(self._rolling_before, only_statistics)))
        self._until = {index: layer.frozen_until for index, layer in enumerate(layers)}

    def at(self, n: int) -> Freeze:
        backward_from = max((index + 1 for index, stop in self._stops if stop == 1 or n < stop), default=0)
        frozen = self._always.union(index for index, last in self._until.items() if n <= last)
        return Freeze(backward_from, self._rolling_before, frozen)
