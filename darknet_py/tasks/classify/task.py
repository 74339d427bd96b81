"""A network that gives each image one class."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Size
from darknet_py.datasets.sample import garment_examples
from darknet_py.datasets.source import Listing, Source
from darknet_py.formulas.losses import LOSSES
from darknet_py.formulas.maths import Real
from darknet_py.layers.layer import Layer
from darknet_py.support.errors import remark
from darknet_py.tasks.classify.augmentation import classifier_example
from darknet_py.tasks.classify.examples import ClassReader
from darknet_py.tasks.classify.metrics import ClassifierEvaluation, Verdict
from darknet_py.tasks.inference import Inferred
from darknet_py.tasks.task import Scoring, Task


class Prediction(NamedTuple):
    class_id: int
    name: str
    probability: float


class Classify(Task):
    name, plain_fit, scoring_fields, has_class_folders = "classify", "centre_crop", ("top",), True

    @property
    def result_layers(self) -> list[Layer]:
        return [self.model.last]

    def results(self, outputs: Sequence[Real]) -> dict[str, Real]:
        return {"probabilities": np.reshape(outputs[0], (-1, self.model.classes))}

    def probabilities(self, inferred: Inferred) -> np.ndarray:
        return inferred.outputs[0].transpose(2, 0, 1).ravel()

    def likeliest(self, inferred: Inferred, top: int) -> list[Prediction]:
        """Outputs beyond the named classes are left out."""
        named = self.probabilities(inferred)[: len(self.names) or None]
        order = np.argsort(-named, kind="stable")[:top].tolist()
        return [Prediction(k, self.name_of(k), float(named[k])) for k in order]

    def reader(self, listing: Listing, source: Source) -> ClassReader:
        return ClassReader(listing, self.settings.channels, source.labels)

    def sample(self, split: str) -> Examples:
        return garment_examples(split, self.settings.channels)

    def class_faults(self, source: Source) -> Iterator[str]:
        cfg, outputs, count, data = self.model.cfg.path, self.model.classes, len(source.labels), source.data
        names = "the embedded sample" if source.is_sample else source.names_file or "the data folder"
        if data and not count:
            raise data.fault("labels", "missing. Name a file with one class on each line.")
        if count > outputs:
            yield f"{names} has {count} classes, but {cfg} has {outputs} outputs. Raise its last filters."
        elif count < outputs:
            remark(f"{cfg} has {outputs} outputs, and {names} has {count} classes: the rest stay unused.")
        if 0 < len(source.names) < count:
            yield f"{names} has {len(source.names)} names for {count} labels. Give each class a name."
        for label, times in Counter(source.labels).items():
            if times > 1:
                yield f"{data.file('labels', 'names') if data else names}: {label!r} is listed twice. Rename one."
        yield from super().class_faults(source)

    def enough_pixels(self) -> Size:
        a = self.settings.augmentation
        side = math.ceil(max(a.min_crop, a.max_crop) * max(a.aspect, 1 / a.aspect))
        return side, side

    def augment(
        self, examples: Examples, index: int, chance: Random, size: Size, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return classifier_example(examples, index, self.settings.augmentation, chance, *size, self.model.classes)

    def picture(self, image: np.ndarray, truth: np.ndarray) -> np.ndarray:
        from darknet_py.tasks.drawing import draw_boxes

        return draw_boxes(image, [(label := int(truth.argmax()), self.name_of(label), (0.5, 0.5, 1, 1))])

    def measure(self, examples: Examples, scoring: Scoring, difficult: Examples | None = None) -> Iterator[Verdict]:
        last = self.model.layers[-1]
        rule = LOSSES[last.section.text("type", "sse") if last.kind == "cost" else "cross_entropy"]
        for row, label in zip(map(self.probabilities, self.infer_examples(examples)), examples.truth, strict=True):
            named = row[: len(self.names) or None]
            cost = rule.cost(row, np.eye(1, len(row), label)[0]).sum()
            rank = (named > named[label]).sum() + (named[:label] == named[label]).sum()
            yield Verdict(label, int(named.argmax()), int(rank), float(cost), float(named.max()), float(named[label]))

    def summarize(self, measures: Sequence[Verdict], examples: Examples, scoring: Scoring) -> ClassifierEvaluation:
        names = self.names or [str(k) for k in range(self.model.classes)]
        return ClassifierEvaluation(len(measures), scoring.top, names, measures)
