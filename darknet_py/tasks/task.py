"""What every task offers, and what they all do alike."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, ClassVar, NamedTuple

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Size
from darknet_py.datasets.shelf import Shelf
from darknet_py.datasets.source import Listing, Source, open_source, read_listing
from darknet_py.datasets.survey import Reader, survey
from darknet_py.engine.core import Engine
from darknet_py.formulas.maths import Real
from darknet_py.layers.layer import Layer
from darknet_py.support.errors import DarknetError, remark
from darknet_py.tasks import resizing
from darknet_py.tasks.inference import Image, Inferred, OnError, stream

FITS = {"stretch": resizing.stretch, "centre_crop": resizing.centre_crop, "letterbox": resizing.letterbox}


class Scoring(NamedTuple):
    """How results are scored. Each task reads its own fields."""

    top: int = 1
    thresh: float = 0.25  # for a detector's counts; AP does not depend on it
    iou_thresh: float = 0.5
    points: int = 0  # of recall; 0 for the area under the curve
    coco: bool = False
    with_loss: bool = False


@dataclass(frozen=True)
class Evaluation(ABC):
    """How well a network does on some examples."""

    images: int

    @property
    @abstractmethod
    def score(self) -> float:
        """Higher is better."""

    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """All of them, as JSON holds them."""

    @abstractmethod
    def log_figures(self) -> dict[str, float]:
        """Those that a run's log holds."""

    @abstractmethod
    def report(self) -> str:
        """What `darknet-py test` prints."""

    @abstractmethod
    def training_line(self) -> str:
        """What a run prints after it validates."""

    def chart(self) -> bytes:
        """A PNG file, if the task `draws_charts`."""
        raise NotImplementedError


