"""What every detection head offers.

A head's raw input is NHWC. Truth is an array of rows (class, centre x, centre y, width, height) for each image.
A candidate is a row (centre x, centre y, width, height, objectness, a score for each class).
Positions are fractions of the network's input.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import Tensor


class HeadLoss(NamedTuple):
    cost: float
    report: str  # Darknet's line about this pass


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
    def candidates(self, raw: np.ndarray, thresh: float) -> np.ndarray:
        """For one image. Scores are 0 unless they are above `thresh`."""

    @abstractmethod
    def loss(self, raw: np.ndarray, truth: Sequence[np.ndarray], seen: int, deltas: np.ndarray) -> HeadLoss:
        """Overwrites `deltas`, which is dense and shaped like `raw`."""


def candidate_rows(
    boxes: Sequence[np.ndarray], objectness: np.ndarray, chances: np.ndarray, thresh: float
) -> np.ndarray:
    scores = objectness[:, None] * chances
    return np.column_stack([*boxes, objectness, np.where(scores > thresh, scores, 0)]).astype(np.float32)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
