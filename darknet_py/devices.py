"""Which backend a device's name means."""

import functools
import os
import re

from darknet_py import storage
from darknet_py.backends.cpu.backend import CpuBackend
from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.backends.cuda.device import Gpu
from darknet_py.engine.self_check import compare_backends
from darknet_py.errors import DarknetError, NoGpuError, remark
from darknet_py.plan.backend import Backend

_CPU = CpuBackend()


@functools.cache
def open_backend(device: str, local_rank: int = 0) -> Backend:
    """`device` is auto, cpu, cuda or cuda:N. DARKNET_PY_ARCH lists the GPU architectures to compile for."""
    if device == "cpu":
        return _CPU
    if not (match := re.fullmatch(r"auto|cuda(?::([0-9]{1,4}))?", device)):
        raise DarknetError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    try:
        gpu = Gpu(int(match[1]) if match[1] else None, os.environ.get("DARKNET_PY_ARCH", ""), local_rank)
    except NoGpuError as cause:
        if device != "auto":
            raise NoGpuError(f"Cannot use {device}: {cause}. --device cpu needs no GPU.") from None
        remark(f"Using the CPU: no usable GPU ({cause}).")
        return _CPU
    backend, passed = CudaBackend(gpu), f"self_check_{gpu.identity}"
    if storage.recall(passed) is None:
        remark(f"Checking {gpu.name} against the CPU, once.")
        compare_backends(backend, _CPU)
        storage.remember(passed, b"")
    return backend
