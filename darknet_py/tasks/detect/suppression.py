"""Non-maximum suppression, for each class on its own."""

from typing import NamedTuple

import numpy as np

from darknet_py.heads.overlap import Box, centre_distance, iou
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.pool import run
from darknet_py.jit.simd import Floats

LARGEST_SIZE = 1e6  # an untrained head's boxes can overflow


class Ranking(NamedTuple):
    entries: Floats  # [entry][x, y, w, h, class, score], by class and then best first
    length: int
    thresh: float
    power: float  # of the distance between centres, or 0 for plain IoU


def _box(entry: Floats) -> Box:
    return entry[0] + 0.0, entry[1] + 0.0, entry[2] + 0.0, entry[3] + 0.0


@Kernel
def zero_overlapped(a: Ranking, task: int, scratch: Floats) -> None:
    for i in range(a.length):
        better = a.entries + 6 * i
        for j in range(i + 1, a.length if better[5] else 0):
            worse = a.entries + 6 * j
            if worse[4] != better[4]:
                break
            overlap = iou(_box(better), _box(worse)) if worse[5] else -1.0
            if overlap > a.thresh and a.power:
                overlap -= centre_distance(_box(better), _box(worse)) ** a.power
            if overlap > a.thresh:
                worse[5] = 0.0


def distance_power(kind: str, beta: float) -> float:
    """Of the distance between centres, or 0 for plain IoU. Despite its name, greedynms is not plain IoU."""
    return {"greedynms": 0.6, "diounms": beta}.get(kind, 0.0)


def suppress(candidates: np.ndarray, thresh: float, kind: str = "default", beta: float = 0.0) -> None:
    """Zeroes the scores of boxes that overlap a better one."""
    rows, classes = np.nonzero(candidates[:, 5:])
    order = np.lexsort((-candidates[rows, 5 + classes], classes))
    rows, classes = rows[order], classes[order]
    entries = np.ascontiguousarray(
        np.column_stack([candidates[rows, :4], classes, candidates[rows, 5 + classes]]), np.float32
    )
    power = distance_power(kind, beta)
    run(zero_overlapped.over(1, Ranking(Floats(entries), len(entries), thresh, power)))
    candidates[rows, 5 + classes] = entries[:, 5]


def suppress_across_classes(candidates: np.ndarray, thresh: float, kind: str, beta: float) -> None:
    """The same, where each box keeps only its best class and is compared with all others."""
    rows, best = np.arange(len(candidates)), 5 + candidates[:, 5:].argmax(1)
    as_one_class = np.column_stack([candidates[:, :5], candidates[rows, best]])
    suppress(as_one_class, thresh, kind, beta)
    candidates[:, 5:] = 0
    candidates[rows, best] = as_one_class[:, 5]
