"""How well a network does on examples: top-k accuracy, average precision, end-point error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.detection.overlap import iou
from darknet_py.formulas.losses import LOSSES
from darknet_py.network import Image, Network
from darknet_py.resizing import letterbox_size
from darknet_py.team import Team

Result = TypeVar("Result")
MAP_THRESH, MAP_NMS = 0.005, 0.45
COCO_OVERLAPS, COCO_DETECTIONS = np.linspace(0.5, 0.95, 10), 100


def _images(examples: Examples) -> Iterator[Image]:
    """Files go by name, so that the network decodes them ahead."""
    return (path if examples.on_disk else examples.load(index) for index, path in enumerate(examples.paths))


class Verdict(NamedTuple):
    predicted: int
    rank: int  # how many classes come before the true one
    cost: float


def verdicts(network: Network, examples: Examples) -> Iterator[Verdict]:
    last = network.engine.layout.layers[-1]
    rule = LOSSES[last.section.text("type", "sse") if last.kind == "cost" else "cross_entropy"]
    for row, label in zip(network.probabilities(_images(examples), letter_box=False), examples.truth, strict=True):
        named = row[: len(network.names) or None]
        cost = rule.cost(row, np.eye(1, len(row), label)[0]).sum()
        rank = (named > named[label]).sum() + (named[:label] == named[label]).sum()
        yield Verdict(int(named.argmax()), int(rank), float(cost))


def end_point_errors(network: Network, examples: Examples) -> Iterator[tuple[float, float, int]]:
    """For each pair: the summed error in pixels, the same for a flow of zero, and the pixels with a known flow."""
    for index in range(len(examples)):
        first, second, truth = examples.load(index)
        errors, motions = (np.linalg.norm(flow, axis=-1) for flow in (network.flow(first, second) - truth, truth))
        yield float(np.nansum(errors)), float(np.nansum(motions)), int(np.isfinite(motions).sum())


def candidates_for_map(network: Network, examples: Examples) -> Iterator[np.ndarray]:
    return (rows for _, rows in network.boxes(_images(examples), MAP_THRESH, MAP_NMS))


class MapOptions(NamedTuple):
    thresh: float = 0.25  # for the counts; AP does not depend on it
    iou_thresh: float = 0.5
    points: int = 0  # of recall; 0 for the area under the curve
    coco: bool = False


class MapReport(NamedTuple):
    """Arrays have an entry for each class."""

    detections: int
    truths: np.ndarray
    ap: np.ndarray
    true_positives: np.ndarray  # among detections above the threshold, like the next two
    false_positives: np.ndarray
    summed_iou: float
    coco_ap: np.ndarray | None  # [class][IoU threshold]
    hits: list[np.ndarray]  # whether each detection, best first, is a true positive
    best_f1: tuple[float, float]  # over all classes, and the threshold that gives it

    @property
    def mean_ap(self) -> float:
        return float(self.ap.mean())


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


def score_detections(
    candidates: Iterable[np.ndarray], truths: Sequence[np.ndarray], classes: int, options: MapOptions,
    difficult: Sequence[np.ndarray] = (),
) -> MapReport:  # fmt: skip
    """Darknet's mAP: a detection is tied to the truth that it overlaps most, and the best one tied to each is right."""
    parts = []
    for image, (rows, truth) in enumerate(zip(candidates, truths, strict=True)):
        row, labels = np.nonzero(rows[:, 5:])
        order = np.argsort(-rows[row, 5 + labels], kind="stable")
        boxes = rows[row[order], :4]
        scores = rows[row, 5 + labels][order]
        labels = labels[order]
        overlaps = _overlaps(boxes, labels, truth)
        best, hits = overlaps.max(1), np.zeros(len(boxes), bool)
        tied = np.flatnonzero(best > options.iou_thresh)
        hits[tied[np.unique(overlaps[tied].argmax(1), return_index=True)[1]]] = True
        counted = np.ones(len(boxes), bool)
        if difficult:
            counted = (best > options.iou_thresh) | (
                _overlaps(boxes, labels, difficult[image]).max(1) <= options.iou_thresh
            )
        rank = np.zeros(len(boxes), np.int32)  # within its class
        for label in np.unique(labels) if options.coco else ():
            rank[labels == label] = np.arange((labels == label).sum())
        coco = _coco_hits(overlaps) if options.coco else np.zeros((len(boxes), 0), bool)
        parts.append([array[counted] for array in (labels, scores, hits, best, rank, coco)])

    labels, scores, hits, best, rank, coco = (np.concatenate(column) for column in zip(*parts, strict=True))
    counts = np.bincount(np.concatenate(truths)[:, 0].astype(int), minlength=classes)
    order = np.lexsort((-scores, labels))
    by_class = list(zip(np.split(order, np.searchsorted(labels[order], range(1, classes))), counts, strict=True))
    ap = np.array([average_precision(hits[ranked], count, options.points) for ranked, count in by_class])
    coco_ap = [
        [average_precision(column, count, 101) for column in coco[ranked[rank[ranked] < COCO_DETECTIONS]].T]
        for ranked, count in by_class
    ]
    right, wrong = hits & (scores > options.thresh), ~hits & (scores > options.thresh)
    true, false = (np.bincount(labels[which], minlength=classes) for which in (right, wrong))
    by_overlap = np.array(coco_ap) if options.coco else None
    curves = [hits[ranked] for ranked, _ in by_class]
    best_f1 = _best_f1(scores, hits, counts.sum())
    return MapReport(len(scores), counts, ap, true, false, float(best[right].sum()), by_overlap, curves, best_f1)


