"""Kernels: their registry, their fingerprints, and loading their machine code.

Numba's own cache would need Numba imported (half a second), and misses edits to a helper in another file.
"""

import functools
import sys
import threading
import time
import typing
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import llvmlite
from llvmlite import binding

from darknet_py import storage
from darknet_py.errors import remark
from darknet_py.formulas import maths
from darknet_py.jit import simd

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
_KERNELS: list["Kernel[Any]"] = []
_LOADING = threading.Lock()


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
        with _LOADING:
            if not self._address:
                if not self._recall():
                    # All that are likely to follow, so that the user waits once.
                    likely = (k for k in _KERNELS if isinstance(self, TrainingKernel) or type(k) is Kernel)
                    _compile([kernel for kernel in likely if not kernel._recall()])
                _engine().add_object_file(binding.ObjectFileRef.from_data(self._code))
                _engine().finalize_object()
                self._address = _engine().get_function_address(self._symbol)
        return self._address

    def _recall(self) -> bool:
        self._code = self._code or storage.recall(self._symbol)
        return self._code is not None

    @functools.cached_property
    def _symbol(self) -> str:
        layout = _layout(next(iter(typing.get_type_hints(self.function).values())))
        return f"{self.function.__name__}_{storage.digest(_toolchain(), layout, _survey(self.function)[0])}"


class TrainingKernel(Kernel[Arguments]):
    """One that inference need not wait for."""


def _layout(hint: Any) -> Any:
    fields = typing.get_type_hints(hint) if hasattr(hint, "_fields") else {}
    return [(name, _layout(field)) for name, field in fields.items()] or repr(hint)


@functools.lru_cache(maxsize=None, typed=True)
def _survey(value: Any) -> tuple[str, frozenset[Callable[..., Any]]]:
    """A digest of a function with every helper and constant that it reaches, and the functions among those."""
    if isinstance(value, FunctionType) and value.__module__ not in (simd.__name__, maths.__name__):
        code = value.__code__
        parts = [_survey(value.__globals__[name]) for name in code.co_names if name in value.__globals__]
        own = (code.co_code, code.co_consts, code.co_names, value.__dict__)
        functions = frozenset([value])
    elif isinstance(value, tuple):
        parts, own, functions = [_survey(item) for item in value], None, frozenset()
    else:
        return repr(getattr(value, "_fields", getattr(value, "__name__", value))), frozenset()
    return storage.digest(own, [part[0] for part in parts]), functions.union(*(part[1] for part in parts))


@functools.cache
def _toolchain() -> str:
    sources = [
        Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("simd", "lowering", "product", "compiler")
    ]
    processor = binding.get_process_triple(), binding.get_host_cpu_name(), simd.HOST_FEATURES.flatten(), simd.LANES
    return storage.digest(sources, processor, llvmlite.__version__, sys.version_info[:2])


def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=simd.HOST_FEATURES.flatten(), opt=3, jit=True
    )


@functools.cache
def _engine() -> binding.ExecutionEngine:
    machine = _machine()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def _compile(kernels: list[Kernel[Any]]) -> None:
    remark(f"Compiling {len(kernels)} CPU kernels for this processor. This takes up to a minute, once.")
    began = time.monotonic()
    from darknet_py.jit.compiler import compile_kernel

    for kernel in kernels:
        kernel._code = compile_kernel(kernel.function, _survey(kernel.function)[1], kernel._symbol, _machine())
        storage.remember(kernel._symbol, kernel._code)
    remark(f"Compiled in {time.monotonic() - began:.0f} s.")
