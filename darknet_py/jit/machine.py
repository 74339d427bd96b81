"""Loads a kernel's object code into this process, and calls it."""

import ctypes
import functools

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


def call(address: int, arguments: np.ndarray, task: int, scratch: np.ndarray) -> None:
    """Runs one task on this thread, without the GIL."""
    unused = ctypes.byref(ctypes.c_int64())
    _ENTRY(address)(unused, unused, arguments.ctypes.data, task, scratch.ctypes.data)
