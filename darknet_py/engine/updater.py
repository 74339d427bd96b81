"""Darknet's updater as primitives: a rule for each parameter array, and one Update for them all."""

from dataclasses import replace

import numpy as np

from darknet_py.engine.scaling import LossScale
from darknet_py.layers.layer import Parameter
from darknet_py.layers.model import Model
from darknet_py.layers.settings import Settings
from darknet_py.layers.update_rules import LayerTraining
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import UPDATE_CHUNK, Update, UpdateRule
from darknet_py.plan.tensor import Buffer, DType, Tensor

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
    def __init__(self, model: Model, layers: list[LayerTraining], frozen: frozenset[int], scale: LossScale) -> None:
        settings, floats = model.settings, model.floats
        self._settings, self._scale, self.graph = settings, scale, Graph()
        arrays = [
            (layer, parameter)
            for index, layer in enumerate(layers)
            for parameter in layer.rules
            if index not in frozen and (parameter.role != "statistic" or settings.try_fix_nan)
        ]
        self.trained = [parameter.tensor for _, parameter in arrays if parameter.role != "statistic"]
        rules = [layer.rules[parameter]._replace(loss_scale=scale.value) for layer, parameter in arrays]
        self._rules = np.array(rules, np.float32).reshape(-1, len(COLUMN))
        chunks = [
            (index, parameter.span.start, at, min(UPDATE_CHUNK, parameter.tensor.size - at))
            for index, (_, parameter) in enumerate(arrays)
            for at in range(0, parameter.tensor.size, UPDATE_CHUNK)
        ]
        self.chunk_table = np.array(chunks, np.int32).reshape(-1, 4)
        for array in arrays:
            self._adjust(*array)
        whole = {name: Tensor.new(floats, persistent=name) for name in ("values", *state_arrays(settings))}
        self.op = Update(
            values=whole["values"],
            pending=whole["pending"],
            means=whole.get("means"),
            squares=whole.get("squares"),
            averages=whole.get("averages"),
            rules=Tensor.new(*self._rules.shape),
            chunks=Tensor.new(len(chunks), 4, dtype=DType.INT32),
            repairs=Tensor.new(len(chunks), 2),
            overflow=Tensor.new(2) if scale.dynamic else None,
            backup=Tensor.new(floats) if scale.dynamic else None,
        )
        self.graph.emit(self.op)

    def _adjust(self, layer: LayerTraining, parameter: Parameter) -> None:
        """Changes to the update buffer that come before the step."""
        graph, tensor, limit = self.graph, parameter.tensor, self._scale.value
        pending = replace(tensor, buffer=Buffer(tensor.size, "pending", tensor.buffer.start))
        if parameter.role == "mixing":
            graph.write(pending, graph.activate(graph.multiply(pending, scale=1 / limit), "hardtan"), scale=limit)
        elif parameter.role == "weights" and layer.centres_gradient:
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
