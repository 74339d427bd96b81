"""Boxes that can be trained on, but are probably mistakes or too small to learn."""

from collections.abc import Iterable, Iterator

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Size
from darknet_py.formats.labels import find_labels
from darknet_py.heads.overlap import iou
from darknet_py.support.rounding import round_up

SAME_BOX = 0.95  # IoU
SMALLEST_OBJECT = 8  # pixels of the network's input, as the root of its area: the cell of the finest usual head
TOLERATED_SMALL = 0.1  # of the boxes


def _twins(truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which boxes repeat an earlier one with the same class, and which with another."""
    same, other = np.zeros((2, len(truth)), bool)
    for start in range(0, len(truth) if len(truth) > 1 else 0, 256):  # in bands, since a crowd can have thousands
        band = truth[start : start + 256]
        twin = np.tril(iou(band[:, 1:].T[..., None], truth[:, 1:].T) > SAME_BOX, start - 1)
        alike = band[:, :1] == truth[:, 0]
        same[start : start + 256], other[start : start + 256] = (twin & alike).any(1), (twin & ~alike).any(1)
    return same, other


def box_doubts(splits: Iterable[Examples], network: Size | None, letter_box: bool) -> Iterator[str]:
    """Without a `network` size, the pictures are seen at their own."""
    if not (parts := [examples for examples in splits if len(examples.sizes)]):
        return
    by_image = {path: own for part in parts for path, *own in zip(part.paths, part.truth, part.sizes, strict=True)}
    paths, (truths, sizes) = list(by_image), zip(*by_image.values(), strict=True)
    image = np.repeat(np.arange(len(paths)), list(map(len, truths)))
    boxes, size = np.concatenate(truths)[:, 1:], np.array(sizes)[image]
    repeated, two_classes = map(np.concatenate, zip(*map(_twins, truths), strict=True))
    inside = np.minimum(boxes[:, :2] + boxes[:, 2:] / 2, 1) - np.maximum(boxes[:, :2] - boxes[:, 2:] / 2, 0)
    specks = (boxes[:, 2:] * size < 0.999).any(1)

    def count(which: np.ndarray, fault: str) -> str:
        path = paths[image[which.argmax()]]
        return f"{which.sum()} of {len(boxes)} boxes {fault}, as in {find_labels(path) or path}."

    for which, fault, remedy in (
        (repeated, "repeat another box of their image", "Each counts as a miss in mAP: delete the copies."),
        (two_classes, "are another box again with another class", "Unless both are meant, delete the wrong one."),
        (specks, "are under a pixel wide or high", "They are usually stray clicks: delete them."),
        (
            inside.clip(0).prod(1) < boxes[:, 2:].prod(1) / 2,
            "lie mostly outside their image",
            "Cut them to the image, and check that they are centres and sizes.",
        ),
    ):
        if which.any():
            yield f"{count(which, fault)} {remedy}"

    if network is None:
        return
    scale = np.divide(network, size)
    sides = np.sqrt((boxes[:, 2:] * size * (scale.min(1, keepdims=True) if letter_box else scale)).prod(1))
    if (small := (sides < SMALLEST_OBJECT) & ~specks).sum() > TOLERATED_SMALL * len(boxes):
        factor = SMALLEST_OBJECT / np.quantile(sides[~specks], TOLERATED_SMALL / 2)
        width, height = (round_up(int(np.ceil(side * factor)), 32) for side in network)
        too_small = f"are too small for the network: under {SMALLEST_OBJECT} pixels at {network[0]}x{network[1]}"
        remedy = f"Set width={width} and height={height} in [net], or tiles=1."
        yield f"{count(small, too_small)} {remedy}"
