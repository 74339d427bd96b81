"""What a layer's function sees while the layer is built."""

from dataclasses import dataclass, field

import numpy as np

from darknet_py.formats.cfg import Cfg, Section, TrainingKeys
from darknet_py.layers.layer import Initial, Layer, Mode, Parameter
from darknet_py.layers.settings import Settings
from darknet_py.plan.executable import aligned
from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import Shape, Tensor
from darknet_py.support.errors import DarknetError


@dataclass
class LayerBuilder:
    cfg: Cfg
    settings: Settings
    mode: Mode
    graph: Graph = field(default_factory=Graph)
    layers: list[Layer] = field(default_factory=list)  # the last is the one being built
    faults: list[DarknetError] = field(default_factory=list)  # after which building can go on
    training_faults: list[str] = field(default_factory=list)  # which do not stop inference
    floats: int = 0  # of parameters so far

    @property
    def layer(self) -> Layer:
        return self.layers[-1]

    @property
    def section(self) -> Section:
        return self.layer.section

    @property
    def training_keys(self) -> Section:
        return TrainingKeys(self.section, self.training_faults)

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
            *(file_shape[a] for a in axes), persistent="values", start=self.floats, fixed=not self.mode.training
        )
        self.floats += aligned(tensor.size)
        self.layer.parameters.append(Parameter(role, file_shape, axes, initial, tensor))
        return tensor

    def require_size(self, height: int, width: int) -> None:
        if min(height, width) < 1:
            _, h, w, _ = self.layer.x.shape
            raise self.section.fault(None, f"its {w}x{h} input is too small. Raise width and height in [net].")


def uniform(limit: float, centre: float = 0.0) -> Initial:
    return lambda random, shape: (random.random(shape, np.float32) * 2 - 1) * limit + centre
