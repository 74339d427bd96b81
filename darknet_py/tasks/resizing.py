"""Darknet's way of fitting an image to a network for inference: bilinear, with aligned corners, in float."""

import functools
from typing import NamedTuple

import numpy as np

from darknet_py.jit.kernel import Kernel
from darknet_py.jit.pool import run
from darknet_py.jit.simd import LANES, Bytes, Floats, Longs, Vector, load_four_bytes, store


class Resizing(NamedTuple):
    image: Bytes
    last_rows: Bytes  # a copy from byte `last_start` on, with room to read 4 bytes anywhere
    last_start: int
    result: Floats  # with room to write a vector anywhere
    rows: Longs  # [result row][first, second]: where its two source rows start
    row_weights: Floats  # of the second
    columns: Longs  # the same for each pixel of a result row
    column_weights: Floats
    height: int
    width: int
    channels: int


def _row(a: Resizing, start: int) -> Bytes:
    return a.image + start if start < a.last_start else a.last_rows + (start - a.last_start)


def _between(first: Vector, second: Vector, weight: float) -> Vector:
    return first + (second - first) * weight


@Kernel
def resize_rows(a: Resizing, task: int, scratch: Floats) -> None:
    """Four channels at a time, in the first lanes of a vector. The next stores overwrite the rest."""
    for row in range(a.height):
        upper, lower, down = _row(a, a.rows[2 * row]), _row(a, a.rows[2 * row + 1]), a.row_weights[row]
        for i in range(a.width):
            left, right, across = a.columns[2 * i], a.columns[2 * i + 1], a.column_weights[i]
            for c in range(0, a.channels, 4):
                top = _between(load_four_bytes(upper + (left + c)), load_four_bytes(upper + (right + c)), across)
                bottom = _between(load_four_bytes(lower + (left + c)), load_four_bytes(lower + (right + c)), across)
                store(a.result + ((row * a.width + i) * a.channels + c), _between(top, bottom, down) / 255.0)


@functools.lru_cache(maxsize=16)
def _neighbours(source: int, resized: int, count: int, step: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For the central `count` places of `resized`: the two of the source's, times `step`, and the second's weight.

    The arrays are shared between calls, and only to be read.
    """
    positions = ((resized - count) // 2 + np.arange(count)) * ((source - 1) / max(resized - 1, 1))
    before = positions.astype(np.int64)
    return step * np.stack([before, np.minimum(before + 1, source - 1)], -1), (positions - before).astype(np.float32)


def _window(image: np.ndarray, resized: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
    """The central `size` (width, height) of the image at the size `resized`, as floats from 0 to 1."""
    (height, width, channels), image = image.shape, np.ascontiguousarray(image)
    result, last_rows = np.empty(size[1] * size[0] * channels + LANES, np.float32), image[-3:]
    rows, row_weights = _neighbours(height, resized[1], size[1], width * channels)
    columns, column_weights = _neighbours(width, resized[0], size[0], channels)
    arguments = Resizing(
        image=Bytes(image),
        last_rows=Bytes(np.append(last_rows, np.zeros(3, np.uint8))),
        last_start=image.size - last_rows.size,
        result=Floats(result),
        rows=Longs(rows),
        row_weights=Floats(row_weights),
        columns=Longs(columns),
        column_weights=Floats(column_weights),
        height=size[1],
        width=size[0],
        channels=channels,
    )
    run(resize_rows.over(1, arguments))
    return result[:-LANES].reshape(size[1], size[0], channels)


def stretch(image: np.ndarray, width: int, height: int) -> np.ndarray:
    return _window(image, (width, height), (width, height))


def centre_crop(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """The short side is brought to the network's width. If that leaves too few rows, the last ones repeat."""
    h, w = image.shape[:2]
    resized = (width, h * width // w) if w < h else (w * width // h, width)
    crop = _window(image, resized, (width, min(height, resized[1])))
    missing = max(0, height - resized[1])
    return np.pad(crop, ((missing // 2, missing - missing // 2), (0, 0), (0, 0)), "edge") if missing else crop


def letterbox_size(image_width: int, image_height: int, width: int, height: int) -> tuple[int, int]:
    if width * image_height < height * image_width:
        return width, max(1, image_height * width // image_width)
    return max(1, image_width * height // image_height), height


def letterbox(image: np.ndarray, width: int, height: int) -> np.ndarray:
    w, h = letterbox_size(image.shape[1], image.shape[0], width, height)
    canvas = np.full((height, width, image.shape[2]), 0.5, np.float32)
    canvas[(height - h) // 2 :, (width - w) // 2 :][:h, :w] = stretch(image, w, h)
    return canvas


def undo_letterbox(boxes: np.ndarray, image_size: tuple[int, int], size: tuple[int, int]) -> None:
    """Turns rows that start x, y, w, h from fractions of the network's input into fractions of the image."""
    fraction = np.divide(letterbox_size(*image_size, *size), size)
    boxes[:, :2] = (boxes[:, :2] - (1 - fraction) / 2) / fraction
    boxes[:, 2:4] /= fraction


def stretch_floats(values: np.ndarray, width: int, height: int) -> np.ndarray:
    """The same resize for [height][width][channel] floats of any range."""
    for axis, size in ((0, height), (1, width)):
        neighbours, weights = _neighbours(values.shape[axis], size, size)
        first, second = (values.take(indices, axis) for indices in neighbours.T)
        values = first + (second - first) * weights.reshape(-1, *(1,) * (2 - axis))
    return values
