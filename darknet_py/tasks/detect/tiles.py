"""A large picture as overlapping tiles of the network's size.

The tiles of the first level have the picture's own resolution. Each further level halves it, until one tile holds the
whole picture, so that an object of any size fits in the overlap of some level, and lies whole in one of its tiles.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import cv2
import numpy as np

from darknet_py.datasets.loader import Size
from darknet_py.support.errors import DarknetError
from darknet_py.support.workers import prefetched
from darknet_py.tasks.inference import Image, Inferred, OnError, held_if_small, pixels_of

OVERLAP = 0.25  # of a tile's side, at least
GREY = 128  # where a level does not fill a tile


class Window(NamedTuple):
    """Where a tile lies. Each is (x, y) in fractions of the picture."""

    start: np.ndarray
    size: np.ndarray
    level: int


class Tile(NamedTuple):
    window: Window
    outputs: Sequence[Any]  # the network's, unless only the candidates were kept
    candidates: np.ndarray | None = None


def _starts(side: int, tile: int) -> list[int]:
    """Evenly spaced, with the first and the last on the picture's edges."""
    steps = max(0, math.ceil((side - tile) / (tile * (1 - OVERLAP))))
    return np.linspace(0, max(0, side - tile), steps + 1).round().astype(int).tolist()


def cut(pixels: np.ndarray, size: Size, keep_aspect: bool = False) -> Iterator[tuple[Window, np.ndarray]]:
    """As in training, a picture that is smaller than a tile is first enlarged."""
    (width, height), level, growth = size, 0, np.divide(size, pixels.shape[1::-1])
    if ((growth := np.maximum(1, growth.min() if keep_aspect else growth)) > 1).any():
        pixels = cv2.resize(pixels, np.round(growth * pixels.shape[1::-1]).astype(int).tolist())
    while True:
        rows, columns = pixels.shape[:2]
        sides = np.array([columns, rows])
        if columns < width or rows < height:
            padding = (0, max(0, height - rows)), (0, max(0, width - columns)), (0, 0)
            canvas = np.pad(pixels, padding, constant_values=GREY)
        else:
            canvas = pixels
        for y in _starts(rows, height):
            for x in _starts(columns, width):
                yield Window((x, y) / sides, size / sides, level), canvas[y : y + height, x : x + width]
        if columns <= width and rows <= height:
            return
        scale = max(0.5, min(width / columns, height / rows))
        smaller = max(1, round(columns * scale)), max(1, round(rows * scale))
        pixels, level = cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA), level + 1


def infer_in_tiles(
    images: Iterable[Image],
    infer: Callable[[np.ndarray], list[Tile]],
    hold_pixels: bool,
    on_error: OnError | None,
) -> Iterator[Inferred]:
    """As `stream`, but the outputs of each picture are the Tiles that `infer` makes of its pixels."""

    def read(image: Image) -> tuple[Image, np.ndarray | DarknetError]:
        try:
            return image, pixels_of(image)
        except DarknetError as error:
            return image, error

    with closing(prefetched(read, images, 1, 1)) as pictures:
        for image, pixels in pictures:
            if not isinstance(pixels, DarknetError):
                held = held_if_small(pixels) if hold_pixels else None
                yield Inferred(image, (pixels.shape[1], pixels.shape[0]), held, infer(pixels))
            elif on_error:
                on_error(pixels)
            else:
                raise pixels


def truth_in(window: Window, truth: np.ndarray) -> np.ndarray:
    """Rows of class, cx, cy, w, h, cut to the tile and in fractions of it. Those outside it have no area."""
    low, high = (
        np.clip((truth[:, 1:3] + side * truth[:, 3:] - window.start) / window.size, 0, 1) for side in (-0.5, 0.5)
    )
    return np.column_stack([truth[:, 0], (low + high) / 2, high - low]).astype(np.float32)
