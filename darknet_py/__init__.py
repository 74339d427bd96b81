"""Train and run Darknet networks, from their own .cfg, .data and .weights files."""

import importlib
from typing import TYPE_CHECKING, Any

from darknet_py.errors import DarknetError

if TYPE_CHECKING:
    from darknet_py.network import Detection, Network, Prediction
    from darknet_py.training.api import train
    from darknet_py.training.run import Progress

__all__ = ["DarknetError", "Detection", "Network", "Prediction", "Progress", "train"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """NumPy and OpenCV are imported on first use, so that `darknet-py --help` is instant."""
    if name not in __all__:
        raise AttributeError(name)
    module = {"train": "training.api", "Progress": "training.run"}.get(name, "network")
    return getattr(importlib.import_module(f"darknet_py.{module}"), name)
