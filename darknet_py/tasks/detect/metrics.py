"""Darknet's mAP: a detection is tied to the truth that it overlaps most, and the best one tied to each is right."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from darknet_py.heads.overlap import iou
from darknet_py.tasks.task import Evaluation, Scoring

MAP_THRESH, MAP_NMS = 0.005, 0.45
COCO_OVERLAPS, COCO_DETECTIONS = np.linspace(0.5, 0.95, 10), 100


class Matches(NamedTuple):
    """One image's detections, best first."""

    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray  # whether it is a true positive
    overlaps: np.ndarray  # with the nearest truth of its class
    ranks: np.ndarray  # within its class. This and the next are for COCO's AP
    coco_hits: np.ndarray  # [detection][IoU threshold]
    boxes: np.ndarray
    cost: float = 0.0


class ClassScore(NamedTuple):
    class_id: int
    name: str
    ap: float
    truths: int
    tp: int  # among detections above the threshold, like fp
    fp: int


@dataclass(frozen=True)
class DetectorEvaluation(Evaluation):
    map: float  # over all classes, as in Darknet: one without true boxes counts as 0
    best_f1: float
    best_f1_thresh: float
    classes: list[ClassScore] = field(repr=False)
    scoring: Scoring = field(repr=False)
    detections: int = field(repr=False)
    summed_iou: float = field(repr=False)
    loss: float = field(repr=False)
    hits: list[np.ndarray] = field(repr=False, compare=False)  # of each class's detections, best first
    coco_by_overlap: list[float] = field(repr=False)  # at each of COCO_OVERLAPS, if it was asked for

    @property
    def map_of_classes_with_truths(self) -> float | None:
        present = [row.ap for row in self.classes if row.truths]
        return float(np.mean(present)) if present else None

    @property
    def coco_ap(self) -> float | None:
        """AP50:95."""
        return float(np.mean(self.coco_by_overlap)) if self.coco_by_overlap else None

    @property
    def score(self) -> float:
        return self.map

    def figures(self) -> dict[str, Any]:
        return {
            "map": self.map,
            "map_of_classes_with_truths": self.map_of_classes_with_truths,
            **({"coco_ap": self.coco_ap} if self.coco_by_overlap else {}),
            "iou_thresh": self.scoring.iou_thresh,
            "thresh": self.scoring.thresh,
            "best_f1": self.best_f1,
            "best_f1_thresh": self.best_f1_thresh,
            "classes": [row._asdict() for row in self.classes],
        }

    def log_figures(self) -> dict[str, float]:
        return {"validation_loss": self.loss, "map": self.map}

    def counts_lines(self) -> list[str]:
        right, wrong, truths = (sum(getattr(row, key) for row in self.classes) for key in ("tp", "fp", "truths"))
        precision, recall, thresh = right / max(right + wrong, 1), right / max(truths, 1), self.scoring.thresh
        return [
            f" for conf_thresh = {thresh:1.2f}, precision = {precision:1.2f}, recall = {recall:1.2f}, "
            f"F1-score = {2 * precision * recall / (precision + recall or 1):1.2f} ",
            f" for conf_thresh = {thresh:0.2f}, TP = {right}, FP = {wrong}, FN = {truths - right}, "
            f"average IoU = {100 * self.summed_iou / max(right + wrong, 1):2.2f} % ",
        ]

    def report(self) -> str:
        points, iou_thresh = self.scoring.points, self.scoring.iou_thresh
        method = f"{points} Recall-points" if points else "Area-Under-Curve for each unique Recall"
        truths = sum(row.truths for row in self.classes)
        lines = [
            f" detections_count = {self.detections}, unique_truth_count = {truths}  ",
            *(
                f"class_id = {row.class_id}, name = {row.name}, ap = {100 * row.ap:2.2f}%   \t "
                f"(TP = {row.tp}, FP = {row.fp}) "
                for row in self.classes
            ),
            "",
            *self.counts_lines(),
            f"\n IoU threshold = {100 * iou_thresh:2.0f} %, used {method} ",
            f" mean average precision (mAP@{iou_thresh:0.2f}) = {self.map:f}, or {100 * self.map:2.2f} % ",
            f" best F1-score = {self.best_f1:1.2f}, at --thresh {self.best_f1_thresh:0.3f}",
        ]
        if absent := [row.name for row in self.classes if not row.truths]:
            lines.append(f"\n {len(absent)} classes have no true boxes, and count as 0 above: {', '.join(absent)}")
        if absent and truths:
            present = len(self.classes) - len(absent)
            lines.append(f" mean over the {present} classes with true boxes = {self.map_of_classes_with_truths:f}")
        if coco := self.coco_by_overlap:
            lines.append(f" COCO AP50:95 = {self.coco_ap:f}, AP50 = {coco[0]:f}, AP75 = {coco[5]:f}")
        return "\n".join(lines)

    def training_line(self) -> str:
        return f"{self.counts_lines()[0]}\n mean_average_precision (mAP@{self.scoring.iou_thresh:0.2f}) = {self.map:f} "

    def chart(self) -> bytes:
        from darknet_py.tasks.detect.charts import precision_recall_chart

        rows = zip(self.classes, self.hits, strict=True)
        return precision_recall_chart([(row.name, row.ap, hits, row.truths) for row, hits in rows if row.truths])


