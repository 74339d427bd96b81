"""The test command: top-k accuracy, Darknet's mAP report, or the end-point error."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import click
import numpy as np
from tqdm import tqdm

from darknet_py.cli.detecting import head_lines
from darknet_py.cli.options import Setup
from darknet_py.datasets.checks import open_examples
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.source import Source, open_source
from darknet_py.errors import raise_all, remark
from darknet_py.network import Network
from darknet_py.training import metrics
from darknet_py.training.checkpoints import names_beside

Item = TypeVar("Item")


def with_bar(items: Iterable[Item], examples: Examples) -> Iterable[Item]:
    return tqdm(items, total=len(examples), unit="image", leave=False, disable=None, delay=0.5)


def open_test(
    setup: Setup, cfg: Path, weights: Path, data: Path | None, listing: Path | None = None
) -> tuple[Network, Source, dict[str, Examples]]:
    """The network, and the examples under "valid" and perhaps "difficult"."""
    setup.load(engine := setup.engine(cfg), weights)
    source, faults = open_source(data, engine.layout.task, names_beside(weights)), list[str]()
    if source.is_sample:
        remark("No --data given: using the embedded sample's " + ("classes." if listing else "test images."))
    elif not (listing or source.has("valid")) and source.has("train"):
        remark(f"{data} has no validation images, so its training images are scored.")
        listing = source.location("train")
    splits = {"valid": listing} | ({"difficult": None} if source.data and "difficult" in source.data else {})
    examples = open_examples(engine, source, splits, False, faults)
    raise_all(faults)
    if len({len(found) for found in examples.values()}) > 1:
        assert source.data
        raise source.data.fault("difficult", "must list as many images as the validation list, in the same order.")
    return Network(engine, source.names), source, examples


def test(
    setup: Setup, cfg: Path, weights: Path, data: Path | None, listing: Path | None,
    coco: bool, thresh: float, iou_thresh: float, points: int,
) -> None:  # fmt: skip
    network, source, found = open_test(setup, cfg, weights, data, listing)
    layout, examples = network.engine.layout, found["valid"]
    if layout.task == "classify":
        top = source.integer("top", 1 if setup.as_darknet else min(5, len(source.labels)))
        _report_accuracy(network, examples, top, running=setup.as_darknet)
    elif layout.task == "detect":
        options = metrics.MapOptions(thresh, iou_thresh, points, coco)
        candidates = with_bar(metrics.candidates_for_map(network, examples), examples)
        difficult = found["difficult"].truth if "difficult" in found else ()
        _report_map(
            network, metrics.score_detections(candidates, examples.truth, layout.classes, options, difficult), options
        )
    else:
        error, motion, pixels = np.sum(list(with_bar(metrics.end_point_errors(network, examples), examples)), 0)
        baseline = f"a flow of zero gives {motion / max(pixels, 1):f}"
        click.echo(f"end-point error: {error / max(pixels, 1):f} pixels over {len(examples)} pairs ({baseline})")


def _report_accuracy(network: Network, examples: Examples, top: int, running: bool) -> None:
    """Darknet prints the running accuracies after every image. Our own spelling prints the last of those lines."""
    ranks, first, within = metrics.class_ranks(network, examples), 0, 0
    for index, rank in enumerate(ranks if running and sys.stdout.isatty() else with_bar(ranks, examples)):
        first, within = first + (rank == 0), within + (rank < top)
        if running or index + 1 == len(examples):
            tqdm.write(f"{index}: top 1: {first / (index + 1):f}, top {top}: {within / (index + 1):f}")


def _report_map(network: Network, report: metrics.MapReport, options: metrics.MapOptions) -> None:
    right, wrong, truths = report.true_positives.sum(), report.false_positives.sum(), report.truths.sum()
    precision, recall, present = right / max(right + wrong, 1), right / max(truths, 1), report.truths > 0
    method = f"{options.points} Recall-points" if options.points else "Area-Under-Curve for each unique Recall"
    lines = [
        *head_lines(network),
        f" detections_count = {report.detections}, unique_truth_count = {truths}  ",
        *(
            f"class_id = {k}, name = {network.name_of(k)}, ap = {100 * ap:2.2f}%   \t "
            f"(TP = {report.true_positives[k]}, FP = {report.false_positives[k]}) "
            for k, ap in enumerate(report.ap)
        ),
        f"\n for conf_thresh = {options.thresh:1.2f}, precision = {precision:1.2f}, recall = {recall:1.2f}, "
        f"F1-score = {2 * precision * recall / (precision + recall or 1):1.2f} ",
        f" for conf_thresh = {options.thresh:0.2f}, TP = {right}, FP = {wrong}, FN = {truths - right}, "
        f"average IoU = {100 * report.summed_iou / max(right + wrong, 1):2.2f} % ",
        f"\n IoU threshold = {100 * options.iou_thresh:2.0f} %, used {method} ",
        f" mean average precision (mAP@{options.iou_thresh:0.2f}) = {report.mean_ap:f}, "
        f"or {100 * report.mean_ap:2.2f} % ",
    ]
    if not present.all():
        absent = ", ".join(network.name_of(k) for k in np.flatnonzero(~present).tolist())
        lines.append(f"\n {(~present).sum()} classes have no true boxes, and count as 0 above: {absent}")
    if present.any() and not present.all():
        lines.append(f" mean over the {present.sum()} classes with true boxes = {report.ap[present].mean():f}")
    if report.coco_ap is not None and present.any():
        coco = report.coco_ap[present].mean(0)
        lines.append(f" COCO AP50:95 = {coco.mean():f}, AP50 = {coco[0]:f}, AP75 = {coco[5]:f}")
    click.echo("\n".join(lines))
