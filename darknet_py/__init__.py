"""Train and run Darknet networks, from their own .cfg, .data and .weights files."""

from typing import TYPE_CHECKING, Any

from darknet_py.errors import DarknetError

if TYPE_CHECKING:
    from darknet_py.network import Detection, Network, Prediction

__all__ = ["DarknetError", "Detection", "Network", "Prediction"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """NumPy and OpenCV are imported on first use, so that `darknet-py --help` is instant."""
    if name not in __all__:
        raise AttributeError(name)
    from darknet_py import network

    return getattr(network, name)