def _best_f1(scores: np.ndarray, hits: np.ndarray, truths: int) -> tuple[float, float]:
    """Among thresholds in thousandths, which can be typed."""
    thresholds = np.arange(round(1000 * MAP_THRESH), 1000) / 1000
    found, right = (len(s) - np.searchsorted(np.sort(s), thresholds, "right") for s in (scores, scores[hits]))
    f1 = 2 * right / np.maximum(found + truths, 1)
    best = np.flatnonzero(f1 == f1.max())
    return float(f1.max()), float(thresholds[best[len(best) // 2]])


def _candidates_and_costs(network: Network, examples: Examples) -> list[tuple[np.ndarray, float]]:
    engine, costs = network.engine, list[float]()
    heads = [layer.head for layer in engine.layout.heads if layer.head]
    size = (engine.settings.width, engine.settings.height)

    def add_cost(pixels: np.ndarray, raws: Sequence[np.ndarray]) -> None:
        truth = examples.truth[len(costs)].copy()
        if engine.settings.letter_box:
            share = np.divide(letterbox_size(pixels.shape[1], pixels.shape[0], *size), size)
            truth[:, 1:] = truth[:, 1:] * np.tile(share, 2) + [*(1 - share) / 2, 0, 0]
        truth = truth[(truth[:, 3:] > 0).all(1)]
        costs.append(
            float(
                np.mean(
                    [
                        head.loss(raw[None], [truth], engine.seen, np.empty_like(raw[None])).cost
                        for head, raw in zip(heads, raws, strict=True)
                    ]
                )
            )
        )

    candidates = [rows for _, rows in network.boxes(_images(examples), MAP_THRESH, MAP_NMS, on_raw=add_cost)]
    return list(zip(candidates, costs, strict=True))


def validate(
    network: Network, examples: Examples, options: MapOptions, team: Team
) -> tuple[float, str, dict[str, float]]:
    """A score for which higher is better, a line that reports it, and the figures for the log."""

    def of_every_image(measure: Callable[[Network, Examples], Iterable[Result]]) -> list[Result]:
        own = list(measure(network, examples.part(team.share(len(examples)))))
        return [result for results in team.gather(own) for result in results]

    layout = network.engine.layout
    if layout.task == "detect":
        candidates, costs = zip(*of_every_image(_candidates_and_costs), strict=True)
        score = score_detections(candidates, examples.truth, layout.classes, options).mean_ap
        line = f" mean_average_precision (mAP@{options.iou_thresh:0.2f}) = {score:f} "
        return score, line, {"validation_loss": float(np.mean(costs)), "map": score}
    if layout.task == "classify":
        score, loss = np.mean([(verdict.rank == 0, verdict.cost) for verdict in of_every_image(verdicts)], 0).tolist()
        return score, f" accuracy top 1 = {score:f} ", {"validation_loss": loss, "top1": score}
    errors, _, pixels = np.sum(of_every_image(end_point_errors), 0).tolist()
    error = errors / max(pixels, 1)
    return -error, f" end-point error = {error:f} ", {"end_point_error": error}