class Task(ABC):
    name: ClassVar[str]  # of its command
    plain_fit: ClassVar[str]  # one of FITS, unless the cfg has letter_box=1
    scoring_fields: ClassVar[tuple[str, ...]]  # of Scoring, that mean something for it
    image_channels: ClassVar[tuple[int, int]] = (1, 3)  # grey, and RGB
    has_class_folders: ClassVar[bool] = False
    draws_charts: ClassVar[bool] = True

    def __init__(self, engine: Engine, names: Sequence[str] = ()) -> None:
        self.engine, self.model, self.settings, self.names = engine, engine.model, engine.settings, list(names)

    def name_of(self, class_id: int) -> str:
        return self.names[class_id] if class_id < len(self.names) else str(class_id)

    # Inference.

    @property
    def size(self) -> Size:
        return self.settings.width, self.settings.height

    @property
    def fit(self) -> str:
        """How a picture is brought to the network's size, in every command and in the export."""
        return "letterbox" if self.settings.letter_box else self.plain_fit

    @property
    @abstractmethod
    def result_layers(self) -> list[Layer]: ...

    @abstractmethod
    def results(self, outputs: Sequence[Real]) -> dict[str, Real]:
        """The exported model's outputs, from the result layers' NCHW outputs: arrays, or the exporter's stand-ins."""

    def metadata(self) -> dict[str, str]:
        """What else a user of the exported model needs."""
        return {}

    def require_pictures(self) -> None:
        if self.settings.channels not in self.image_channels:
            grey, colour = self.image_channels
            raise self.model.cfg.net.fault("channels", f"must be {grey} (grey) or {colour} (RGB) to read image files.")

    def infer(
        self,
        images: Iterable[Image],
        hold_pixels: bool = False,
        on_error: OnError | None = None,
        shelf: Shelf | None = None,
        thresh: float | None = None,
    ) -> Iterator[Inferred]:
        self.require_pictures()
        layers = [layer.index for layer in self.result_layers]
        return stream(self.engine, images, FITS[self.fit], layers, hold_pixels, on_error, shelf, thresh)

    def infer_examples(self, examples: Examples, thresh: float | None = None) -> Iterator[Inferred]:
        """Files go by name, so that they are decoded ahead."""
        images = (path if examples.on_disk else examples.load(index) for index, path in enumerate(examples.paths))
        return self.infer(images, shelf=examples.shelf if examples.on_disk else None, thresh=thresh)

    # Examples.

    @abstractmethod
    def reader(self, listing: Listing, source: Source) -> Reader: ...

    @abstractmethod
    def sample(self, split: str) -> Examples:
        """Of the embedded sample."""

    def class_faults(self, source: Source) -> Iterator[str]:
        """Where the network and the data disagree."""
        count = len(source.labels) or self.model.classes
        if source.data and source.data.integer("classes", count) != count:
            owner = source.names_file if source.labels else self.model.cfg.path
            yield source.data.describe("classes", f"{owner} has {count}. Make the two agree.")

    def unseen_classes(self, examples: Examples, source: Source) -> list[str]:
        names = source.names or [str(k) for k in range(self.model.classes)]
        return [name for name, count in zip(names, examples.class_counts(len(names)), strict=False) if not count]

    def doubts(self, examples: Mapping[str, Examples]) -> Iterator[str]:
        """What is dirty in data that can be trained on. Each is a sentence with an example and a remedy."""
        if "valid" in examples and len((train := examples["train"]).digests):
            shared, there, here = np.intersect1d(train.digests, examples["valid"].digests, return_indices=True)
            if len(shared):
                pair = f"{examples['valid'].paths[here[0]]} and {train.paths[there[0]]}"
                yield (
                    f"{len(shared)} validation images are identical to training images, such as {pair}. "
                    "Scores will flatter: take them out of the valid list."
                )

    def open_source(self, data: Path | None, trained_names: Sequence[str] = ()) -> Source:
        return open_source(data, self.has_class_folders, trained_names)

    def open_examples(
        self,
        source: Source,
        splits: Mapping[str, Path | None],
        decode: bool,
        faults: list[str],
        optional: Collection[str] = (),
    ) -> dict[str, Examples]:
        """The examples of each split, from the list given or else the source's own. Adds what is wrong to `faults`.

        An `optional` split will not be read again, so what is wrong with it is only remarked on.
        """
        self.require_pictures()
        faults += self.class_faults(source)
        found = {}
        for split, path in splits.items():
            own: list[str] = []
            try:
                if source.is_sample and not path:
                    found[split] = self.sample(split)
                else:
                    listing = read_listing(path) if path else source.listing(split)
                    found[split] = survey(self.reader(listing, source), decode, own)
            except DarknetError as error:
                own.append(str(error))
            if split not in optional:
                faults += own
            elif own and not faults:
                found.pop(split, None)
                remark(f"The {split} list, which this run does not use, has {len(own)} faults. The first: {own[0]}")
        if "train" in found and not faults:
            self._remark_on_coverage(found, source)
        return found

    def _remark_on_coverage(self, found: Mapping[str, Examples], source: Source) -> None:
        if "valid" in found:
            names = {os.path.basename(path) for path in found["valid"].paths}
            trained = {os.path.abspath(path) for path in found["train"].paths if path.rpartition(os.sep)[2] in names}
            if both := trained and [path for path in found["valid"].paths if os.path.abspath(path) in trained]:
                some = f"{len(both)} images, such as {both[0]},"
                remark(f"{some} are in both the train and valid lists. Scores will flatter.")
        if unseen := self.unseen_classes(found["train"], source):
            remark(f"No training example has these classes: {', '.join(unseen[:10])}{', ...' * (len(unseen) > 10)}.")

    # Training.

    def input_size(self, seed: int, iteration: int) -> Size:
        """After `iteration` iterations. The first is the largest."""
        return self.size

    def enough_pixels(self) -> Size | None:
        """The size beyond which `augment` makes no use of a photo's detail, if there is one."""
        return None

    def other_sizes(self) -> list[Size]:
        """Those that `input_size` can give, if it varies."""
        return []

    @abstractmethod
    def augment(
        self, examples: Examples, index: int, chance: Random, size: Size, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """An image as bytes, and its truth as the loss takes it."""

    @abstractmethod
    def picture(self, image: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Of what `augment` gives."""

    # Metrics.

    def scoring(self, asked: Mapping[str, Any]) -> Scoring:
        """From its fields, of which None leaves the default. One that means nothing here is refused."""
        given = {name: value for name, value in asked.items() if value is not None and value is not False}
        if idle := [name for name in given if name not in self.scoring_fields]:
            option = f"--{idle[0].replace('_', '-')}"
            raise DarknetError(
                f"{option} means nothing for {self.model.cfg.path}, which is for `{self.name}`. Leave it out."
            )
        return Scoring(**given)

    @abstractmethod
    def measure(self, examples: Examples, scoring: Scoring, difficult: Examples | None = None) -> Iterator[Any]:
        """Something small for each example. Ranks share this work."""

    @abstractmethod
    def summarize(self, measures: Sequence[Any], examples: Examples, scoring: Scoring) -> Evaluation: ...
