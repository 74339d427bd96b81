"""The primitives of inference at one input size, and how the host drives a pass through them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from darknet_py.heads.head import Slots
from darknet_py.layers.model import Model
from darknet_py.plan.backend import Backend, Movable
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import elide_copies, fuse, prune
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import Sift
from darknet_py.plan.tensor import Tensor

Outputs = list[Any]  # for each layer: an NHWC array, or the Slots of each image


class Wanted(NamedTuple):
    layers: tuple[int, ...]
    activated: bool  # a head gives what its `activate_in_plan` makes of its input
    sifted: bool  # a head that can gives only its likelier slots


class InferencePlan:
    def __init__(self, backend: Backend, model: Model, wanted: Wanted) -> None:
        ending, self.model, self._layers = Graph(), model, [model.layers[index] for index in wanted.layers]
        self._outputs = [
            layer.head.activate_in_plan(ending, layer.y) if wanted.activated and layer.head else layer.y
            for layer in self._layers
        ]
        ops = fuse(prune([model.graph.ops + ending.ops], self._outputs)[0], self._outputs)
        ops = elide_copies(ops, [model.input, *self._outputs])
        self._sifts = [layer.head.sift(layer.y) if wanted.sifted and layer.head else None for layer in self._layers]
        kept = [model.input, *self._outputs, *model.graph.constants]
        for sift in filter(None, self._sifts):
            ops.append(sift)
            kept += [sift.limit, *sift.outputs()]
        self.executable = Executable(backend, [ops], kept)
        made = {tensor.buffer for op in ops for tensor in op.outputs() if not tensor.buffer.fixed}
        shares = Counter(y.buffer for y in self._outputs)
        self._own = [y for y in self._outputs if y.buffer in made and shares[y.buffer] == 1 and y.whole and y.dense]

    def launch(self, thresh: float) -> Callable[[], Outputs]:
        """Returns the function that waits for the outputs. It must be called before the next launch."""
        executable = self.executable
        for layer, sift in zip(self._layers, self._sifts, strict=True):
            if sift and layer.head:
                executable.send(sift.limit, np.array([layer.head.sift_limit(thresh)], np.float32))
        (stage,) = executable.stages
        # Where it can be, an output is written straight into the array that the caller gets.
        moved: dict[Tensor, np.ndarray] = {}
        if isinstance(stage, Movable):
            moved = {y: stage.move(y.buffer) for y in self._own}
        stage()

        def arrival(y: Tensor, sift: Sift | None) -> Callable[[], Any]:
            if y in moved:
                return lambda: moved[y].reshape(y.shape)
            wait = executable.receive(sift.counts if sift else y)
            return lambda: self._slots(sift, wait(), y.shape[1:]) if sift else wait().copy()

        arrivals = list(map(arrival, self._outputs, self._sifts))
        return lambda: [wait() for wait in arrivals]

    def _slots(self, sift: Sift, counts: np.ndarray, shape: Sequence[int]) -> list[Slots]:
        ends = np.cumsum(counts, dtype=np.int64)
        rows = self.executable.read(sift.y[: max(int(ends[-1]), 1)])
        return [Slots(own[:, 0].astype(np.int64), own[:, 1:], tuple(shape)) for own in np.split(rows, ends)[:-1]]


def all_finite(outputs: Outputs) -> bool:
    arrays = (
        array for output in outputs for array in ([s.entries for s in output] if type(output) is list else [output])
    )
    return all(np.isfinite(array).all() for array in arrays)
