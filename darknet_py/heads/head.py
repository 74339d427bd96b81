"""What every detection head offers.

A head's raw input is NHWC. Truth is an array of rows (class, centre x, centre y, width, height) for each image.
A candidate is a row (centre x, centre y, width, height, objectness, a score for each class).
Positions are fractions of the network's input.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from darknet_py.formulas.activations import logistic
from darknet_py.formulas.maths import Real
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import Sift
from darknet_py.plan.tensor import Shape, Tensor

NMS_KINDS = ("default", "greedynms", "diounms", "cornersnms")


class HeadLoss(NamedTuple):
    cost: float
    report: str  # Darknet's line about this pass


class Slots(NamedTuple):
    """Some of one image's raw input."""

    numbers: np.ndarray  # in the order that the slots lie in
    entries: np.ndarray  # [slot][entry]
    shape: Shape  # of the whole


class Decoded(NamedTuple):
    """Each is [...][slot][its own values]."""

    boxes: Real  # centre x, centre y, width, height
    objectness: Real
    scores: Real  # objectness times each class's chance

    def rows(self, thresh: float) -> np.ndarray:
        """The candidates that have a score above `thresh`. Their other scores are 0."""
        above = self.scores > thresh
        rows = np.concatenate([self.boxes, self.objectness, np.where(above, self.scores, 0)], -1, dtype=np.float32)
        return rows[above.any(-1)]


@dataclass(frozen=True)
class Head(ABC):
    index: int  # of its layer
    network_size: tuple[int, int]  # width, height
    classes: int
    # The rest are taken from the last head of a network.
    nms_kind: str
    beta_nms: float
    jitter: float
    resize: float
    random: float

    def activate_in_plan(self, graph: Graph, raw: Tensor) -> Tensor:
        """This and then `activate_on_host` make what Darknet calls the layer's output. A head needs one of them."""
        return raw

    def activate_on_host(self, raw: np.ndarray) -> np.ndarray:
        return raw

    @abstractmethod
    def decode(self, raw: Real, shape: Shape) -> Decoded:
        """Every slot of every image. `raw` is an array or the exporter's stand-in, and `shape` is that of one image."""

    def sift(self, raw: Tensor) -> Sift | None:
        """What picks the Slots that `candidates` could want, if it takes those."""
        return None

    def sift_limit(self, thresh: float) -> float:
        raise NotImplementedError

    def candidates(self, raw: np.ndarray | Slots, thresh: float) -> np.ndarray:
        """For one image."""
        assert isinstance(raw, np.ndarray)
        return self.decode(raw[None], raw.shape).rows(thresh)

    @abstractmethod
    def loss(self, raw: np.ndarray, truth: Sequence[np.ndarray], seen: int, deltas: np.ndarray) -> HeadLoss:
        """Overwrites `deltas`, which is dense and shaped like `raw`."""

    def loss_in_plan(self, graph: Graph, raw: Tensor, deltas: Tensor, most_boxes: int) -> Tensor | None:
        """Emits what `loss` does, if it can, and returns the totals for `summed_up`."""
        return None

    def summed_up(self, totals: np.ndarray) -> HeadLoss:
        raise NotImplementedError


def slot_places(rows: int, columns: int, slots: int) -> np.ndarray:
    """[slot][column, row, its number in the cell], in the order that the slots lie in."""
    return np.indices((rows, columns, slots)).reshape(3, -1)[[1, 0, 2]].T


@functools.singledispatch  # ONNX has operators of its own for these two
def sigmoid(logits: Real) -> Real:
    return logistic(logits)


@functools.singledispatch
def softmax(logits: Real) -> Real:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
