"""A network for ncnn, converted from ONNX by pnnx, and run in ncnn to check it."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.support.errors import DarknetError
from darknet_py.support.threads import thread_count


class NcnnModel(NamedTuple):
    param: bytes  # its layers, as text
    weights: bytes


def _converter() -> Path:
    """The program inside the package, which would import PyTorch."""
    spec = importlib.util.find_spec("pnnx")
    assert spec and spec.origin
    return Path(spec.origin).with_name("pnnx.exe" if sys.platform == "win32" else "pnnx")


def to_ncnn(exported: bytes, image_shape: Sequence[int], results: Sequence[str], in_fp16: bool) -> NcnnModel:
    """`image_shape` is CHW. The blobs are named as in the ONNX model."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(exported)
        shape = ",".join(map(str, (1, *image_shape)))
        command = [str(_converter()), "model.onnx", f"inputshape=[{shape}]", f"fp16={int(in_fp16)}"]
        run = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        param, weights = Path(folder, "model.ncnn.param"), Path(folder, "model.ncnn.bin")
        if run.returncode or not (param.exists() and weights.exists()):
            last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise DarknetError(f"pnnx cannot convert this network (status {run.returncode}: {last}). Use ONNX.")
        names = {"in0": "images"} | {f"out{index}": name for index, name in enumerate(results)}
        text = re.sub(r"(?<= )(?:in|out)\d+(?=\s)", lambda blob: names.get(blob[0], blob[0]), param.read_text())
        return NcnnModel(text.encode(), weights.read_bytes())


def run_in_ncnn(model: NcnnModel, images: np.ndarray, results: Sequence[str]) -> list[np.ndarray]:
    """From NHWC images. It has a process of its own, since a layer that was converted wrongly can crash ncnn."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.param").write_bytes(model.param)
        Path(folder, "model.bin").write_bytes(model.weights)
        np.save(Path(folder, "images.npy"), np.ascontiguousarray(images.transpose(0, 3, 1, 2)))
        command = [sys.executable, "-P", str(Path(__file__).with_name("ncnn_run.py")), folder, str(thread_count())]
        run = subprocess.run([*command, *results], stdin=subprocess.DEVNULL, capture_output=True)
        if run.returncode:
            reason = run.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {run.returncode}"
            raise DarknetError(f"ncnn cannot run this network as pnnx converts it ({reason}). Use ONNX.")
        return [np.load(Path(folder, f"{name}.npy")) for name in results]
