"""The test command: top-k accuracy, Darknet's mAP report, or the end-point error."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np
from tqdm import tqdm

from darknet_py import storage
from darknet_py.cli.detecting import head_lines
from darknet_py.cli.inputs import check_outputs
from darknet_py.cli.options import Setup
from darknet_py.datasets.checks import open_examples
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.source import Source, open_source
from darknet_py.errors import raise_all, remark
from darknet_py.formats.data import names_beside
from darknet_py.formats.text import resolve
from darknet_py.network import Network
from darknet_py.training import metrics

Item = TypeVar("Item")


def with_bar(items: Iterable[Item], examples: Examples) -> Iterable[Item]:
    return tqdm(items, total=len(examples), unit="image", leave=False, disable=None, delay=0.5)


def open_test(
    setup: Setup, cfg: Path, weights: Path, data: Path | None, listing: Path | None = None
) -> tuple[Network, Source, dict[str, Examples]]:
    """The network, and the examples under "valid" and perhaps "difficult"."""
    setup.load(engine := setup.engine(cfg), weights)
    source = open_source(data, engine.layout.task, names_beside(weights))
    faults = list[str]()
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
    coco: bool, thresh: float, iou_thresh: float, points: int, out: Path | None, plot: Path | None,
) -> None:  # fmt: skip
    if plot and plot.suffix.lower() != ".png":
        raise click.BadParameter("must end in .png.", param_hint="--plot")
    network, source, found = open_test(setup, cfg, weights, data, listing)
    layout, examples = network.engine.layout, found["valid"]
    if plot and layout.task == "flow":
        raise click.BadParameter(
            "is for classifiers and detectors. `darknet-py flow` draws a flow.", param_hint="--plot"
        )
    lists = [resolve(source.data.text(key), source.data.path) for key in source.data.options] if source.data else []
    check_outputs((out, plot), [cfg, weights, data, listing, source.names_file, *lists, *examples.paths])
    if layout.task == "classify":
        top = source.integer("top", 1 if setup.as_darknet else min(5, len(source.labels)))
        figures = _test_classifier(network, examples, top, len(source.labels), setup.as_darknet, plot)
    elif layout.task == "detect":
        options = metrics.MapOptions(thresh, iou_thresh, points, coco)
        candidates = with_bar(metrics.candidates_for_map(network, examples), examples)
        difficult = found["difficult"].truth if "difficult" in found else ()
        report = metrics.score_detections(candidates, examples.truth, layout.classes, options, difficult)
        _report_map(network, report, options)
        figures = _detector_figures(network, report, options, plot)
    else:
        error, motion, pixels = np.sum(list(with_bar(metrics.end_point_errors(network, examples), examples)), 0)
        figures = {"end_point_error": error / max(pixels, 1), "zero_flow_error": motion / max(pixels, 1)}
        baseline = f"a flow of zero gives {figures['zero_flow_error']:f}"
        click.echo(f"end-point error: {figures['end_point_error']:f} pixels over {len(examples)} pairs ({baseline})")
    if out:
        text = json.dumps({"task": layout.task, "images": len(examples), **figures}, ensure_ascii=False, indent=1)
        storage.write_atomically(out, [f"{text}\n".encode(errors="backslashreplace")])


def _test_classifier(
    network: Network, examples: Examples, top: int, classes: int, running: bool, plot: Path | None
) -> dict[str, Any]:
    """Darknet prints the running accuracies after every image. Our own spelling prints the last of those lines."""
    verdicts = metrics.verdicts(network, examples)
    first = 0
    within = 0
    pairs = Counter[tuple[int, int]]()
    for index, verdict in enumerate(verdicts if running and sys.stdout.isatty() else with_bar(verdicts, examples)):
        first, within = first + (verdict.rank == 0), within + (verdict.rank < top)
        pairs[examples.truth[index], verdict.predicted] += 1
        if running or index + 1 == len(examples):
            tqdm.write(f"{index}: top 1: {first / (index + 1):f}, top {top}: {within / (index + 1):f}")
    names = [network.name_of(k) for k in range(classes)]
    counts = examples.class_counts(classes).tolist()
    if plot:
        from darknet_py.training.charts import confusion_chart

        storage.write_atomically(plot, [confusion_chart(names, pairs)])
    return {
        "top1": first / len(examples),
        "k": top,
        "top_k": within / len(examples),
        "classes": [
            {"class_id": k, "name": names[k], "images": counts[k], "right": pairs[k, k]} for k in range(classes)
        ],
        "confusion": [{"true": a, "predicted": b, "images": count} for (a, b), count in sorted(pairs.items())],
    }


def _detector_figures(
    network: Network, report: metrics.MapReport, options: metrics.MapOptions, plot: Path | None
) -> dict[str, Any]:
    present = np.flatnonzero(report.truths).tolist()
    if plot:
        from darknet_py.training.charts import precision_recall_chart

        curves = [(network.name_of(k), report.ap[k], report.hits[k], report.truths[k]) for k in present]
        storage.write_atomically(plot, [precision_recall_chart(curves)])
    columns = {"ap": report.ap, "truths": report.truths, "tp": report.true_positives, "fp": report.false_positives}
    return {
        "map": report.mean_ap,
        "map_of_classes_with_truths": report.ap[present].mean() if present else None,
        **({"coco_ap": report.coco_ap[present].mean()} if report.coco_ap is not None and present else {}),
        "iou_thresh": options.iou_thresh,
        "thresh": options.thresh,
        "best_f1": report.best_f1[0],
        "best_f1_thresh": report.best_f1[1],
        "classes": [
            {"class_id": k, "name": network.name_of(k), **{key: column[k].item() for key, column in columns.items()}}
            for k in range(len(report.ap))
        ],
    }


def _report_map(network: Network, report: metrics.MapReport, options: metrics.MapOptions) -> None:
    right = report.true_positives.sum()
    wrong = report.false_positives.sum()
    truths = report.truths.sum()
    precision = right / max(right + wrong, 1)
    recall = right / max(truths, 1)
    present = report.truths > 0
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
    lines.append(" best F1-score = {:1.2f}, at --thresh {:0.3f}".format(*report.best_f1))
    if not present.all():
        absent = ", ".join(network.name_of(k) for k in np.flatnonzero(~present).tolist())
        lines.append(f"\n {(~present).sum()} classes have no true boxes, and count as 0 above: {absent}")
    if present.any() and not present.all():
        lines.append(f" mean over the {present.sum()} classes with true boxes = {report.ap[present].mean():f}")
    if report.coco_ap is not None and present.any():
        coco = report.coco_ap[present].mean(0)
        lines.append(f" COCO AP50:95 = {coco.mean():f}, AP50 = {coco[0]:f}, AP75 = {coco[5]:f}")
    click.echo("\n".join(lines))
