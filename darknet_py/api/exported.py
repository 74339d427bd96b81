"""An exported ONNX file as a task, so that `test`, `detect` and `classify` can run it."""

from pathlib import Path

import numpy as np

from darknet_py.api.exporting import require_packages
from darknet_py.api.setup import Setup
from darknet_py.export.description import read_description
from darknet_py.export.runtime import Session
from darknet_py.export.stand_ins import ExportedEngine
from darknet_py.support.errors import DarknetError
from darknet_py.tasks.detect.selection import Selection
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.inference import Inferred
from darknet_py.tasks.table import task_for
from darknet_py.tasks.task import Task


class _Suppressed(Detect):
    """For a file that gives final boxes, by limits that were fixed when it was written."""

    engine: ExportedEngine

    def _selected(self, inferred: Inferred, selection: Selection, unit: np.ndarray | int = 1) -> np.ndarray:
        """At the file's own overlap, which removes nothing more, except where boxes of different tiles meet."""
        assert self.engine.form.suppression
        return super()._selected(inferred, selection._replace(nms=self.engine.form.suppression.nms_thresh), unit)


def open_exported(path: Path, weights: Path | None, setup: Setup) -> Task:
    """It runs in ONNX Runtime, with the size, the fit and the names that the file states."""
    if weights or setup.overrides or setup.precision != "auto" or setup.device not in ("auto", "cpu"):
        raise DarknetError(
            f"{path} is an exported model, which runs on the CPU as it was written. Give it no weights, device or "
            "precision, and no option that changes [net]."
        )
    require_packages("Running an ONNX file", "onnxruntime")
    content = path.read_bytes()
    try:
        session = Session(content)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's have no base class of their own
        reason = str(error).strip().rpartition(" : ")[2].partition("\n")[0].rstrip(".")
        raise DarknetError(f"{path}: ONNX Runtime cannot load it ({reason}). Is it a whole ONNX file?") from None
    try:
        about = read_description(session.about)
        engine = ExportedEngine(path, session, about)
    except (KeyError, TypeError, ValueError):
        raise DarknetError(
            f"{path} does not have the metadata and outputs that `darknet-py export` writes, so its fit and classes "
            "are unknown. Use a file from that command."
        ) from None
    return _Suppressed(engine, about.names) if about.form.suppression else task_for(engine, about.names)
