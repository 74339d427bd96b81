"""The embedded sample: part of Fashion-MNIST, and for detectors, scenes composed from it."""

import functools
import random

import cv2
import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.formats.images import read_image, with_channels
from darknet_py.support.resources import shipped

SIDE, CLASSES = 28, 10
SCENE_SIDE, SCENES = 256, {"train": 20000, "valid": 200}


@functools.cache
def _garments(split: str) -> np.ndarray:
    """[item][row][column]. The sheet has a column of pictures for each class, so item i is of class i % CLASSES."""
    sheet = read_image(shipped("data") / f"fashion-{split}.png")[..., 0]
    return sheet.reshape(-1, SIDE, CLASSES, SIDE).transpose(0, 2, 1, 3).reshape(-1, SIDE, SIDE)


@functools.cache
def _cut_outs(split: str) -> list[np.ndarray]:
    """Each garment without its empty border."""
    bounds = (cv2.boundingRect((garment > 20).astype(np.uint8)) for garment in _garments(split))
    return [garment[y : y + h, x : x + w] for garment, (x, y, w, h) in zip(_garments(split), bounds, strict=True)]


def _arrange(split: str, scene: int) -> list[tuple[int, int, int, int, int]]:
    """The item, left, top, width and height of each garment in a scene. They do not overlap."""
    chance = random.Random(f"{split} {scene}")
    placed = list[tuple[int, int, int, int, int]]()
    for _ in range(chance.randint(2, 12)):
        item, scale = chance.randrange(len(_cut_outs(split))), chance.uniform(1.5, 3.6)
        h, w = (round(side * scale) for side in _cut_outs(split)[item].shape)
        x, y = chance.randint(0, SCENE_SIDE - w), chance.randint(0, SCENE_SIDE - h)
        if all(x >= x2 + w2 or x2 >= x + w or y >= y2 + h2 or y2 >= y + h for _, x2, y2, w2, h2 in placed):
            placed.append((item, x, y, w, h))
    return placed


def compose_scene(split: str, scene: int) -> np.ndarray:
    """Tinted garments on a dark, softly coloured ground."""
    colours = np.random.default_rng([len(split), scene])
    canvas = cv2.resize(colours.integers(70, size=(4, 4, 3), dtype=np.uint8), (SCENE_SIDE, SCENE_SIDE))
    for item, x, y, w, h in _arrange(split, scene):
        grey = cv2.resize(_cut_outs(split)[item], (w, h), interpolation=cv2.INTER_CUBIC)
        tinted = cv2.merge([cv2.convertScaleAbs(grey, alpha=tint) for tint in colours.uniform(0.55, 1, 3)])
        np.maximum(canvas[y : y + h, x : x + w], tinted, out=canvas[y : y + h, x : x + w])
    return canvas


def garment_examples(split: str, channels: int) -> Examples:
    items, pictures = range(len(_garments(split))), _garments(split)[..., None].repeat(channels, -1)
    return Examples([f"sample/{split}/{i}" for i in items], [i % CLASSES for i in items], pictures.__getitem__)


def scene_examples(split: str, channels: int) -> Examples:
    def boxes(scene: int) -> np.ndarray:
        rows = [(item % CLASSES, x + w / 2, y + h / 2, w, h) for item, x, y, w, h in _arrange(split, scene)]
        return np.asarray(np.divide(rows, (1, *[SCENE_SIDE] * 4)), np.float32)

    scenes = range(SCENES[split])
    paths = [f"sample/{split}/scene-{i}" for i in scenes]
    truth = [boxes(scene) for scene in scenes]
    return Examples(paths, truth, lambda scene: with_channels(compose_scene(split, scene), channels))
