"""Which backend a device's name means."""

import functools
import os
import re

import cv2

from darknet_py.backends.cpu.backend import CpuBackend
from darknet_py.backends.cuda.architectures import Target, parse_targets
from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.backends.cuda.device import Gpu
from darknet_py.engine.self_check import checked_backend
from darknet_py.jit.simd import INT16_LANES, LANES
from darknet_py.plan.backend import PRECISIONS, Backend
from darknet_py.support.errors import DarknetError, GpuFullError, NoGpuError, remark

_CPUS = {precision: CpuBackend(precision) for precision in ("fp32", "int16")}


def _open_gpu(index: int | None, targets: list[Target], precision: str, local_rank: int, training: bool) -> CudaBackend:
    """`auto` is fp32 only if the tensor cores cannot be had. Training needs bf16's range more than fp16's digits."""

    def checked(*precisions: str) -> CudaBackend:
        return checked_backend(gpu := Gpu(index, targets, precisions, local_rank), gpu.identity)

    if precision == "auto":
        try:
            backend = checked(*["bf16"] * training, "fp16", "fp32")
        except (NoGpuError, GpuFullError):
            raise
        except DarknetError as fault:
            remark(f"Trying fp32, since 16 bits failed: {fault}")
        else:
            if backend.precision == "fp32" or backend.tilings:
                return backend
    return checked(precision if precision in PRECISIONS else "fp32")


@functools.cache
def open_backend(device: str, precision: str = "fp32", local_rank: int = 0, training: bool = False) -> Backend:
    """`device` is auto, cpu, cuda or cuda:N. DARKNET_PY_ARCH lists the GPU architectures to compile for."""
    if precision not in ("auto", *_CPUS, *PRECISIONS):
        raise DarknetError(f"Unknown precision {precision!r}. Use auto, fp32, int16, bf16 or fp16.")
    if not (match := re.fullmatch(r"cpu|auto|cuda(?::([0-9]{1,4}))?", device)):
        raise DarknetError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if "OPENCV_FOR_THREADS_NUM" not in os.environ:  # the cores belong to our own threads, each of which calls OpenCV
        cv2.setNumThreads(1)
    if device != "cpu":
        targets = parse_targets(os.environ.get("DARKNET_PY_ARCH", ""))  # a mistyped list is the user's to mend
        try:
            backend = _open_gpu(int(match[1]) if match[1] else None, targets, precision, local_rank, training)
        except DarknetError as cause:
            if device == "auto":
                remark(f"Using the CPU: no usable GPU ({str(cause).rstrip('. ')}).")
            elif isinstance(cause, NoGpuError):
                raise NoGpuError(f"Cannot use {device}: {cause}. --device cpu needs no GPU.") from None
            else:
                raise
        else:
            if precision == "int16":
                remark("The GPU computes in fp32. int16 is for CPUs.")
            return backend
    if precision == "auto":  # unless a vector of int16 products would take several instructions
        precision = "int16" if INT16_LANES >= LANES else "fp32"
    if precision not in _CPUS or (precision == "int16" and not INT16_LANES):
        remark(f"The CPU computes in fp32. {precision} is for {'x86 processors' if precision in _CPUS else 'GPUs'}.")
        precision = "fp32"
    return _CPUS[precision]
