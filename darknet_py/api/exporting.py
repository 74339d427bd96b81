"""`export`: a network as a checked ONNX file, or as ncnn's files."""

import contextlib
import importlib.util
from pathlib import Path
from typing import NamedTuple

from darknet_py.api.ranges import require_ranges
from darknet_py.api.setup import Setup, as_path
from darknet_py.export.description import Form, Suppression
from darknet_py.formats.paths import FilePath
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import Outputs
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.task import Task

PRECISIONS = ("fp32", "fp16", "int8")
THRESH, NMS_THRESH, MAX_BOXES = 0.24, 0.45, 300  # the first two are `detect`'s


class Export(NamedTuple):
    path: Path
    difference: float | None  # from our own output, in ONNX Runtime or ncnn; None if ONNX Runtime is not installed


def require_packages(purpose: str, *names: str) -> None:
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        raise DarknetError(f"{purpose} needs {' and '.join(missing)}. Install with: pip install {' '.join(names)}")


def _refuse(reason: str, **given: object) -> None:
    for name in (name for name, value in given.items() if value is not None and value is not False):
        raise DarknetError(f"--{name.replace('_', '-')} {reason}")


def _suppression(task: Task, thresh: float | None, nms_thresh: float | None, max_boxes: int | None) -> Suppression:
    if not isinstance(task, Detect):
        raise DarknetError(f"--nms is for detectors, and {task.model.cfg.path} is for `{task.name}`. Leave it out.")
    require_ranges(thresh=thresh, nms=nms_thresh, max_boxes=max_boxes)
    return Suppression(
        thresh=THRESH if thresh is None else float(thresh),
        nms_thresh=NMS_THRESH if nms_thresh is None else float(nms_thresh),
        max_boxes=int(max_boxes or MAX_BOXES),
        kind=task.heads[-1].nms_kind,
        beta=task.heads[-1].beta_nms,
    )


def _in_fp32(task: Task) -> Task:
    """Every model is made from the network in fp32, and is checked against that."""
    values = task.engine.read_values()
    if task.engine.backend.precision == "fp32":
        return task
    (exact := Setup("cpu", "fp32").task(task.model.cfg)).engine.load_values(values, seen=0)
    exact.names = task.names
    return exact


def export(
    task: Task,
    outputs: Outputs,
    path: Path,
    *,
    precision: str = "fp32",
    data: FilePath | None = None,
    images: FilePath | None = None,
    byte_input: bool = False,
    nms: bool = False,
    thresh: float | None = None,
    nms_thresh: float | None = None,
    max_boxes: int | None = None,
) -> Export:
    """A path that ends in .param is for ncnn. int8 takes its ranges from `images`, or else from those of `data`."""
    if not ((for_ncnn := path.suffix.lower() == ".param") or path.suffix.lower() == ".onnx"):
        raise DarknetError(
            f"{path}: only ONNX and ncnn can be written. End the name with .onnx or .param, and convert that file."
        )
    if precision not in PRECISIONS:
        raise DarknetError(f"A model cannot be exported in {precision!r}. Use {', '.join(PRECISIONS)}.")
    if not isinstance(nms, bool):
        raise DarknetError(f"nms={nms!r}: give True or False. The overlap is nms_thresh.")
    if not nms:
        _refuse("is a limit of --nms. Add that.", thresh=thresh, nms_thresh=nms_thresh, max_boxes=max_boxes)
    if for_ncnn:
        _refuse("is for ONNX. With ncnn the program that runs the model does this.", nms=nms, byte_input=byte_input)
    if precision != "int8":
        _refuse("gives int8 its ranges. Add --precision int8, or leave it out.", list=images)
    elif for_ncnn or task.name == "flow":
        raise DarknetError("int8 is for classifiers and detectors in ONNX. Use fp16.")
    elif data is None and images is None:
        raise DarknetError("int8 takes its ranges from real images. Name them with --data, or with --list.")
    if task.model.heads and task.names and len(task.names) != task.model.classes:
        classes = f"{task.model.cfg.path} has classes={task.model.classes}"
        raise DarknetError(f"There are {len(task.names)} names, but {classes}. Check --names.")
    form = Form(precision, byte_input, _suppression(task, thresh, nms_thresh, max_boxes) if nms else None)
    return _write(_in_fp32(task), outputs, path, form, as_path(data), as_path(images))


def _write(task: Task, outputs: Outputs, path: Path, form: Form, data: Path | None, images: Path | None) -> Export:
    if for_ncnn := path.suffix.lower() == ".param":
        require_packages("Export for ncnn", "onnx", "pnnx", "ncnn")
    elif form.precision != "fp32" or not importlib.util.find_spec("onnx"):
        require_packages("Export", "onnx", "onnxruntime")
    from darknet_py.export import calibration, writing

    files = writing.ncnn_files(path) if for_ncnn else writing.onnx_files(path)
    for file, is_ours in files.items():
        outputs.claim(file, is_ours)
    if for_ncnn:
        checked = writing.as_ncnn(task, form)
    else:
        samples = calibration.calibration_images(task, data, images) if form.precision == "int8" else []
        checked = writing.as_onnx(task, form, samples, can_run=bool(importlib.util.find_spec("onnxruntime")))
    outputs.make_room()
    with contextlib.ExitStack() as stack:  # none is replaced until all are written
        for file, content in zip(files, checked.contents, strict=True):
            stack.enter_context(storage.replacing(file)).write_bytes(content)
    return Export(path, checked.difference)
