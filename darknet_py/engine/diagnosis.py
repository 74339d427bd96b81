"""Finds where values first turn non-finite, by replaying a pass one primitive at a time."""

from collections.abc import Mapping

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.engine.step_plan import StepPlan
from darknet_py.plan.backend import Memory
from darknet_py.plan.executable import Executable
from darknet_py.plan.graph import Pass
from darknet_py.plan.tensor import DType


def find_non_finite(engine: Engine, plan: StepPlan, images: np.ndarray, now: Pass) -> str:
    """A sentence for the user, or "" if this pass is healthy. The network's state is left as it is."""
    ops = [*plan.forward, *plan.backward]
    values = engine.read_values()
    floats = engine.model.floats
    copies: Mapping[str, Memory] = {name: engine.backend.allocate(floats) for name in ("values", "pending")}
    copies["values"].write(0, values)
    executable = Executable(engine.backend, [[op] for op in ops], plan.kept)
    engine.start(executable, plan.model, copies)
    executable.prepare()
    plan.feed_images(executable, images)
    plan.feed_rest(executable, now)
    largest: dict[tuple[str, int], float] = {}
    for position, ((*earlier, op), stage) in enumerate(zip(executable.primitives, executable.stages, strict=True)):
        direction = "forward" if position < len(plan.forward) else "backward"
        if position == len(plan.forward):
            plan.head_losses(executable, now, engine.seen)
        stage()
        lasting = [tensor for part in earlier for tensor in part.outputs() if tensor.buffer.persistent]
        for tensor in (t for t in (*op.outputs(), *lasting) if t.dense and t.dtype is not DType.PACKED):
            magnitude = float(np.abs(executable.read(tensor)).max())
            if not np.isfinite(magnitude):
                layer = plan.model.layers[max(op.layer, 0)]
                weights = np.abs(
                    np.concatenate([[0], *(values[parameter.span] for parameter in layer.parameters)])
                ).max()
                before = "".join(f"layer {k} {way} {size:.3g}, " for (way, k), size in list(largest.items())[-3:])
                return (
                    f"Values first turn non-finite in {layer.title}, in the {direction} pass. "
                    "Largest magnitudes just before: "
                    f"{before}its own parameters {weights:.3g}."
                )
            if op.layer >= 0:
                largest[direction, op.layer] = max(magnitude, largest.get((direction, op.layer), 0))
    return ""
