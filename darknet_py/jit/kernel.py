"""Kernels, and getting their machine code from the cache or the compiler."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from darknet_py.jit import machine, simd
from darknet_py.jit.fingerprint import symbol_of, toolchain
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark

_WANTED: set["Kernel[Any]"] = set()  # by any plan so far. They are compiled together, so that the user waits once
_LOADING = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(before=_LOADING.acquire, after_in_parent=_LOADING.release, after_in_child=_LOADING.release)


class Step(NamedTuple):
    """A kernel's tasks, which may run in any order and at once. Each has `scratch` floats to itself."""

    kernel: "Kernel[Any]"
    arguments: tuple[Any, ...]
    tasks: int
    scratch: int
    shift: Any = 0  # added to the packed arguments, so that steps which differ only in their addresses share those


class Kernel[Arguments: tuple[Any, ...]]:
    """Decorates `function(arguments, task, scratch)`. The arguments are a NamedTuple of numbers and pointers."""

    def __init__(self, function: Callable[[Arguments, int, simd.Floats], None]) -> None:
        self.function = function
        self._code: bytes | None = None
        self._address = 0

    def over(self, tasks: int, arguments: Arguments, scratch: int = 0) -> Step:
        want(self)
        return Step(self, arguments, tasks, scratch)

    @property
    def address(self) -> int:
        if not self._address:
            with _LOADING:
                if not self._recall():
                    with storage.turn_at(f"compiling_{toolchain()}"):  # another process may be at the same kernels
                        _compile([kernel for kernel in _WANTED | {self} if not kernel._recall()])
                assert self._code
                self._address = self._address or machine.load(self._code, symbol_of(self.function))
        return self._address

    def _recall(self) -> bool:
        self._code = self._code or storage.recall(symbol_of(self.function))
        return self._code is not None


def want(*kernels: Kernel[Any]) -> None:
    _WANTED.update(kernels)


@functools.cache
def check_compiler() -> None:
    """No code is used or cached unless the same compiler gets a few known results right."""
    from importlib import metadata

    from darknet_py.jit import canary, workshop

    try:
        symbol = f"canary_{os.urandom(8).hex()}"
        if canary.sings(machine.load(workshop.object_code(canary.canary, symbol), symbol)):
            return
        fault = "gives wrong results"
    except MemoryError:
        raise
    except Exception as error:
        fault = f"fails ({type(error).__name__}: {str(error).strip()[:200]})"
    raise DarknetError(
        f"Compiling with Numba {metadata.version('numba')} {fault}. Unset any NUMBA_ variables, and install "
        "darknet-py again, which brings a version that it was tested with."
    )


def _compile(kernels: list[Kernel[Any]]) -> None:
    from darknet_py.jit import workshop

    if not kernels:
        return
    remark(f"Compiling {len(kernels)} CPU kernel{'s' * (len(kernels) > 1)} for this processor, once.")
    codes = workshop.compile_all([kernel.function for kernel in kernels], first=check_compiler)
    for kernel in kernels:
        kernel._code = codes[kernel.function]
        storage.remember(symbol_of(kernel.function), kernel._code)
