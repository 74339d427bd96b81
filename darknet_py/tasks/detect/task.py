"""A network that finds boxes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from darknet_py.datasets.colour import random_factor
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Size
from darknet_py.datasets.sample import scene_examples
from darknet_py.datasets.shelf import Shelf
from darknet_py.datasets.source import Listing, Source
from darknet_py.engine.core import Engine
from darknet_py.formulas.maths import Real
from darknet_py.layers.layer import Layer
from darknet_py.support.errors import remark
from darknet_py.tasks import resizing
from darknet_py.tasks.detect import seams
from darknet_py.tasks.detect.augmentation import DetectorAugmenter
from darknet_py.tasks.detect.doubts import box_doubts
from darknet_py.tasks.detect.examples import BoxReader
from darknet_py.tasks.detect.metrics import MAP_NMS, MAP_THRESH, DetectorEvaluation, Matches, evaluate, match
from darknet_py.tasks.detect.results import Detection
from darknet_py.tasks.detect.selection import Selection
from darknet_py.tasks.detect.suppression import LARGEST_SIZE, suppress, suppress_across_classes
from darknet_py.tasks.detect.tiles import Tile, cut, infer_in_tiles, truth_in
from darknet_py.tasks.inference import Image, Inferred, OnError
from darknet_py.tasks.task import Scoring, Task

RESIZE_PERIOD, LARGEST_AT_END = 10, 100  # iterations, as in Darknet


class Detect(Task):
    name, plain_fit, scoring_fields = "detect", "stretch", ("thresh", "iou_thresh", "points", "coco")

    def __init__(self, engine: Engine, names: Sequence[str] = ()) -> None:
        super().__init__(engine, names)
        self.heads = [layer.head for layer in self.model.heads if layer.head]
        random = self.heads[-1].random
        self._largest_factor = 1.4 if random == 1 else random and max(random, 1 / random)  # 0 without `random`

    @property
    def result_layers(self) -> list[Layer]:
        return self.model.heads

    def results(self, outputs: Sequence[Real]) -> dict[str, Real]:
        parts = [
            head.decode(np.transpose(raw, (0, 2, 3, 1)), layer.y.shape[1:])
            for head, layer, raw in zip(self.heads, self.result_layers, outputs, strict=True)
        ]
        return {name: np.concatenate([getattr(part, name) for part in parts], 1) for name in ("boxes", "scores")}

    def metadata(self) -> dict[str, str]:
        suppression = {"nms_kind": self.heads[-1].nms_kind, "beta_nms": str(self.heads[-1].beta_nms)}
        return suppression | ({"tiles": "1"} if self.settings.tiles else {})

    def infer(
        self,
        images: Iterable[Image],
        hold_pixels: bool = False,
        on_error: OnError | None = None,
        shelf: Shelf | None = None,
        thresh: float | None = None,
    ) -> Iterator[Inferred]:
        infer_whole = super().infer
        if not self.settings.tiles:
            return infer_whole(images, hold_pixels, on_error, shelf, thresh)

        def infer_tiles(picture: np.ndarray) -> list[Tile]:
            parts = list(cut(picture, self.size, self.settings.letter_box))
            results = zip(parts, infer_whole([pixels for _, pixels in parts], thresh=thresh), strict=True)
            if thresh is None:
                return [Tile(window, own.outputs) for (window, _), own in results]
            return [Tile(window, (), self._decoded(own.outputs, thresh)) for (window, _), own in results]

        return infer_in_tiles(images, infer_tiles, hold_pixels, on_error)

    def _decoded(self, outputs: Sequence[Any], thresh: float) -> np.ndarray:
        with np.errstate(over="ignore"):
            rows = np.concatenate([head.candidates(raw, thresh) for head, raw in zip(self.heads, outputs, strict=True)])
        rows[:, :4] = np.clip(rows[:, :4], -LARGEST_SIZE, LARGEST_SIZE)
        return rows

    def candidates(self, inferred: Inferred, thresh: float) -> np.ndarray:
        """Rows of x, y, w, h in fractions of the image, objectness and class scores, before suppression."""
        if self.settings.tiles:
            return seams.merge(
                (window, self._decoded(outputs, thresh) if rows is None else rows)
                for window, outputs, rows in inferred.outputs
            )
        rows = self._decoded(inferred.outputs, thresh)
        if self.settings.letter_box:
            resizing.undo_letterbox(rows, inferred.size, self.size)
        return rows

    def boxes(self, inferred: Inferred, thresh: float, nms: float, nms_in_pixels: bool = False) -> np.ndarray:
        """The candidates that suppression leaves."""
        return self._selected(inferred, Selection(thresh, nms), np.tile(inferred.size, 2) if nms_in_pixels else 1)

    def _selected(self, inferred: Inferred, selection: Selection, unit: np.ndarray | int = 1) -> np.ndarray:
        rows = self.candidates(inferred, selection.thresh)
        rows[:, 5:][:, list(selection.unwanted)] = 0
        rows[:, :4] *= unit
        method = suppress_across_classes if selection.agnostic else suppress
        method(rows, selection.nms, self.heads[-1].nms_kind, self.heads[-1].beta_nms)
        rows[:, :4] /= unit
        return rows[rows[:, 5:].any(1)]

    def detections(self, inferred: Inferred, selection: Selection) -> list[Detection]:
        """The best first."""
        rows = self._selected(inferred, selection)
        found = [
            Detection(k, self.name_of(k), float(rows[row, 5 + k]), *rows[row, :4].tolist()).on_image(inferred.size)
            for row, k in np.argwhere(rows[:, 5:]).tolist()
        ]
        return sorted(found, key=lambda detection: -detection.confidence)

    def shown(self, inferred: Inferred, selection: Selection) -> list[Detection]:
        """As in Darknet, the commands leave out classes whose names start with dont_show."""
        return [found for found in self.detections(inferred, selection) if not found.name.startswith("dont_show")]

    def remark_on_names(self) -> None:
        if self.names and len(self.names) != self.model.classes:
            classes = f"{self.model.cfg.path} has classes={self.model.classes}"
            remark(f"There are {len(self.names)} names, but {classes}. Are they from the right file?")

    def reader(self, listing: Listing, source: Source) -> BoxReader:
        return BoxReader(listing, self.settings.channels, self.model.classes, source.rows)

    def sample(self, split: str) -> Examples:
        return scene_examples(split, self.settings.channels)

    def class_faults(self, source: Source) -> Iterator[str]:
        count, classes = len(source.labels), self.model.classes
        if count and count != classes and not (source.is_sample and count < classes):
            names = "the embedded sample" if source.is_sample else source.names_file
            yield self.model.heads[-1].section.describe("classes", f"{names} has {count} classes. Make the two agree.")
        yield from super().class_faults(source)

    def doubts(self, examples: Mapping[str, Examples]) -> Iterator[str]:
        yield from super().doubts(examples)
        yield from box_doubts(examples.values(), None if self.settings.tiles else self.size, self.settings.letter_box)

    def _scaled_size(self, factor: float) -> Size:
        step = self.settings.augmentation.resize_step
        width, height = (int(factor * side / step + 1.5) * step for side in self.size)
        return self.size if factor < 1 and (width > self.size[0] or height > self.size[1]) else (width, height)

    def enough_pixels(self) -> Size:
        """For the largest input, zoomed in by half of the most that jitter and resize can. Tiles use all."""
        (width, height), head = max([self.size, *self.other_sizes()]), self.heads[-1]
        zoom = max(head.resize, 1) / max(1 - head.jitter, 0.25)
        return (2**31, 2**31) if self.settings.tiles else (round(width * zoom), round(height * zoom))

    def other_sizes(self) -> list[Size]:
        limit = self._largest_factor
        return sorted({self._scaled_size(factor) for factor in np.linspace(1 / limit, limit, 500)}) if limit else []

    def input_size(self, seed: int, iteration: int) -> Size:
        """With `random` it changes, and is largest first and last."""
        if not (limit := self._largest_factor):
            return self.size
        start = iteration - iteration % RESIZE_PERIOD
        largest = start == 0 or start > self.settings.schedule.max_batches - LARGEST_AT_END
        return self._scaled_size(limit if largest else random_factor(Random(f"size {seed} {start}"), limit))

    def augment(
        self, examples: Examples, index: int, chance: Random, size: Size, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return DetectorAugmenter(examples, self.settings, self.heads[-1], chance, *size).example(index, iteration)

    def picture(self, image: np.ndarray, truth: np.ndarray) -> np.ndarray:
        from darknet_py.tasks.drawing import draw_boxes

        return draw_boxes(image, [(int(k), self.name_of(int(k)), box) for k, *box in truth])

    def _cost(self, inferred: Inferred, truth: np.ndarray) -> float:
        if self.settings.tiles:  # of the first level, as in training
            tiles = (tile for tile in inferred.outputs if not tile.window.level)
            return float(np.mean([self._cost_of(tile.outputs, truth_in(tile.window, truth)) for tile in tiles]))
        truth = truth.copy()
        if self.settings.letter_box:
            filled = np.divide(resizing.letterbox_size(*inferred.size, *self.size), self.size)
            truth[:, 1:] = truth[:, 1:] * np.tile(filled, 2) + [*(1 - filled) / 2, 0, 0]
        return self._cost_of(inferred.outputs, truth)

    def _cost_of(self, outputs: Sequence[np.ndarray], truth: np.ndarray) -> float:
        truth, raws = truth[(truth[:, 3:] > 0).all(1)], (raw[None] for raw in outputs)
        losses = (
            head.loss(raw, [truth], self.engine.seen, np.empty_like(raw))
            for head, raw in zip(self.heads, raws, strict=True)
        )
        return float(np.mean([loss.cost for loss in losses]))

    def measure(self, examples: Examples, scoring: Scoring, difficult: Examples | None = None) -> Iterator[Matches]:
        results = self.infer_examples(examples, None if scoring.with_loss else MAP_THRESH)
        for index, (inferred, truth) in enumerate(zip(results, examples.truth, strict=True)):
            excusing = difficult.truth[index] if difficult else None
            matches = match(self.boxes(inferred, MAP_THRESH, MAP_NMS), truth, scoring, excusing)
            yield matches._replace(cost=self._cost(inferred, truth)) if scoring.with_loss else matches

    def summarize(self, measures: Sequence[Matches], examples: Examples, scoring: Scoring) -> DetectorEvaluation:
        return evaluate(measures, examples.truth, list(map(self.name_of, range(self.model.classes))), scoring)
