"""How long each layer takes in inference."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.plan.backend import Backend, Launch
from darknet_py.plan.primitives import Primitive
from darknet_py.plan.tensor import Tensor
from darknet_py.tasks.task import Task

PASSES = 11


class _Stopwatch:
    """A backend that runs each layer's launches apart, and times them."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._layer_of, self._marker = backend, dict[int, int](), backend.allocate(1)
        self.seconds = defaultdict[int, float](float)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def lowering(self, ops: Sequence[Primitive]) -> Callable[[Primitive], Iterable[Launch]]:
        lower = self._backend.lowering(ops)

        def noting_layers(op: Primitive) -> Iterator[Launch]:
            for launch in lower(op):
                self._layer_of[id(launch)] = op.layer
                yield launch

        return noting_layers

    def bind(self, launches: Sequence[Launch], address_of: Callable[[Tensor], int]) -> Callable[[], None]:
        groups = itertools.groupby(launches, lambda launch: self._layer_of[id(launch)])
        parts = [(layer, self._backend.bind(list(own), address_of)) for layer, own in groups]

        def run() -> None:
            for layer, part in parts:
                began = time.perf_counter()
                part()
                self._marker.read(0, 1)  # which waits for a GPU
                self.seconds[layer] += time.perf_counter() - began

        return run


def layer_milliseconds(task: Task) -> list[float]:
    """The median for one image. Layers that are fused count as one of them."""
    stopwatch, s, passes = _Stopwatch(task.engine.backend), task.settings, []
    engine = Engine(task.model, cast(Backend, stopwatch))
    engine.load_values(task.engine.read_values(), task.engine.seen)
    grey = np.full((1, s.height, s.width, s.channels), 0.5, np.float32)
    for _ in range(PASSES):
        stopwatch.seconds.clear()
        engine.infer(grey, [layer.index for layer in task.result_layers])
        passes.append([stopwatch.seconds[layer.index] for layer in task.model.layers])
    return (1e3 * np.median(passes, 0)).tolist()
