"""A digest of all that a kernel's machine code depends on, under which that code is cached.

Numba's own cache would need Numba imported (half a second), and misses edits to a helper in another file.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding

from darknet_py.formulas import maths
from darknet_py.jit import simd
from darknet_py.jit.arguments import declared_arguments, field_types
from darknet_py.support import storage

# Numba's settings that leave the code as it is. Any other, such as NUMBA_OPT, counts.
_HARMLESS_SETTINGS = ("NUMBA_CACHE_DIR", "NUMBA_NUM_THREADS", "NUMBA_THREADING_LAYER")


class Reach(NamedTuple):
    """Of a value, with every helper and constant that it leads to."""

    digest: str
    functions: frozenset[Callable[..., Any]] = frozenset()


def _joined(own: object, parts: list[Reach]) -> Reach:
    functions = frozenset[Any]().union(*(part.functions for part in parts))
    return Reach(storage.digest(own, [part.digest for part in parts]), functions)


def _reach(value: Any) -> Reach:
    if isinstance(value, FunctionType):
        is_declaration = value.__module__ in (simd.__name__, maths.__name__)
        return Reach(value.__name__) if is_declaration else reach_of(value)
    if isinstance(value, CodeType):
        return _joined((value.co_code, value.co_names), [_reach(constant) for constant in value.co_consts])
    if isinstance(value, tuple):
        return _joined(getattr(value, "_fields", ()), [_reach(item) for item in value])
    if isinstance(value, np.ndarray):
        return Reach(storage.digest(value.dtype, value.shape, value.tobytes()))
    if hasattr(value, "_field_defaults"):  # a NamedTuple's class
        return Reach(repr((value._fields, value._field_defaults)))
    return Reach(repr(getattr(value, "__name__", value)))


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if type(inner) is CodeType for name in _names_in(inner))]


@functools.cache
def reach_of(function: Any) -> Reach:
    names = _names_in(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if module.__name__ not in ("math", "numpy"):  # Numba has its own versions of these
            values += [vars(module)[name] for name in names if name in vars(module)]
    values += [function.__defaults__, tuple((function.__kwdefaults__ or {}).items()), function.__code__]
    digest, functions = _joined(function.__dict__, list(map(_reach, values)))
    return Reach(digest, functions | {function})


@functools.cache
def toolchain() -> str:
    numba = importlib.util.find_spec("numba")
    files = [
        Path(__file__).with_name(f"{name}.py")
        for name in ("simd", "lowering", "product", "compiler", "linking", "machine")
    ]
    files += Path(numba.origin).parent.glob("_version.py") if numba and numba.origin else ()
    settings = sorted(x for x in os.environ.items() if x[0].startswith("NUMBA_") and x[0] not in _HARMLESS_SETTINGS)
    processor = binding.get_process_triple(), binding.get_host_cpu_name(), simd.HOST_FEATURES.flatten(), simd.LANES
    sources = [file.read_bytes() for file in files]
    return storage.digest(sources, settings, processor, llvmlite.__version__, sys.version_info[:2])


def symbol_of(function: Callable[..., None]) -> str:
    arguments = field_types(declared_arguments(function))
    return f"{function.__name__}_{storage.digest(toolchain(), arguments, reach_of(function).digest)}"
