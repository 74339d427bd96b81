"""Train and run Darknet networks, from their own .cfg, .data and .weights files."""

import importlib
from typing import TYPE_CHECKING, Any

from darknet_py.support.errors import DarknetError
from darknet_py.support.threads import set_threads
from darknet_py.support.version import __version__

if TYPE_CHECKING:
    from darknet_py.api.checking import CheckReport, check
    from darknet_py.api.comparing import RunSummary, compare
    from darknet_py.api.exporting import Export
    from darknet_py.api.files import FileResult
    from darknet_py.api.models import Published, models
    from darknet_py.api.network import Network
    from darknet_py.api.projects import Project, new
    from darknet_py.api.tools import Anchors, Verification, calc_anchors, partial, sample, verify_dilated
    from darknet_py.api.training import Progress, show_images, train
    from darknet_py.api.video import Frame
    from darknet_py.tasks.classify.metrics import ClassifierEvaluation
    from darknet_py.tasks.classify.task import Prediction
    from darknet_py.tasks.detect.metrics import DetectorEvaluation
    from darknet_py.tasks.detect.results import Detection
    from darknet_py.tasks.flow.metrics import FlowEvaluation

__all__ = [
    "Anchors",
    "CheckReport",
    "ClassifierEvaluation",
    "DarknetError",
    "Detection",
    "DetectorEvaluation",
    "Export",
    "FileResult",
    "FlowEvaluation",
    "Frame",
    "Network",
    "Prediction",
    "Progress",
    "Project",
    "Published",
    "RunSummary",
    "Verification",
    "__version__",
    "calc_anchors",
    "check",
    "compare",
    "models",
    "new",
    "partial",
    "sample",
    "set_threads",
    "show_images",
    "train",
    "verify_dilated",
]
_MODULES = {
    "api.checking": ("CheckReport", "check"),
    "api.comparing": ("RunSummary", "compare"),
    "api.models": ("Published", "models"),
    "api.exporting": ("Export",),
    "api.files": ("FileResult",),
    "api.network": ("Network",),
    "api.projects": ("Project", "new"),
    "api.tools": ("Anchors", "Verification", "calc_anchors", "partial", "sample", "verify_dilated"),
    "api.training": ("Progress", "show_images", "train"),
    "api.video": ("Frame",),
    "tasks.classify.metrics": ("ClassifierEvaluation",),
    "tasks.classify.task": ("Prediction",),
    "tasks.detect.metrics": ("DetectorEvaluation",),
    "tasks.detect.results": ("Detection",),
    "tasks.flow.metrics": ("FlowEvaluation",),
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> Any:
        """NumPy and OpenCV are imported on first use, so that `darknet-py --help` is instant."""
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"darknet_py.{module}"), name)
        raise AttributeError(f"module 'darknet_py' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
