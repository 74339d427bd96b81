"""`test` and `detector valid`: a network against its validation images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from darknet_py.datasets.examples import Examples
from darknet_py.formats.results import claim_json, write_json
from darknet_py.projects.refreshing import refresh
from darknet_py.published.fetching import is_published
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, raise_all, remark
from darknet_py.support.outputs import Outputs, is_signed, starts_like
from darknet_py.support.progress import with_bar
from darknet_py.tasks.detect import submissions
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.task import Evaluation, Task

PAGE, ERRORS = "index.html", "report.json"  # in a report's folder


class Request(NamedTuple):
    data: Path | None
    images: Path | None
    scoring: Mapping[str, Any]  # fields of Scoring, or None
    out: Path | None
    plot: Path | None
    report: Path | None = None


def evaluate(task: Task, outputs: Outputs, request: Request) -> Evaluation:
    data, listed, asked, out, plot, report = request
    scoring = task.scoring(asked)
    if (plot or report) and not task.draws_charts:
        raise DarknetError(
            f"--{'plot' if plot else 'report'} is for classifiers and detectors. `darknet-py flow` draws a flow."
        )
    if plot and plot.suffix.lower() != ".png":
        raise DarknetError(f"{plot}: the plot's name must end in .png.")
    refresh(data, for_training=False)
    source, faults = task.open_source(data, task.names), list[str]()
    if is_published(task.model.cfg.path) and 0 < len(source.labels) != task.model.classes:
        counts = f"knows {task.model.classes} classes, and the data has {len(source.labels)}"
        raise DarknetError(f"{task.model.cfg.path.stem} {counts}. `darknet-py new` fits it to other classes.")
    task = type(task)(task.engine, source.names or task.names)
    if source.is_sample:
        remark("No --data given: using the embedded sample's " + ("classes." if listed else "test images."))
    elif not (listed or source.has("valid")) and source.has("train"):
        remark(f"{data} has no validation images, so its training images are scored.")
        listed = source.location("train")
    splits = {"valid": listed} | ({"difficult": None} if source.data and "difficult" in source.data else {})
    found = task.open_examples(source, splits, False, faults)
    raise_all(faults)
    examples = found["valid"]
    if source.data and len(found.get("difficult", examples)) != len(examples):
        raise source.data.fault("difficult", "must list as many images as the validation list, in the same order.")

    outputs.protect([*source.files, *examples.paths, *filter(None, [listed])])
    claim_json(outputs, out)
    if plot:
        outputs.claim(plot, is_signed)
    if report:
        outputs.claim(report / PAGE, is_signed)
        outputs.claim(report / ERRORS, starts_like(rb'{"report": '))
    outputs.make_room()
    if asked["top"] is None:
        scoring = scoring._replace(top=source.integer("top", min(5, len(source.labels))))
    measures = list(with_bar(task.measure(examples, scoring, found.get("difficult")), len(examples)))
    evaluation = task.summarize(measures, examples, scoring)
    if plot:
        storage.write_atomically(plot, [evaluation.chart()])
    if out:
        write_json(out, {"task": task.name, "images": evaluation.images, **evaluation.figures()})
    if report:
        _write_report(
            report, evaluation, measures, examples, f"{task.model.cfg.path} on {listed or data or 'the sample'}"
        )
    return evaluation


def _write_report(folder: Path, evaluation: Any, measures: list[Any], examples: Examples, title: str) -> None:
    from darknet_py.reports.page import Report

    report = Report(evaluation, measures, examples)
    storage.write_atomically(folder / ERRORS, report.json_lines())
    storage.write_atomically(folder / PAGE, [report.page(title)])
    remark(f"Wrote the report. Open {folder / PAGE}")


def write_submission(task: Detect, outputs: Outputs, data: Path, name: str | None) -> list[Path]:
    refresh(data, for_training=False)
    source = task.open_source(data, task.names)
    return submissions.write(Detect(task.engine, source.names or task.names), outputs, source, name)
