"""The real kernels and the real CUDA backend, on a Device that is the CPU."""

import ctypes
import functools
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from darknet_py.backends.cpu.backend import HostMemory
from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.backends.cuda.calls import TENSOR_CORES, THREADS, WARPGROUPS, WIDE_ACCESSES
from darknet_py.backends.cuda.compiler import kernel_sources, language_options
from darknet_py.support import storage

EMULATOR = Path(__file__).parent / "emulator"
FLAGS = [
    *("-O2", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fvisibility=hidden", "-shared", "-fPIC", f"-I{EMULATOR}"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),  # as a GPU would fault
]


@functools.cache
def library_bytes(precision, edit):
    """The kernels, with `edit` replacing text in them to plant a fault. They are cached, as the product's are."""
    if not shutil.which("g++"):
        pytest.skip("emulating the CUDA kernels needs g++")
    sources = {name: text.replace(*edit) for name, text in kernel_sources().items()}
    assert not edit[0] or sources != kernel_sources()
    emulator = [path.read_bytes() for path in sorted(EMULATOR.glob("*.h"))]
    key = f"emulated_{storage.digest(sources, precision, FLAGS, emulator)}"
    with storage.turn_at(key):
        if not (library := storage.recall(key)):
            storage.remember(key, library := _compiled(sources, precision))
    return library


def _compiled(sources, precision):
    compiler, start = ["g++", *language_options(precision), *FLAGS], '#include "hardware.h"\n#include "all.cu"\n'
    with tempfile.TemporaryDirectory() as folder:
        for name, text in sources.items():
            Path(folder, name).write_text(text)
        expanded = subprocess.check_output([*compiler, "-E", "-xc++", "-"], input=start, cwd=folder, text=True)
        exports = "".join(f"EMULATE({name})\n" for name in re.findall(r"\(\(used\)\) void\s+(\w+)", expanded))
        Path(folder, "main.cpp").write_text(start + exports)
        subprocess.run([*compiler, "main.cpp", "-o", "built.so"], cwd=folder, check=True)
        return Path(folder, "built.so").read_bytes()


def stand_in_driver(folder, stub, *precisions):
    """The environment in which real PyCUDA launches the emulated kernels. `stub` is a libcuda with all its names."""
    if not (driver := folder / "driver.so").exists():
        command = ["g++", "-std=c++17", "-shared", "-fPIC", EMULATOR / "driver.cpp", "-Wl,-soname,libcuda.so.1"]
        subprocess.run([*command, "-o", driver], check=True)
    for precision in precisions:
        (folder / f"{precision}.so").write_bytes(library_bytes(precision, ("", "")))
    return {"LD_PRELOAD": f"{driver} {stub}", "STAND_IN_KERNELS": str(folder)}


def kernel_names(precision):
    return {name.decode() for name in re.findall(rb"(?<=\0)emulate_(\w+)\0", library_bytes(precision, ("", "")))}


@functools.cache
def load_library(precision, edit):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(library_bytes(precision, edit))
        return ctypes.PyDLL(file.name)  # keeps the GIL: one kernel at a time


def in_the_worst_order(calls):
    """A call that is aside runs only when another waits for it."""
    aside = {}
    for index, call in enumerate(calls):
        if call.aside:
            aside[index] = call
        else:
            yield from [aside.pop(other) for other in list(aside) if call.after is not None and other <= call.after]
            yield call
    yield from aside.values()


class EmulatedDevice:
    name, capacity, processors = "emulated GPU", 16 << 30, 4

    def __init__(self, precision="fp32", edit=("", "")):
        self.precision, self.library, self.launched = precision, load_library(precision, edit), set()
        self.fast_paths = frozenset([WIDE_ACCESSES, *[TENSOR_CORES, WARPGROUPS] * (precision != "fp32")])

    def allocate(self, floats):
        return HostMemory(floats)

    def bind(self, calls, replay):
        def run():
            for call in in_the_worst_order(calls):
                buffer, kernel = struct.pack(call.layout, *call.values), getattr(self.library, f"emulate_{call.kernel}")
                status = kernel(*call.grid, THREADS, call.shared_bytes, buffer, ctypes.c_size_t(len(buffer)))
                assert status == 0, f"{call.kernel} ended with status {status}: see emulator/threads.h"
                self.launched.add(call.kernel)

        return run


def emulated(precision="fp32", edit=("", "")):
    """With every fast path."""
    device = EmulatedDevice(precision, edit)
    return CudaBackend(device, device.fast_paths)
