"""A report's two files: a page with the worst of the mistakes, and JSON with all of them."""

import base64
import heapq
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jinja2
import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.formats.images import encode_image
from darknet_py.reports import mistakes
from darknet_py.reports.charts import threshold_chart
from darknet_py.reports.mistakes import DOUBTFUL, KINDS, NOTHING, Finding, Mark
from darknet_py.support.outputs import SIGNATURE
from darknet_py.tasks.classify.metrics import ClassifierEvaluation
from darknet_py.tasks.detect.metrics import DetectorEvaluation

# The page's size does not grow with the data.
WORST_IMAGES, DOUBTS_OF_A_KIND, MOST_CLASSES, MOST_CONFUSED, MOST_BOXES = 18, 24, 300, 25, 300
IMAGE_SIDE, CROP_SIDE = 640, 220
DOUBTS = {
    "wrong class": "May have the wrong class",
    "loose": "May be in the wrong place, or of the wrong size",
    "missed": "May mark nothing",
    "spurious": "May lack a label",
}


class Card(NamedTuple):
    path: str
    picture: str  # a data address
    size: tuple[int, int]
    shapes: list[dict[str, Any]]
    findings: list[Finding]


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _across_classes(doubts: list[tuple[int, Finding]]) -> list[tuple[int, Finding]]:
    """The first of each class, then the second, so that one badly labelled class does not hide the others."""
    turns = defaultdict[int, Iterator[int]](itertools.count)
    return sorted(doubts, key=lambda pair: next(turns[(pair[1].truth or pair[1].prediction or Mark(NOTHING)).class_id]))


