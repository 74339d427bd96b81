"""`export`: a network as a checked ONNX file."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from darknet_py.api.setup import Setup
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import Outputs, starts_like
from darknet_py.tasks.task import Task


class Export(NamedTuple):
    path: Path
    difference: float | None  # from our own output, in ONNX Runtime; None if that is not installed


def export(task: Task, outputs: Outputs, path: Path) -> Export:
    if path.suffix.lower() != ".onnx":
        raise DarknetError(f"{path}: only ONNX can be written. End the name with .onnx, and convert that file.")
    if task.engine.backend.precision != "fp32":  # the model is in fp32, and is checked against that
        (exact := Setup("cpu", "fp32").task(task.model.cfg)).engine.load_values(task.engine.read_values(), seen=0)
        exact.names, task = task.names, exact
    if not importlib.util.find_spec("onnx"):
        raise DarknetError("Export needs the onnx package. Install it with: pip install onnx onnxruntime")
    from darknet_py.export import onnx_model

    outputs.claim(path, starts_like(rb".{0,8}darknet-py"))  # its producer's name
    if task.model.heads and task.names and len(task.names) != task.model.classes:
        classes = f"{task.model.cfg.path} has classes={task.model.classes}"
        raise DarknetError(f"There are {len(task.names)} names, but {classes}. Check --names.")
    content, difference = onnx_model.to_onnx(task), None
    if importlib.util.find_spec("onnxruntime"):
        difference = onnx_model.difference_in_onnxruntime(task, content)
        if not difference <= onnx_model.TOLERANCE:
            raise DarknetError(
                f"In ONNX Runtime the model differs from ours by {difference:.1e}, so {path} was not written. "
                "Are the weights sound?"
            )
    outputs.make_room()
    storage.write_atomically(path, [content])
    return Export(path, difference)
