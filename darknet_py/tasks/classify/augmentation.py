"""A classifier's training examples: a random crop, turn, flip and colour, perhaps mixed with other images."""

import math
from random import Random

import cv2
import numpy as np

from darknet_py.datasets.colour import blended, blurred, random_cut, random_factor, recoloured
from darknet_py.datasets.examples import Examples
from darknet_py.layers.settings import Augmentation


def random_crop(image: np.ndarray, a: Augmentation, chance: Random, width: int, height: int) -> np.ndarray:
    """Darknet's crop of a square, its flip and its resize to the network, as one warp."""
    h, w, channels = image.shape
    side = max(width, height)
    aspect = random_factor(chance, a.aspect)
    scale = chance.randint(*sorted((a.min_crop, a.max_crop))) / max(1, int(min(h, w * aspect)))
    angle = math.radians(chance.uniform(-a.angle, a.angle))
    dx, dy = (chance.uniform(-1, 1) * max(0, (extent - side) / 2) for extent in (w * scale / aspect, h * scale))
    step_x = (side - 1) / max(width - 1, 1)
    step_y = (side - 1) / max(height - 1, 1)
    start_x = 0
    if a.flip and chance.random() < 0.5:
        step_x, start_x = -step_x, side - 1
    # Before the turn, pixel (x, y) is at (px * x + p, qy * y + q) from the image's centre.
    px, p = step_x * aspect / scale, (start_x - (side - 1) / 2 + dx) * aspect / scale
    qy, q = step_y / scale, (dy - (side - 1) / 2) / scale
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = [
        [px * cos, -qy * sin, p * cos - q * sin + (w - 1) / 2],
        [px * sin, qy * cos, p * sin + q * cos + (h - 1) / 2],
    ]
    warped = cv2.warpAffine(image, np.array(matrix), (width, height), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return warped.reshape(height, width, channels)


def classifier_example(
    examples: Examples, index: int, a: Augmentation, chance: Random, width: int, height: int, outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """The image, and a target for each output. Mixed images share the target by their area."""

    def view(index: int) -> np.ndarray:
        return recoloured(random_crop(examples.load(index), a, chance, width, height), a, chance)

    image, target = view(index), np.zeros(outputs, np.float32)
    target[examples.truth[index]] = 1
    if (a.mixup or a.cutmix or a.mosaic) and chance.random() < 0.5:
        regions = [(slice(0, height), slice(0, width))]
        if a.mosaic and not (a.cutmix and chance.random() < 0.5):
            regions = random_cut(chance, width, height)[1:]
        elif a.cutmix:
            h, w = (round(side * chance.uniform(0.3, 0.8)) for side in (height, width))
            top, left = chance.randint(0, height - h), chance.randint(0, width - w)
            regions = [(slice(top, top + h), slice(left, left + w))]
        for region in regions:
            other = chance.randrange(len(examples))
            fraction = 0.5 if a.mixup else image[region].size / image.size
            image[region] = blended(image, view(other)) if a.mixup else view(other)[region]
            target[examples.truth[index]] -= fraction
            target[examples.truth[other]] += fraction
    if a.blur and chance.random() < 0.25:
        image = blurred(image, 15 if a.blur == 1 else a.blur)
    if a.label_smooth_eps:
        target = target * (1 - a.label_smooth_eps) + (1 - target) * (a.label_smooth_eps / max(outputs - 1, 1))
    return image, target
