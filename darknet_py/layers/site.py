"""What a layer sees while it is built, and what it leaves behind."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from darknet_py.detection.head import Head
from darknet_py.errors import DarknetError
from darknet_py.formats.cfg import Cfg, Section
from darknet_py.layers.settings import Settings
from darknet_py.plan.executable import aligned
from darknet_py.plan.graph import Graph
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


class Mode(NamedTuple):
    """What a plan is built for."""

    batch: int
    height: int
    width: int
    training: bool = False
    rolling_before: int = 0  # earlier layers normalise with their rolling statistics even in training
    loss_scale: float = 1.0  # of every delta


@dataclass
class Site:
    cfg: Cfg
    settings: Settings
    mode: Mode
    graph: Graph = field(default_factory=Graph)
    layers: list[Layer] = field(default_factory=list)  # the last is the one being built
    faults: list[DarknetError] = field(default_factory=list)  # after which building can go on
    words: int = 0  # of parameters so far

    @property
    def layer(self) -> Layer:
        return self.layers[-1]

    @property
    def section(self) -> Section:
        return self.layer.section

    def earlier(self, key: str) -> list[Layer]:
        """The layers that `key` names: a negative number counts back from this one."""
        numbers, here = self.section.integers(key), self.layer.index
        if not numbers:
            raise self.section.fault(key, f"missing. Name an earlier layer, as in {key}=-1.")
        if not all(-here <= number < here for number in numbers):
            raise self.section.fault(key, f"must name layers before this one, which is layer {here}.")
        return [self.layers[number + here if number < 0 else number] for number in numbers]

    def output_of(self, layer: Layer) -> Tensor:
        if layer.head:
            raise self.section.fault(None, f"reads the head at {layer.section.place}. Route from an earlier layer.")
        return layer.y

    @property
    def x(self) -> Tensor:
        """The previous layer's output."""
        return self.output_of(self.layers[-2]) if self.layer.index else self.layer.x

    def parameter(self, role: str, initial: Initial, *file_shape: int, axes: Shape = ()) -> Tensor:
        axes = axes or tuple(range(len(file_shape)))
        tensor = Tensor.new(
            *(file_shape[a] for a in axes), home="values", start=self.words, fixed=not self.mode.training
        )
        self.words += aligned(tensor.size)
        self.layer.parameters.append(Parameter(role, file_shape, axes, initial, tensor))
        return tensor

    def require_size(self, height: int, width: int) -> None:
        if min(height, width) < 1:
            _, h, w, _ = self.layer.x.shape
            raise self.section.fault(None, f"its {w}x{h} input is too small. Raise width and height in [net].")


def uniform(limit: float, centre: float = 0.0) -> Initial:
    return lambda random, shape: (random.random(shape, np.float32) * 2 - 1) * limit + centre
