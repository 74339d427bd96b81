"""Trains and runs a small network that uses every plain kernel on two backends, and compares the results."""

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.engine.learner import Learner
from darknet_py.errors import DarknetError
from darknet_py.formats.cfg import read_cfg
from darknet_py.plan.backend import Backend
from darknet_py.resources import shipped

# A norm, and the share of it that may differ. In float32, rounding gives a thousandth of that. In 16 bits it also
# changes which tap some pools take, and gives up to a third.
TOLERANCES = {"fp32": (np.inf, 2e-3), "bf16": (2, 0.25), "fp16": (2, 0.25)}


def _exercise(backend: Backend) -> dict[str, np.ndarray]:
    engine = Engine(read_cfg(shipped("cfg") / "self-check.cfg"), backend)
    engine.load(None)
    s, before, random = engine.settings, engine.read_values(), np.random.default_rng(1)
    images = random.integers(256, size=(s.batch, s.height, s.width, s.channels), dtype=np.uint8)
    loss = Learner(engine).step(images, np.eye(s.batch, engine.layout.classes, dtype=np.float32)).loss
    change, layers = engine.read_values() - before, engine.layout.layers
    (output,) = engine.infer(images / np.float32(255), [engine.layout.last.index])
    changes = {
        f"the update of layer {layer.index}": np.concatenate([change[parameter.span] for parameter in layer.parameters])
        for layer in reversed(layers)
        if layer.parameters
    }
    return {"the loss": np.array([loss]), **changes, "the output": output}


def compare_backends(backend: Backend, trusted: Backend) -> None:
    expected, (order, tolerance) = _exercise(trusted), TOLERANCES[backend.precision]
    for name, found in _exercise(backend).items():
        error = np.linalg.norm((found - expected[name]).ravel(), order) / np.linalg.norm(expected[name].ravel(), order)
        if not error <= tolerance:
            raise DarknetError(
                f"{backend.name} fails its self-check: {name} differs from the CPU's by {error:.1e} of its size. "
                "Its results cannot be trusted. Use --device cpu, and please report this with the GPU's name."
            )
