"""Loads a kernel's object code into this process, and calls it."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from llvmlite import binding

from darknet_py.jit import simd

# Numba's convention: places for the result and for an exception, then the arguments, the task and the scratch space.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)


def target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=simd.HOST_FEATURES.flatten(), opt=3, jit=True
    )


@functools.cache
def _loader() -> binding.ExecutionEngine:
    machine = target_machine()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def load(code: bytes, symbol: str) -> int:
    """Returns the symbol's address."""
    _loader().add_object_file(binding.ObjectFileRef.from_data(code))
    _loader().finalize_object()
    return int(_loader().get_function_address(symbol))


def bound(address: int, arguments: np.ndarray, task: int, scratch: np.ndarray) -> Callable[[], object]:
    """The function runs one task on its caller's thread, without the GIL. It keeps both arrays alive."""
    unused, pointers = ctypes.byref(ctypes.c_int64()), [a.ctypes.data_as(ctypes.c_void_p) for a in (arguments, scratch)]
    return functools.partial(_ENTRY(address), unused, unused, pointers[0], task, pointers[1])
