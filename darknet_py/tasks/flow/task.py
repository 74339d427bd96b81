"""A network that gives the optical flow between two images."""

from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from darknet_py.datasets.colour import recoloured
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Size
from darknet_py.datasets.source import Listing, Source
from darknet_py.formulas.maths import Real
from darknet_py.layers.flow import read_flow_scale
from darknet_py.layers.layer import Layer
from darknet_py.support.errors import DarknetError
from darknet_py.tasks.flow.examples import PairReader
from darknet_py.tasks.flow.metrics import FlowErrors, FlowEvaluation
from darknet_py.tasks.flow.pictures import flow_picture
from darknet_py.tasks.inference import Image, finite, pixels_of
from darknet_py.tasks.resizing import stretch, stretch_floats
from darknet_py.tasks.task import Scoring, Task


class Flow(Task):
    name, plain_fit, scoring_fields, image_channels, draws_charts = "flow", "stretch", (), (2, 6), False

    @property
    def result_layers(self) -> list[Layer]:
        return self.model.flow_losses[-1:]

    def results(self, outputs: Sequence[Real]) -> dict[str, Real]:
        return {"flow": outputs[0] / read_flow_scale(self.result_layers[0].section)}

    def require_pictures(self) -> None:
        super().require_pictures()
        if self.settings.letter_box:
            raise self.model.cfg.net.fault("letter_box", "an optical flow's images are always stretched. Remove it.")

    def predict(self, first: Image, second: Image) -> np.ndarray:
        """[height][width][u, v]: how many pixels each pixel of the first image moves to reach the second."""
        self.require_pictures()
        pair = [pixels_of(image, self.settings.channels // 2) for image in (first, second)]
        if pair[0].shape != pair[1].shape:
            raise DarknetError(f"The two images differ in size: {pair[0].shape[1::-1]} and {pair[1].shape[1::-1]}.")
        x, size = stretch(np.concatenate(pair, -1), *self.size), pair[0].shape[1::-1]
        (flow,) = self.results(finite(self.engine.infer(x[None], [self.result_layers[0].index])))["flow"]
        return np.asarray(stretch_floats(flow, *size) * np.divide(size, self.size), np.float32)

    def reader(self, listing: Listing, source: Source) -> PairReader:
        return PairReader(listing, self.settings.channels)

    def sample(self, split: str) -> Examples:
        raise DarknetError("The embedded sample has no optical flow. Name a .data file with --data.")

    def class_faults(self, source: Source) -> Iterator[str]:
        return iter(())

    def unseen_classes(self, examples: Examples, source: Source) -> list[str]:
        return []

    def augment(
        self, examples: Examples, index: int, chance: Random, size: Size, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]:
        (*pair, flow), options = examples.load(index), self.settings.augmentation
        gains = [size[0] / flow.shape[1], size[1] / flow.shape[0]]
        if gains != [1, 1]:  # with the resize of inference, since a flow depends on fine detail
            pair = [(stretch(image, *size) * 255 + 0.5).astype(np.uint8) for image in pair]
            flow = stretch_floats(flow, *size)
        both = np.concatenate(np.split(recoloured(np.concatenate(pair), options, chance), 2), -1)
        if options.flip and chance.random() < 0.5:
            both, flow, gains[0] = both[:, ::-1], flow[:, ::-1], -gains[0]
        return both, flow * np.array(gains, np.float32)

    def picture(self, image: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.hstack([*map(pixels_of, np.split(image, 2, -1)), flow_picture(truth)])

    def measure(self, examples: Examples, scoring: Scoring, difficult: Examples | None = None) -> Iterator[FlowErrors]:
        for index in range(len(examples)):
            first, second, truth = examples.load(index)
            errors, motions = (np.linalg.norm(flow, axis=-1) for flow in (self.predict(first, second) - truth, truth))
            yield FlowErrors(float(np.nansum(errors)), float(np.nansum(motions)), int(np.isfinite(motions).sum()))

    def summarize(self, measures: Sequence[FlowErrors], examples: Examples, scoring: Scoring) -> FlowEvaluation:
        error, motion, pixels = np.sum(measures, 0).tolist()
        return FlowEvaluation(len(measures), error / max(pixels, 1), motion / max(pixels, 1))
