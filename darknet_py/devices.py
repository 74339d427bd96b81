"""Which backend a device's name means, and the checks on a GPU's first use."""

import functools
import os
import re

from darknet_py import storage
from darknet_py.backends.cpu.backend import CpuBackend
from darknet_py.backends.cuda import trials
from darknet_py.backends.cuda.backend import CudaBackend, Device
from darknet_py.backends.cuda.device import Gpu
from darknet_py.engine.self_check import compare_backends
from darknet_py.errors import DarknetError, GpuFullError, NoGpuError, remark
from darknet_py.plan.backend import PRECISIONS, Backend

_CPU = CpuBackend()


@functools.cache
def open_backend(device: str, precision: str = "fp32", local_rank: int = 0) -> Backend:
    """`device` is auto, cpu, cuda or cuda:N. DARKNET_PY_ARCH lists the GPU architectures to compile for."""
    if precision not in PRECISIONS:
        raise DarknetError(f"Unknown precision {precision!r}. Use fp32, bf16 or fp16.")
    if not (match := re.fullmatch(r"cpu|auto|cuda(?::([0-9]{1,4}))?", device)):
        raise DarknetError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if device != "cpu":
        try:
            index = int(match[1]) if match[1] else None
            gpu = Gpu(index, os.environ.get("DARKNET_PY_ARCH", ""), precision, local_rank)
        except NoGpuError as cause:
            if device != "auto":
                raise NoGpuError(f"Cannot use {device}: {cause}. --device cpu needs no GPU.") from None
            remark(f"Using the CPU: no usable GPU ({cause}).")
        else:
            return checked_backend(gpu, gpu.identity)
    if precision != "fp32":
        remark(f"The CPU computes in fp32. {precision} is for GPUs.")
    return _CPU


def checked_backend(device: Device, identity: str) -> CudaBackend:
    """The plain kernels must agree with the CPU, and a fast path is used only if it agrees with them."""
    if storage.recall(passed := f"self_check_{identity}") is None:
        remark(f"Checking {device.name} against the CPU, once.")
        compare_backends(CudaBackend(device, frozenset()), _CPU)
        storage.remember(passed, b"")
    sound = []
    for path in sorted(device.fast_paths):
        if fault := _fault_of(device, path, f"{passed}_{storage.digest(path)}"):
            remark(f"Doing without {path} on {device.name}, after a failed self-check: {fault}. Please report this.")
        else:
            sound.append(path)
    return CudaBackend(device, frozenset(sound))


def _fault_of(device: Device, path: str, key: str) -> str:
    if (known := storage.recall(key)) is not None:
        return known.decode()
    try:
        fault = trials.difference(device, path)
    except GpuFullError:
        raise
    except DarknetError as error:
        fault = str(error).rstrip(". ")
        storage.remember(key, fault.encode())
        try:
            device.allocate(1).read(0, 1)
        except DarknetError:  # a kernel's fault spoils the GPU for the rest of the process
            raise DarknetError(f"Trying {path} failed: {fault}. Run the command again, to do without.") from None
    else:
        storage.remember(key, fault.encode())
    return fault
