"""Compiles kernels/ into one fatbin, and caches it under a key that covers every byte that goes in."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from darknet_py.backends.cuda import tilings
from darknet_py.backends.cuda.architectures import Target
from darknet_py.backends.cuda.formulas import formulas_header
from darknet_py.plan.backend import PRECISIONS
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, NoGpuError, remark
from darknet_py.support.resources import shipped


def kernel_sources() -> dict[str, str]:
    """Each file by name. all.cu includes the others."""
    files = {path.name: path.read_text("utf-8") for path in sorted(shipped("kernels").glob("*.cu*"))}
    includes = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cu"))
    return files | {"formulas.cuh": formulas_header(), "tilings.cuh": tilings.header(), "all.cu": includes}


def write_sources(folder: Path) -> None:
    for name, text in kernel_sources().items():
        (folder / name).write_text(text, "utf-8")


def language_options(precision: str) -> list[str]:
    return ["-std=c++17", f"-DPRECISION={list(PRECISIONS).index(precision)}"]  # see kernels/hardware.cuh


def nvcc_options(precision: str) -> list[str]:
    """Results that are rounded to 16 bits can spare the last bit of a quotient."""
    return [*language_options(precision), *["--prec-div=false"] * (precision != "fp32")]


class Nvcc:
    def __init__(self) -> None:
        roots = [os.environ.get(name, "/usr/local/cuda") for name in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")]
        wheels = sorted(path for folder in sys.path for path in Path(folder).glob("nvidia/cu[0-9]*"))
        # The one that was installed with this Python goes with its PyCUDA, even if the environment is not active.
        folders = [*(f"{root}/bin" for root in (*wheels, sys.prefix)), os.environ.get("PATH", "")]
        path = shutil.which("nvcc", path=os.pathsep.join([*folders, *(f"{root}/bin" for root in roots)]))
        if not path:
            raise NoGpuError("nvcc was not found; see docs/gpu.md")
        self.path = path
        self.version = self._ask("--version")
        self.release = max(map(int, re.findall(r"release (\d+)", self.version)), default=0)
        self.supported = {int(number) for number in re.findall(r"compute_(\d+)", self._ask("--list-gpu-arch"))}

    def _ask(self, option: str) -> str:
        answer = subprocess.run([self.path, option], capture_output=True, text=True, check=False)
        if answer.returncode:
            raise NoGpuError(f"`nvcc {option}` failed; CUDA 11.1 or later is needed")
        return answer.stdout

    def fatbin(self, targets: list[Target], precision: str) -> bytes:
        """PyCUDA's own cache is off: it misses some header edits, and its writes are not atomic."""
        sources = kernel_sources()
        sources["all.cu"] += f'__device__ char title[] = "darknet-py kernels in {precision}";\n'  # names a cached file
        options = [*nvcc_options(precision), *(target.option for target in targets)]
        key = "cuda_" + storage.digest(sources, options, self.version)
        if image := storage.recall(key):
            return image
        from pycuda import compiler, driver

        codes = ", ".join(code for target in targets for code in target.codes)
        remark(f"Compiling the CUDA kernels in {precision} for {codes}, once.")
        with tempfile.TemporaryDirectory() as folder:
            write_sources(Path(folder))
            try:
                image = compiler.compile_plain(
                    sources["all.cu"], [*options, f"-I{folder}"], False, self.path, False, "fatbin"
                )
            except driver.CompileError as error:
                raise DarknetError(
                    f"nvcc could not compile the kernels. Use --device cpu meanwhile.\n{error}"
                ) from None
        storage.remember(key, bytes(image))
        return bytes(image)
