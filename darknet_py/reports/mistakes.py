"""What is wrong in each validation image, and which of its labels may be to blame."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.heads.overlap import iou
from darknet_py.tasks.classify.metrics import Verdict
from darknet_py.tasks.detect.metrics import DetectorEvaluation, Matches

KINDS = ("missed", "spurious", "wrong class", "loose")
NOTHING = -1  # as a class
NEAR = 0.1  # the least IoU of a loose box
SEEN = 0.3  # the IoU from which a faint detection counts as a trace of an object
DOUBTFUL = 0.3  # from this doubt, a label is probably wrong


class Mark(NamedTuple):
    """A label, or a prediction."""

    class_id: int
    box: tuple[float, ...] = ()  # centre x, centre y, width, height, in fractions of the image
    score: float = 1.0


class Finding(NamedTuple):
    kind: str  # one of KINDS, or "right"
    truth: Mark | None
    prediction: Mark | None
    doubt: float = 0.0  # of the label, from 0 to 1


def confusion(images: Sequence[Sequence[Finding]]) -> Counter[tuple[int, int]]:
    """By true and predicted class. A loose box is both missed and spurious, as it is for mAP."""
    pairs = Counter[tuple[int, int]]()
    for finding in (finding for image in images for finding in image):
        true, said = (mark.class_id if mark else NOTHING for mark in (finding.truth, finding.prediction))
        pairs.update([(true, NOTHING), (NOTHING, said)] if finding.kind == "loose" else [(true, said)])
    return pairs


def of_classifier(verdicts: Sequence[Verdict]) -> list[list[Finding]]:
    """A label is doubted as far as the network prefers another class, and is to be trusted on that one."""
    said, right = Counter(v.predicted for v in verdicts), Counter(v.predicted for v in verdicts if not v.rank)

    def finding(v: Verdict) -> Finding:
        doubt = (v.confidence - v.own) * (right[v.predicted] / said[v.predicted]) ** 2
        marks = Mark(v.true, score=v.own), Mark(v.predicted, score=v.confidence)
        return Finding("wrong class" if v.rank else "right", *marks, doubt)

    return [[finding(verdict)] for verdict in verdicts]


class _Judge:
    """Weighs a score against the usual one of its class, and by how well the network knows that class."""

    def __init__(self, images: Sequence[Matches], evaluation: DetectorEvaluation) -> None:
        labels, scores = (np.concatenate([getattr(m, key)[m.hits] for m in images]) for key in ("labels", "scores"))
        self._usual = [np.median(scores[labels == row.class_id]) if row.tp else 1.0 for row in evaluation.classes]
        self._trust = [row.ap for row in evaluation.classes]

    def strength(self, class_id: int, score: float) -> float:
        return min(1.0, float(score / self._usual[class_id]))

    def presence(self, mark: Mark) -> float:
        return (self.strength(mark.class_id, mark.score) * self._trust[mark.class_id]) ** 2

    def absence(self, class_id: int, trace: float) -> float:
        return ((1 - self.strength(class_id, trace)) ** 4 * self._trust[class_id]) ** 2


def of_detector(
    images: Sequence[Matches], truths: Sequence[np.ndarray], evaluation: DetectorEvaluation
) -> list[list[Finding]]:
    judge, (thresh, iou_thresh) = _Judge(images, evaluation), (evaluation.scoring.thresh, evaluation.scoring.iou_thresh)
    return [list(_of_image(*pair, judge, thresh, iou_thresh)) for pair in zip(images, truths, strict=True)]


def _of_image(found: Matches, truth: np.ndarray, judge: _Judge, thresh: float, iou_thresh: float) -> Iterator[Finding]:
    """Each label and each detection above the threshold is in one finding. The right ones are those of mAP."""
    overlaps = iou(found.boxes.T[:, :, None].astype(np.float64), truth.T[1:, None].astype(np.float64))
    same, free = found.labels[:, None] == truth[:, 0], np.ones(len(truth), bool)
    traces = (found.scores[:, None] * same * (overlaps > SEEN)).max(0, initial=0)  # of each label's own class
    labels = [Mark(int(class_id), tuple(box)) for class_id, *box in truth.tolist()]
    waiting = {
        row: Mark(int(found.labels[row]), tuple(found.boxes[row].tolist()), float(found.scores[row]))
        for row in np.flatnonzero(found.scores > thresh).tolist()
    }
    rules = {
        "right": same & (overlaps > iou_thresh) & found.hits[:, None],
        "wrong class": ~same & (overlaps > iou_thresh),
        "loose": same & (overlaps > NEAR),
    }
    for kind, allowed in rules.items():
        for row in [row for row in waiting if allowed[row].any()]:
            if (options := overlaps[row] * allowed[row] * free).any():
                free[column := int(options.argmax())] = False
                label, prediction = labels[column], waiting.pop(row)
                against = judge.strength(label.class_id, traces[column]) if kind == "wrong class" else 0
                doubt = max(judge.presence(prediction) * (1 - against), judge.absence(label.class_id, traces[column]))
                yield Finding(kind, label, prediction, 0 if kind == "right" else doubt)
    for row, prediction in waiting.items():  # a second box on a labelled object says nothing against the labels
        yield Finding(
            "spurious", None, prediction, judge.presence(prediction) * (overlaps[row].max(initial=0) < iou_thresh)
        )
    for column in np.flatnonzero(free).tolist():
        yield Finding("missed", labels[column], None, judge.absence(labels[column].class_id, traces[column]))