def average_precision(hits: np.ndarray, truths: int, points: int) -> float:
    """`hits` says of each detection, best first, whether it is a true positive."""
    if not (truths and len(hits)):
        return 0.0
    found = hits.cumsum()
    best_from_here = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    if not points:
        return float(best_from_here[hits].sum() / truths)
    return float(np.append(best_from_here, 0)[np.searchsorted(found / truths, np.linspace(0, 1, points))].mean())


def _overlaps(boxes: np.ndarray, labels: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """[detection][truth, and one more of zeros], counting only truths of the detection's class."""
    overlaps = np.zeros((len(boxes), len(truth) + 1))
    rows, columns = np.nonzero(labels[:, None] == truth[:, 0])
    overlaps[rows, columns] = iou(boxes[rows].T.astype(np.float64), truth[columns, 1:].T.astype(np.float64))
    return overlaps


def _coco_hits(overlaps: np.ndarray) -> np.ndarray:
    """[detection][IoU threshold]. Unlike in Darknet, a detection whose best truth is taken may have the next."""
    hits, taken = (np.zeros((count, len(COCO_OVERLAPS)), bool) for count in overlaps.shape)
    for row in np.flatnonzero(overlaps.max(1) >= COCO_OVERLAPS[0]):
        free = np.where(taken, 0, overlaps[row, :, None])
        hits[row] = free.max(0) >= COCO_OVERLAPS
        taken[free.argmax(0), np.arange(len(COCO_OVERLAPS))] |= hits[row]
    return hits


def match(rows: np.ndarray, truth: np.ndarray, scoring: Scoring, difficult: np.ndarray | None = None) -> Matches:
    """`rows` are one image's boxes with their scores. A `difficult` box excuses a detection that has no truth."""
    row, labels = np.nonzero(rows[:, 5:])
    order = np.argsort(-rows[row, 5 + labels], kind="stable")
    boxes, scores, labels = rows[row[order], :4], rows[row, 5 + labels][order], labels[order].astype(np.int32)
    overlaps = _overlaps(boxes, labels, truth)
    best, hits = overlaps.max(1), np.zeros(len(boxes), bool)
    counted = best > scoring.iou_thresh
    tied = np.flatnonzero(counted)
    hits[tied[np.unique(overlaps[tied].argmax(1), return_index=True)[1]]] = True
    counted |= difficult is None or _overlaps(boxes, labels, difficult).max(1) <= scoring.iou_thresh
    ranks = np.zeros(len(boxes), np.int32)
    for label in np.unique(labels) if scoring.coco else ():
        ranks[labels == label] = np.arange((labels == label).sum())
    coco = _coco_hits(overlaps) if scoring.coco else np.zeros((len(boxes), 0), bool)
    return Matches._make([*(array[counted] for array in (labels, scores, hits, best, ranks, coco, boxes)), 0.0])


def evaluate(
    images: Sequence[Matches], truths: Sequence[np.ndarray], names: Sequence[str], scoring: Scoring
) -> DetectorEvaluation:
    *columns, _, costs = zip(*images, strict=True)
    labels, scores, hits, overlaps, ranks, coco = map(np.concatenate, columns)
    counts = np.bincount(np.concatenate(truths)[:, 0].astype(int), minlength=len(names)).tolist()
    order = np.lexsort((-scores, labels))
    by_class = np.split(order, np.searchsorted(labels[order], range(1, len(names))))
    right, wrong = hits & (scores > scoring.thresh), ~hits & (scores > scoring.thresh)
    classes = [
        ClassScore(
            class_id=k,
            name=names[k],
            ap=average_precision(hits[own], counts[k], scoring.points),
            truths=counts[k],
            tp=int(right[own].sum()),
            fp=int(wrong[own].sum()),
        )
        for k, own in enumerate(by_class)
    ]
    coco_aps = [
        [average_precision(column, count, 101) for column in coco[own[ranks[own] < COCO_DETECTIONS]].T]
        for own, count in zip(by_class, counts, strict=True)
        if count
    ]
    best_f1, best_f1_thresh = _best_f1(scores, hits, sum(counts))
    return DetectorEvaluation(
        images=len(images),
        map=float(np.mean([row.ap for row in classes])),
        best_f1=best_f1,
        best_f1_thresh=best_f1_thresh,
        classes=classes,
        scoring=scoring,
        detections=len(scores),
        summed_iou=float(overlaps[right].sum()),
        loss=float(np.mean(costs)),
        hits=[hits[own] for own in by_class],
        coco_by_overlap=np.mean(coco_aps, 0).tolist() if coco_aps else [],
    )


def _best_f1(scores: np.ndarray, hits: np.ndarray, truths: int) -> tuple[float, float]:
    """Among thresholds in thousandths, which can be typed."""
    thresholds = np.arange(round(1000 * MAP_THRESH), 1000) / 1000
    found, right = (len(s) - np.searchsorted(np.sort(s), thresholds, "right") for s in (scores, scores[hits]))
    f1 = 2 * right / np.maximum(found + truths, 1)
    best = np.flatnonzero(f1 == f1.max())
    return float(f1.max()), float(thresholds[best[len(best) // 2]])
