"""The primitives of one training step at one input size, and how the host drives a pass through them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.engine.schedule import Freeze
from darknet_py.engine.sharing import buckets
from darknet_py.engine.updater import Updater
from darknet_py.layers.site import Mode
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import fuse, prune
from darknet_py.plan.gradients import backward_pass
from darknet_py.plan.graph import Pass
from darknet_py.plan.primitives import BytesToFloats, Primitive, Redirect, Seed
from darknet_py.plan.tensor import Tensor


class StepShape(NamedTuple):
    batch: int  # images in one pass
    height: int
    width: int
    from_bytes: bool
    freeze: Freeze


class StepPlan:
    def __init__(self, engine: Engine, shape: StepShape, shared: bool = False) -> None:
        """With `shared`, the backward pass is cut into buckets for ranks to sum."""
        self.shape, self._loss_scale = shape, engine.settings.loss_scale
        self.blueprint = blueprint = engine.blueprint(Mode(*shape[:3], True, shape.freeze.rolling_before))
        self.updater = updater = Updater(blueprint.layers, blueprint.words, engine.settings, shape.freeze.frozen)
        self.input, ops = blueprint.input, list(blueprint.graph.ops)
        if shape.from_bytes:
            self.input = Tensor.new(-(-blueprint.input.size // 4))
            ops.insert(0, BytesToFloats(self.input, blueprint.input))
        self._head_deltas = {layer: Tensor.new(*layer.y.shape) for layer in blueprint.heads}
        ops += [
            Seed(layer.y, delta, layer=layer.index)
            for layer, delta in self._head_deltas.items()
            if not layer.section.flag("onlyforward")
        ]
        self.costs = [layer.costs for layer in blueprint.layers if layer.costs]
        results = [*self.costs, *(layer.y for layer in blueprint.heads)]
        forward = fuse(ops, results, training=True)
        backward = backward_pass(forward, updater.trained, shape.freeze.backward_from)
        forward = [op for op in forward if not isinstance(op, Seed | Redirect)]
        self.forward, self.backward = prune([forward, backward], results)
        first = min((tensor.buffer.start for tensor in updater.trained), default=blueprint.words)
        self.buckets = buckets(self.backward, blueprint.layers if shared else [], blueprint.words, first)
        self.kept = [
            *(self.input, *results, *self._head_deltas.values(), *blueprint.graph.feeds, *blueprint.graph.constants),
            *(updater.op.rules, updater.op.chunks, updater.op.repairs),
        ]

    @property
    def stages(self) -> list[list[Primitive]]:
        return [self.forward, *(bucket.ops for bucket in self.buckets), self.updater.graph.ops]

    def feed(self, executable: Executable, images: np.ndarray, now: Pass) -> None:
        executable.write(self.input, images)
        for tensor, make in self.blueprint.graph.feeds.items():
            executable.write(tensor, make(now))

    def head_losses(self, executable: Executable, now: Pass, seen: int) -> Iterator[tuple[float, str]]:
        """Gives each detection head its delta, and yields its cost and report."""
        for layer, delta in self._head_deltas.items():
            assert layer.head
            with np.errstate(all="ignore"):  # a non-finite cost is reported by the caller
                loss = layer.head.loss(executable.read(layer.y), now.truth, seen)
                executable.write(
                    delta, loss.delta if self._loss_scale == 1 else loss.delta * np.float32(self._loss_scale)
                )
            yield loss.cost, loss.report
