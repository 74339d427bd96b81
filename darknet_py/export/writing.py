"""Each kind of export, from the network to the checked contents of its files."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darknet_py.export import narrowing, ncnn_model, onnx_model
from darknet_py.export.description import Form, describe
from darknet_py.export.runtime import Session
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import Recognizer, starts_like
from darknet_py.tasks.task import Task

# Of each value, or of 1. What int8 may cost is the user's to judge, so it only has to be finite.
TOLERANCES = {"fp32": 2e-3, "fp16": 5e-2, "int8": sys.float_info.max}
CHECKED_IMAGES = 4


class Checked(NamedTuple):
    contents: list[bytes]  # in the order of the files
    difference: float | None


def _require_close(difference: float, form: Form, runtime: str) -> float:
    if not difference <= TOLERANCES[form.precision]:
        remedy = "Are the weights sound?" if form.precision == "fp32" else "If the weights are sound, use fp32."
        raise DarknetError(
            f"In {runtime} the model differs from ours by {difference:.1e}, so it was not written. {remedy}"
        )
    return difference


def onnx_files(path: Path) -> dict[Path, Recognizer]:
    return {path: starts_like(rb".{0,8}darknet-py")}  # its producer's name


def as_onnx(task: Task, form: Form, calibration: Sequence[np.ndarray], can_run: bool) -> Checked:
    def scores_of(layers: Any, images: np.ndarray) -> np.ndarray:
        session = Session(onnx_model.to_onnx(task, layers=layers))
        return np.concatenate([list(session.run(image[None]).values())[-1] for image in images])

    layers, images = onnx_model.layers_of(task), onnx_model.noise(task)
    if form.precision != "fp32" and not np.isfinite(scores_of(layers, images)).all():
        raise DarknetError("The network's output is NaN or infinite, so it was not written. Are the weights sound?")
    if form.precision == "fp16":
        layers = narrowing.in_fp16(layers)
    elif form.precision == "int8":
        layers, images = narrowing.in_int8(layers, calibration, scores_of), np.stack(calibration[:CHECKED_IMAGES])
    content = onnx_model.to_onnx(task, form, layers)
    if not can_run:
        return Checked([content], None)
    unsuppressed = content
    if form.suppression:  # the least difference could change which boxes are kept, so all of them are compared
        Session(content).run(images)
        unsuppressed = onnx_model.to_onnx(task, form._replace(suppression=None), layers)
    difference = onnx_model.difference_in_onnxruntime(task, unsuppressed, images)
    return Checked([content], _require_close(difference, form, "ONNX Runtime"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def ncnn_files(path: Path) -> dict[Path, Recognizer]:
    """ncnn's own two have no place for metadata. A third holds it, with the digests by which they are known."""
    about = path.with_suffix(".json")

    def is_ours(file: Path) -> bool:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            said = json.loads(about.read_bytes())
            return said["producer"] == "darknet-py" and (file == about or _digest(file.read_bytes()) in said["sha256"])
        return False

    return dict.fromkeys((about, path.with_suffix(".bin"), path), is_ours)


def as_ncnn(task: Task, form: Form) -> Checked:
    s, images = task.settings, onnx_model.noise(task)
    shapes = {name: y.shape[1:] for name, y in onnx_model.blank_results(task).items()}
    model = ncnn_model.to_ncnn(
        onnx_model.to_onnx(task), (s.channels, s.height, s.width), list(shapes), in_fp16=form.precision == "fp16"
    )
    found = ncnn_model.run_in_ncnn(model, images, list(shapes))
    if [y.shape[1:] for y in found] != list(shapes.values()):
        raise DarknetError("In ncnn the results have other shapes than ours, so the model was not written. Use ONNX.")
    difference = _require_close(onnx_model.difference(task, images, found), form, "ncnn")
    about: dict[str, Any] = {"producer": "darknet-py", "width": s.width, "height": s.height, **describe(task, form)}
    about |= {key: json.loads(about[key]) for key in ("names", "preprocessing")} | {"sha256": list(map(_digest, model))}
    text = json.dumps(about, ensure_ascii=False, indent=1) + "\n"
    return Checked([text.encode(), model.weights, model.param], difference)
