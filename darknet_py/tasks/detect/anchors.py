"""Anchors for a data set, by k-means on box sizes with 1 - IoU as the distance."""

import numpy as np

from darknet_py.heads.overlap import iou
from darknet_py.support.errors import DarknetError

STARTS, MOST_ROUNDS = 8, 1000


def find_anchors(sizes: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """[count][w, h] by ascending area, and their mean IoU with the sizes. The best of several seeded starts."""
    distinct, weights = np.unique(sizes[(sizes > 0).all(1)].round(2), axis=0, return_counts=True)
    if len(distinct) < count:
        raise DarknetError(f"{count} anchors need as many different box sizes, and the labels have {len(distinct)}.")
    results = []
    for seed in range(STARTS if len(distinct) < 50000 else 1):
        centres = np.random.default_rng(seed).choice(distinct, count, replace=False)
        nearest = np.zeros(0, int)
        for _ in range(MOST_ROUNDS):
            overlaps = iou((0, 0, *distinct.T[..., None]), (0, 0, *centres.T))
            if np.array_equal(nearest, nearest := overlaps.argmax(1)):
                break
            members, *sums = (np.bincount(nearest, weights * values, count) for values in (1, *distinct.T))
            centres[members > 0] = np.transpose(sums)[members > 0] / members[members > 0, None]
        results.append((centres[np.argsort(centres.prod(1))], float(np.average(overlaps.max(1), weights=weights))))
    return max(results, key=lambda result: result[1])
