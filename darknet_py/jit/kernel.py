"""Kernels: their registry, and getting their machine code from the cache or the compiler."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from darknet_py.jit import machine, simd
from darknet_py.jit.fingerprint import reach_of, symbol_of
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
_KERNELS: list["Kernel[Any]"] = []
_LOADING = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(before=_LOADING.acquire, after_in_parent=_LOADING.release, after_in_child=_LOADING.release)


class Step(NamedTuple):
    """A kernel's tasks, which may run in any order and at once. Each has `scratch` floats to itself."""

    kernel: "Kernel[Any]"
    arguments: tuple[Any, ...]
    tasks: int
    scratch: int


class Kernel(Generic[Arguments]):
    """Decorates `function(arguments, task, scratch)`. The arguments are a NamedTuple of numbers and pointers."""

    def __init__(self, function: Callable[[Arguments, int, simd.Floats], None]) -> None:
        self.function = function
        self._code: bytes | None = None
        self._address = 0
        _KERNELS.append(self)

    def over(self, tasks: int, arguments: Arguments, scratch: int = 0) -> Step:
        return Step(self, arguments, tasks, scratch)

    @property
    def address(self) -> int:
        if not self._address:
            with _LOADING:
                if not self._recall():
                    # All that are likely to follow, so that the user waits once.
                    likely = (k for k in _KERNELS if isinstance(self, TrainingKernel) or type(k) is Kernel)
                    _compile([kernel for kernel in likely if not kernel._recall()])
                assert self._code
                self._address = self._address or machine.load(self._code, symbol_of(self.function))
        return self._address

    def _recall(self) -> bool:
        self._code = self._code or storage.recall(symbol_of(self.function))
        return self._code is not None


class TrainingKernel(Kernel[Arguments]):
    """One that inference need not wait for."""


def _object_code(function: Callable[..., None], symbol: str) -> bytes:
    from darknet_py.jit.compiler import compile_kernel

    return compile_kernel(function, reach_of(function).functions, symbol, machine.target_machine())


def check_compiler() -> None:
    """No code is used or cached unless the same compiler gets a few known results right."""
    from importlib import metadata

    from darknet_py.jit import canary

    try:
        symbol = f"canary_{os.urandom(8).hex()}"
        if canary.sings(machine.load(_object_code(canary.canary, symbol), symbol)):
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
    remark(f"Compiling {len(kernels)} CPU kernels for this processor. This takes up to a minute, once.")
    began = time.monotonic()
    check_compiler()
    for kernel in kernels:
        kernel._code = _object_code(kernel.function, symbol := symbol_of(kernel.function))
        storage.remember(symbol, kernel._code)
    remark(f"Compiled in {time.monotonic() - began:.0f} s.")