class Report:
    def __init__(
        self, evaluation: ClassifierEvaluation | DetectorEvaluation, measures: Sequence[Any], examples: Examples
    ) -> None:
        self._evaluation, self._examples = evaluation, examples
        self._classes = evaluation.figures()["classes"]
        self._names = [row["name"] for row in self._classes]
        if isinstance(evaluation, DetectorEvaluation):
            self._findings = mistakes.of_detector(measures, examples.truth, evaluation)
            scores, right = (np.concatenate([getattr(m, key) for m in measures]) for key in ("scores", "hits"))
            self._charts = [evaluation.chart(), threshold_chart(scores, right, sum(map(len, examples.truth)), True)]
        else:
            self._findings = mistakes.of_classifier(measures)
            scores, ranks = np.transpose([(verdict.confidence, verdict.rank) for verdict in measures])
            self._charts = [threshold_chart(scores, ranks == 0, len(measures), False)]
        self._errors = [[finding for finding in image if finding.kind != "right"] for image in self._findings]
        self._counts = Counter(finding.kind for image in self._findings for finding in image)
        doubts = (
            (index, error) for index, image in enumerate(self._errors) for error in image if error.doubt >= DOUBTFUL
        )
        self._doubts = sorted(doubts, key=lambda pair: (-pair[1].doubt, -(pair[1].prediction or Mark(NOTHING)).score))

    def json_lines(self) -> Iterator[bytes]:
        """One object, with a line for each image that has an error."""

        def mark(own: Mark | None, predicted: bool) -> dict[str, Any] | None:
            box = {"box": [round(x, 4) for x in own.box]} if own and own.box else {}
            score = {"score": round(own.score, 4)} if own and predicted else {}
            return own and {"class_id": own.class_id, "name": self._names[own.class_id], **box, **score}

        def entry(error: Finding) -> dict[str, Any]:
            marks = {"truth": mark(error.truth, False), "prediction": mark(error.prediction, True)}
            return {
                "kind": error.kind,
                **marks,
                "doubt": round(float(error.doubt), 3),
                "suspect": bool(error.doubt >= DOUBTFUL),
            }

        counts = {kind: self._counts[kind] for kind in ("right", *KINDS)}
        head = {"report": 1, "images": self._evaluation.images, "counts": counts, **self._evaluation.figures()}
        yield json.dumps(head)[:-1].encode() + b', "errors": ['
        faulty = (pair for pair in zip(self._examples.paths, self._errors, strict=True) if pair[1])
        for index, (path, errors) in enumerate(faulty):
            yield (b",\n" if index else b"\n") + json.dumps(
                {"image": path, "errors": list(map(entry, errors))}
            ).encode()
        yield b"\n]}\n"

    def _card(self, index: int, findings: list[Finding], close_up: bool = False) -> Card:
        pixels = self._examples.load(index)
        whole, marks = (
            np.array(pixels.shape[1::-1]),
            [m for f in findings for m in (f.truth, f.prediction) if m and m.box],
        )
        low, high = np.zeros(2, int), whole
        if close_up and marks:
            boxes = np.array([own.box for own in marks]).reshape(-1, 2, 2) * whole
            centre, reach = boxes[:, 0].mean(0), max(boxes[:, 1].max(), 16)
            low = (centre - reach).clip(0, whole - 1).astype(int)
            high = np.maximum((centre + reach).clip(0, whole).astype(int), low + 1)
        factor = (CROP_SIDE if close_up or not marks else IMAGE_SIDE) / max(high - low)
        width, height = np.maximum((high - low) * factor, 1).round().astype(int).tolist()
        small = cv2.resize(pixels[low[1] : high[1], low[0] : high[0]], (width, height), interpolation=cv2.INTER_AREA)
        shapes = []
        for finding in sorted(findings, key=lambda finding: finding.kind != "right")[-MOST_BOXES:]:
            for side, own in (("truth", finding.truth), ("prediction", finding.prediction)):
                if own and own.box:
                    size = np.multiply(own.box[2:], whole) * factor
                    corner = (np.multiply(own.box[:2], whole) - low) * factor - size / 2
                    x, y, w, h = np.round([*corner, *size]).tolist()
                    shapes.append({"kind": finding.kind, "side": side, "mark": own, "x": x, "y": y, "w": w, "h": h})
        picture = _address(encode_image(Path("a.jpg"), np.atleast_3d(small)), "jpeg")
        return Card(self._examples.paths[index], picture, (width, height), shapes, findings)

    def _matrix(self) -> tuple[list[int], Counter[tuple[int, int]], Counter[int]]:
        pairs, wrong, totals = mistakes.confusion(self._findings), Counter[int](), Counter[int]()
        for (true, said), count in pairs.items():
            totals[true] += count
            wrong.update({true: count, said: count} if true != said else {true: 0})
        shown = sorted([own for own, _ in wrong.most_common() if own != NOTHING][:MOST_CONFUSED])
        return shown + [NOTHING] * isinstance(self._evaluation, DetectorEvaluation), pairs, totals

    def page(self, title: str) -> bytes:
        def badness(index: int) -> tuple[float, float]:
            return len(self._errors[index]), sum(e.prediction.score if e.prediction else 1 for e in self._errors[index])

        def merit(row: dict[str, Any]) -> float:
            return (
                (row.get("ap") or row.get("right", 0) / max(row.get("images", 0), 1))
                if row.get("truths") or row.get("images")
                else 2
            )

        worst = heapq.nlargest(WORST_IMAGES, (index for index, errors in enumerate(self._errors) if errors), badness)
        doubts = {title: [pair for pair in self._doubts if pair[1].kind == kind] for kind, title in DOUBTS.items()}
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
        )
        text = environment.get_template("page.html").render(
            title=title,
            evaluation=self._evaluation,
            detects=isinstance(self._evaluation, DetectorEvaluation),
            names=[*self._names, "nothing"],
            kinds=KINDS,
            counts=self._counts,
            classes=sorted(self._classes, key=merit)[:MOST_CLASSES],
            charts=[_address(chart, "png") for chart in self._charts],
            matrix=self._matrix(),
            worst=[self._card(index, self._findings[index]) for index in worst],
            doubts=[
                (
                    name,
                    len(pairs),
                    [self._card(index, [error], True) for index, error in _across_classes(pairs)[:DOUBTS_OF_A_KIND]],
                )
                for name, pairs in doubts.items()
                if pairs
            ],
        )
        return text.encode("utf-8", "backslashreplace") + b"<!-- " + SIGNATURE + b" -->\n"
