"""The primitives of one training step at one input size, and how the host drives a pass through them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.engine.scaling import LossScale
from darknet_py.engine.schedule import Freeze
from darknet_py.engine.sharing import buckets
from darknet_py.engine.updater import Updater
from darknet_py.heads.head import HeadLoss
from darknet_py.layers.layer import Layer, Mode
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import elide_copies, fuse, prune
from darknet_py.plan.gradients import backward_pass
from darknet_py.plan.graph import Pass
from darknet_py.plan.primitives import BytesToFloats, Primitive, Redirect, Seed
from darknet_py.plan.tensor import DType, Tensor


class StepShape(NamedTuple):
    batch: int  # images in one pass
    height: int
    width: int
    from_bytes: bool
    freeze: Freeze
    scale: LossScale
    most_boxes: int = 1  # in the truth of one pass


class StepPlan:
    def __init__(self, engine: Engine, shape: StepShape, shared: bool = False) -> None:
        """With `shared`, the backward pass is cut into buckets for ranks to sum."""
        self.shape = shape
        mode = Mode(shape.batch, shape.height, shape.width, True, shape.freeze.rolling_before, shape.scale.value)
        self.model = model = engine.model.for_mode(mode)
        training = model.training()
        self.updater = updater = Updater(model, training, shape.freeze.frozen, shape.scale)
        self.input, ops = model.input, list(model.graph.ops)
        if shape.from_bytes:
            self.input = Tensor.new(*model.input.shape, dtype=DType.UINT8)
            ops.insert(0, BytesToFloats(self.input, model.input))
        self._head_deltas = {layer: Tensor.new(*layer.y.shape) for layer in model.heads}
        built, self._totals = len(model.graph.ops), dict[Layer, Tensor]()
        for layer, delta in self._head_deltas.items():
            model.graph.layer = layer.index
            if layer.head and (totals := layer.head.loss_in_plan(model.graph, layer.y, delta, shape.most_boxes)):
                self._totals[layer] = totals
        ops += [
            Seed(layer.y, delta, shape.scale.value, layer=layer.index)
            for layer, delta in self._head_deltas.items()
            if training[layer.index].gives_delta
        ]
        self.costs = [layer.costs for layer in model.layers if layer.costs]
        results = [*self.costs, *(layer.y for layer in model.heads)]
        forward = fuse(ops, results, shape.freeze.backward_from)
        forward = elide_copies(forward, [self.input, *results, *model.graph.feeds])
        backward = backward_pass(forward, updater.trained, shape.freeze.backward_from, not engine.backend.apart)
        forward = [op for op in forward if not isinstance(op, Seed | Redirect)]
        results += self._totals.values()
        self.forward, self.backward = prune([forward + model.graph.ops[built:], backward], results)
        first = min((tensor.buffer.start for tensor in updater.trained), default=model.floats)
        self.buckets = buckets(self.backward, model.layers if shared else [], model.floats, first)
        update = updater.op
        self.kept = [
            *(self.input, *results, *self._head_deltas.values(), *model.graph.feeds, *model.graph.constants),
            *filter(None, (update.rules, update.chunks, update.repairs, update.overflow, update.backup)),
        ]

    @property
    def stages(self) -> list[list[Primitive]]:
        return [self.forward, *(bucket.ops for bucket in self.buckets), self.updater.graph.ops]

    def feed_images(self, executable: Executable, images: np.ndarray) -> None:
        executable.send(self.input, images, overlap=True)

    def feed_rest(self, executable: Executable, now: Pass) -> None:
        """Everything else that a pass needs: targets, masks and seeds."""
        for tensor, make in self.model.graph.feeds.items():
            executable.send(tensor, make(now))

    def head_losses(self, executable: Executable, now: Pass, seen: int) -> Callable[[], list[HeadLoss]]:
        """Gives their deltas to the heads whose loss is on the host. The function waits for the others' totals."""
        arrivals = {layer: executable.receive(self._totals.get(layer, layer.y)) for layer in self._head_deltas}
        on_host = {}
        for layer, delta in self._head_deltas.items():
            if layer.head and layer not in self._totals:
                with np.errstate(all="ignore"), executable.sending(delta) as deltas:  # the caller reports NaN
                    on_host[layer] = layer.head.loss(arrivals[layer](), now.truth, seen, deltas)
        return lambda: [
            on_host.get(layer) or layer.head.summed_up(wait()) for layer, wait in arrivals.items() if layer.head
        ]
