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
from darknet_py.backends.cuda.compiler import kernel_sources, write_sources
from darknet_py.backends.cuda.launches import THREADS

HERE = Path(__file__).parent
KERNELS = re.findall(r"^KERNEL (\w+)", "\n".join(kernel_sources().values()), re.MULTILINE)


def build_library(folder, name, *extra_files, edit=("", "")):
    """`edit` replaces text in the kernels, to plant a fault."""
    if not shutil.which("g++"):
        pytest.skip("emulating the CUDA kernels needs g++")
    write_sources(folder)
    for path in folder.glob("*.cu") if edit[0] else ():
        path.write_text(path.read_text().replace(*edit))
    exports = "".join(f"EMULATE({kernel})\n" for kernel in KERNELS)
    (folder / "main.cpp").write_text(f'#include "emulator.h"\n#include "all.cu"\n{exports}')
    flags = ["-std=c++17", "-O2", "-U_FORTIFY_SOURCE", "-fvisibility=hidden", "-shared", "-fPIC", f"-I{HERE}"]
    subprocess.run(["g++", *flags, "main.cpp", *extra_files, "-o", name], cwd=folder, check=True)
    return folder / name


@functools.cache
def load_library(edit=("", "")):
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.PyDLL(str(build_library(Path(folder), "kernels.so", edit=edit)))  # keeps the GIL: one at a time


class EmulatedDevice:
    name, capacity = "emulated GPU", 16 << 30

    def __init__(self, edit=("", "")):
        self.library, self.launched = load_library(edit), set()

    def allocate(self, words):
        return HostMemory(words)

    def bind(self, calls):
        def run():
            for call in calls:
                buffer, kernel = struct.pack(call.layout, *call.values), getattr(self.library, f"emulate_{call.kernel}")
                status = kernel(*call.grid, THREADS, buffer, ctypes.c_size_t(len(buffer)))
                assert status == 0, f"{call.kernel} ended with status {status}: see emulator.h"
                self.launched.add(call.kernel)

        return run
