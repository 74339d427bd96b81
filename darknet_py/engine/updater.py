"""Darknet's updater as primitives: a rule for each parameter array, and one Update for them all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from darknet_py.engine.scaling import LossScale
from darknet_py.layers.settings import Settings
from darknet_py.layers.site import Layer, Parameter
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import UPDATE_CHUNK, Update, UpdateRule
from darknet_py.plan.tensor import Buffer, Tensor

CONVOLUTIONS = ("convolutional", "dilated_convolutional", "deconvolutional")
EMA_MARGIN = 1000  # the averages replace the weights this many iterations before the end
COLUMN = {name: index for index, name in enumerate(UpdateRule._fields)}


def state_arrays(settings: Settings) -> list[str]:
    """What the updater carries from one iteration to the next. Each is laid out like the network's values."""
    return ["pending", *["means", "squares"] * settings.adam, *["averages"] * bool(settings.ema_alpha)]


def ema_span(settings: Settings) -> tuple[int, int | None]:
    """The iteration at which averaging starts, and that at which it ends: never, in a short run."""
    start = settings.schedule.max_batches // 2
    end = settings.schedule.max_batches - EMA_MARGIN
    return start, end if end > start else None


class Updater:
    def __init__(
        self, layers: Sequence[Layer], words: int, settings: Settings, frozen: frozenset[int], scale: LossScale
    ) -> None:
        self._settings, self._scale, self.graph = settings, scale, Graph()
        arrays = [
            (layer, parameter)
            for layer in layers
            for parameter in layer.parameters
            if layer.index not in frozen and (parameter.role != "statistic" or settings.try_fix_nan)
        ]
        self.trained = [parameter.tensor for _, parameter in arrays if parameter.role != "statistic"]
        self._rules = np.array([self._rule(*array) for array in arrays], np.float32).reshape(-1, len(COLUMN))
        chunks = [
            (index, parameter.span.start, at, min(UPDATE_CHUNK, parameter.tensor.size - at))
            for index, (_, parameter) in enumerate(arrays)
            for at in range(0, parameter.tensor.size, UPDATE_CHUNK)
        ]
        self.chunk_table = np.array(chunks, np.int32).reshape(-1, 4)
        for array in arrays:
            self._adjust(*array)
        whole = {name: Tensor.new(words, home=name) for name in ("values", *state_arrays(settings))}
        self.op = Update(
            whole["values"], whole["pending"], whole.get("means"), whole.get("squares"), whole.get("averages"),
            Tensor.new(*self._rules.shape), Tensor.new(len(chunks), 4), Tensor.new(len(chunks), 2),
            Tensor.new(2) if scale.dynamic else None, Tensor.new(words) if scale.dynamic else None,
        )  # fmt: skip
        self.graph.emit(self.op)

    def _rule(self, layer: Layer, parameter: Parameter) -> UpdateRule:
        """With the rate for a learning rate of 1."""
        s, section, shape = self._settings, layer.section, parameter.tensor.shape
        is_weights, convolves = parameter.role == "weights", layer.kind in CONVOLUTIONS
        moves = parameter.role != "statistic"
        adam = s.adam and convolves and moves
        return UpdateRule(
            rate=moves * section.number("learning_rate", 1, low=0) / (1 if adam else s.batch),
            decay=s.decay * s.batch * (is_weights or adam),
            momentum=0 if adam else s.momentum,
            clip=section.number("clip", s.clip, low=0) * is_weights,
            reverse=section.number("reverse", 0) if is_weights and convolves else 0,
            repair=is_weights or s.try_fix_nan,
            adam=adam,
            beta1=s.beta1,
            beta2=s.beta2,
            bias1=1,
            bias2=1,
            epsilon=s.epsilon,
            average_keep=convolves,
            loss_scale=self._scale.value,
            taps=shape[0] * shape[1] if len(shape) == 4 else 1,
            channels=shape[2] if len(shape) == 4 else 1,
            filters=shape[3] if len(shape) == 4 else parameter.tensor.size,
        )

    def _adjust(self, layer: Layer, parameter: Parameter) -> None:
        """Changes to the update buffer that come before the step."""
        graph, tensor, limit = self.graph, parameter.tensor, self._scale.value
        pending = replace(tensor, buffer=Buffer(tensor.size, "pending", tensor.buffer.start))
        if parameter.role == "mixing":
            graph.write(pending, graph.activate(graph.multiply(pending, scale=1 / limit), "hardtan"), scale=limit)
        elif parameter.role == "weights" and layer.section.flag("grad_centr") and layer.section.flag("batch_normalize"):
            sums = graph.total(graph.activate(pending, "finite_or_zero"), (0, 1, 2))
            graph.write(pending, sums, scale=-tensor.channels / tensor.size, add=True)

    def rules(self, rate: float, iteration: int, adam_steps: int, keeps_momentum: bool) -> np.ndarray:
        s, rules = self._settings, self._rules.copy()
        start, end = ema_span(s)
        rules[:, COLUMN["momentum"]] *= keeps_momentum
        rules[:, COLUMN["rate"]] *= min(rate, 3e38)
        rules[:, [COLUMN["bias1"], COLUMN["bias2"]]] = 1 - s.beta1**adam_steps, 1 - s.beta2**adam_steps
        rules[:, COLUMN["average_keep"]] *= 0 if iteration <= start else 1 if end and iteration >= end else s.ema_alpha
        return rules
