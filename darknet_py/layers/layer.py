"""A layer as it has been built, with its parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from darknet_py.formats.cfg import Section
from darknet_py.heads.head import Head
from darknet_py.plan.tensor import Shape, Tensor

Initial = float | np.ndarray | Callable[[np.random.Generator, Shape], np.ndarray]


@dataclass(eq=False)
class Parameter:
    """An array of a .weights file. Backends hold it with its axes in the order `axes`."""

    role: str  # weights, bias, gamma, statistic, or mixing (a shortcut's weights)
    file_shape: Shape
    axes: Shape
    initial: Initial
    tensor: Tensor
    loaded: bool = True

    @property
    def span(self) -> slice:
        return slice(self.tensor.buffer.start, self.tensor.buffer.start + self.tensor.size)

    def in_file_order(self, everything: np.ndarray) -> np.ndarray:
        """A view of this parameter within an array that is laid out like the network's values."""
        return everything[self.span].reshape([self.file_shape[a] for a in self.axes]).transpose(np.argsort(self.axes))


@dataclass(eq=False)
class Layer:
    index: int
    kind: str  # its section's name, without aliases
    section: Section
    x: Tensor
    y: Tensor
    parameters: list[Parameter] = field(default_factory=list)
    summary: str = ""  # for the layer table
    operations: int = 0  # floating-point operations for one image
    head: Head | None = None  # if it detects; y is then its raw input
    costs: Tensor | None = None  # if it has a loss on the device: a cost for each image

    @property
    def title(self) -> str:
        return f"layer {self.index} ([{self.section.name}] at {self.section.place})"


class Mode(NamedTuple):
    """What a plan is built for."""

    batch: int
    height: int
    width: int
    training: bool = False
    rolling_before: int = 0  # earlier layers normalise with their rolling statistics even in training
    loss_scale: float = 1.0  # of every delta
