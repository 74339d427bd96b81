"""Darknet's `detector recall`: how many true boxes some proposal finds, whatever its class."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.heads.overlap import iou
from darknet_py.tasks.detect.suppression import suppress
from darknet_py.tasks.detect.task import Detect

OBJECTNESS, NMS, FOUND = 0.001, 0.4, 0.5  # Darknet's
LOWEST_SCORE = OBJECTNESS / 1000  # candidates go by class scores, so this lets through all but those of no class


class Recall(NamedTuple):
    """Of the images so far."""

    images: int = 0
    found: int = 0
    truths: int = 0
    proposals: int = 0
    summed_iou: float = 0.0  # of each truth with its nearest proposal


def running_recall(task: Detect, examples: Examples) -> Iterator[Recall]:
    so_far = Recall()
    for inferred, truth in zip(task.infer_examples(examples, LOWEST_SCORE), examples.truth, strict=True):
        rows = task.candidates(inferred, LOWEST_SCORE)
        rows = rows[rows[:, 4] > OBJECTNESS][:, [0, 1, 2, 3, 4, 4]]  # as one class, scored by objectness
        suppress(rows, NMS)
        proposals = rows[rows[:, 5] > 0, :4]
        nearest = np.array([iou(box, proposals.T).max(initial=0) for box in truth[:, 1:]])
        yield (
            so_far := Recall(
                images=so_far.images + 1,
                found=so_far.found + int((nearest > FOUND).sum()),
                truths=so_far.truths + len(truth),
                proposals=so_far.proposals + len(proposals),
                summed_iou=so_far.summed_iou + float(nearest.sum()),
            )
        )
