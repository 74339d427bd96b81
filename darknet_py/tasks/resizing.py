"""Darknet's way of fitting an image to a network for inference: bilinear, with aligned corners, in float."""

from typing import NamedTuple

import numpy as np

from darknet_py.jit.kernel import Kernel
from darknet_py.jit.pool import run
from darknet_py.jit.simd import Bytes, Floats, Ints, Longs


class Resizing(NamedTuple):
    image: Bytes
    result: Floats
    rows: Longs  # [result row][first, second]: where its two source rows start
    row_weights: Floats  # of the second
    columns: Ints  # the same for each float of a result row
    column_weights: Floats
    height: int
    length: int  # of a result row


@Kernel
def resize_rows(a: Resizing, task: int, scratch: Floats) -> None:
    for row in range(a.height):
        upper = a.image + a.rows[2 * row]
        lower = a.image + a.rows[2 * row + 1]
        down = a.row_weights[row]
        result = a.result + row * a.length
        for i in range(a.length):
            left, right, across = a.columns[2 * i], a.columns[2 * i + 1], a.column_weights[i]
            top = upper[left] + (float(upper[right]) - upper[left]) * across
            bottom = lower[left] + (float(lower[right]) - lower[left]) * across
            result[i] = (top + (bottom - top) * down) * (1 / 255)


def _neighbours(source: int, resized: int, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    positions = np.arange(first, first + count) * ((source - 1) / max(resized - 1, 1))
    before = positions.astype(np.int32)
    return np.stack([before, np.minimum(before + 1, source - 1)], -1), (positions - before).astype(np.float32)


def _window(image: np.ndarray, resized: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
    """The central `size` (width, height) of the image at the size `resized`, as floats from 0 to 1."""
    height, width, channels = image.shape
    result = np.empty((size[1], size[0], image.shape[2]), np.float32)
    rows, row_weights = _neighbours(height, resized[1], (resized[1] - size[1]) // 2, size[1])
    columns, weights = _neighbours(width, resized[0], (resized[0] - size[0]) // 2, size[0])
    columns = columns[:, None] * channels + np.arange(channels, dtype=np.int32)[:, None]
    arguments = Resizing(
        image=Bytes(np.ascontiguousarray(image)),
        result=Floats(result),
        rows=Longs(rows.astype(np.int64) * (width * channels)),  # a large image has over 2^31 bytes
        row_weights=Floats(row_weights),
        columns=Ints(columns),
        column_weights=Floats(weights.repeat(channels)),
        height=size[1],
        length=size[0] * channels,
    )
    run(resize_rows.over(1, arguments))
    return result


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
        neighbours, weights = _neighbours(values.shape[axis], size, 0, size)
        first, second = (values.take(indices, axis) for indices in neighbours.T)
        values = first + (second - first) * weights.reshape(-1, *(1,) * (2 - axis))
    return values
