"""A detector's input size, for the shape of the pictures and the size of their objects."""

import math
from typing import NamedTuple

import numpy as np

from darknet_py.layers.model import Model

CLEAR = 23  # pixels across, that the smaller objects should have
SMALL_SHARE = 5  # percent of the objects that count as those
SMALLEST, LARGEST = 0.7, 1.5  # times the cfg's sides. Time goes with the square
LOST, LOST_SHARE = 10, 25  # pixels across. If this percentage of the objects would be smaller, tiles are used
MOST_OBLONG = 3


class Input(NamedTuple):
    width: int
    height: int
    tiles: bool


def choose_input(model: Model, pictures: np.ndarray, boxes: np.ndarray) -> Input:
    """Each row is a width and a height: of a box's picture in pixels, and of the box in fractions of that."""
    s, (width, height) = model.settings, np.median(pictures, axis=0)
    own, native, objects = math.sqrt(s.width * s.height), math.sqrt(width * height), np.sqrt(boxes.prod(1))
    if np.percentile(objects, LOST_SHARE) * own * LARGEST < LOST and native > 2 * own:
        return Input(s.width, s.height, tiles=True)
    wanted = min(CLEAR / max(np.percentile(objects, SMALL_SHARE), 1e-6), native)
    side, oblong = np.clip(wanted, SMALLEST * own, LARGEST * own), np.clip(width / height, 1 / MOST_OBLONG, MOST_OBLONG)
    step = max(s.width // layer.y.shape[2] for layer in model.heads)
    sides = (max(1, round(side * oblong**power / step)) * step for power in (0.5, -0.5))
    return Input(next(sides), next(sides), tiles=False)
