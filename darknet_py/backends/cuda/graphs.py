"""CUDA graphs, which replay many launches for the price of one. PyCUDA has none, so this calls the driver itself."""

import ctypes
import functools
import sys
from collections.abc import Callable

from darknet_py.support.errors import DarknetError

RELAXED = 2  # a capture mode that lets other threads, and the garbage collector, go on using the driver


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise DarknetError(f"{name} failed with CUDA error {status}.")


def available() -> bool:
    return hasattr(_driver(), "cuGraphInstantiateWithFlags")  # from CUDA 11.4


def capture(stream: int, launch: Callable[[], None]) -> int:
    """A graph of what `launch` puts on the stream, none of which runs now."""
    recorded, graph = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuStreamBeginCapture_v2", ctypes.c_void_p(stream), RELAXED)
    try:
        launch()
    finally:
        _call("cuStreamEndCapture", ctypes.c_void_p(stream), ctypes.byref(recorded))
    try:
        _call("cuGraphInstantiateWithFlags", ctypes.byref(graph), recorded, ctypes.c_ulonglong(0))
    finally:
        _call("cuGraphDestroy", recorded)
    return graph.value or 0


def replay(graph: int, stream: int) -> None:
    _call("cuGraphLaunch", ctypes.c_void_p(graph), ctypes.c_void_p(stream))


def destroy(graph: int) -> None:
    _driver().cuGraphExecDestroy(ctypes.c_void_p(graph))  # after a fault it fails too, and says nothing new
