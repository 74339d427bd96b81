"""Augmentation that changes pixels without moving them. Images are [height][width][channel] bytes."""

import math
from random import Random

import cv2
import numpy as np

from darknet_py.layers.settings import Augmentation

_LEVELS = np.arange(256, dtype=np.float32)


def random_factor(chance: Random, limit: float) -> float:
    """Between 1 and the limit, or as likely its reciprocal."""
    return math.pow(chance.uniform(1, limit), chance.choice((1, -1)))


def recoloured(image: np.ndarray, a: Augmentation, chance: Random) -> np.ndarray:
    if a.hue == 0 and a.saturation == a.exposure == 1:
        return image
    turn = chance.uniform(-a.hue, a.hue)
    saturation = random_factor(chance, a.saturation)
    exposure = random_factor(chance, a.exposure)
    if image.shape[2] == 1:
        return cv2.convertScaleAbs(image, alpha=exposure)[..., None]
    # OpenCV's plain 8-bit HSV has hues 0 to 179, and makes the round trip without a drift.
    table = np.stack([(_LEVELS + round(180 * turn)) % 180, _LEVELS * saturation, _LEVELS * exposure], -1)
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), (table + 0.5).clip(0, 255).astype(np.uint8)[None])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def blurred(image: np.ndarray, size: int) -> np.ndarray:
    return cv2.GaussianBlur(image, (size | 1, size | 1), 0).reshape(image.shape)


def noisy(image: np.ndarray, deviation: float, chance: Random) -> np.ndarray:
    noise = np.random.default_rng(chance.getrandbits(64)).standard_normal(image.shape, np.float32)
    return np.clip(image + 0.5 + noise * deviation, 0, 255).astype(np.uint8)


def blended(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return cv2.addWeighted(first, 0.5, second, 0.5, 0).reshape(first.shape)


def random_cut(chance: Random, width: int, height: int) -> list[tuple[slice, slice]]:
    """The rows and columns of a mosaic's quadrants, row by row."""
    x, y = (round(side * chance.uniform(0.2, 0.8)) for side in (width, height))
    return [(rows, columns) for rows in (slice(0, y), slice(y, height)) for columns in (slice(0, x), slice(x, width))]
