"""Which backend a device's name means."""

import functools
import os
import re

import cv2

from darknet_py.backends.cpu.backend import CpuBackend
from darknet_py.backends.cuda.device import Gpu
from darknet_py.engine.self_check import checked_backend
from darknet_py.plan.backend import PRECISIONS, Backend
from darknet_py.support.errors import DarknetError, NoGpuError, remark

_CPU = CpuBackend()


@functools.cache
def open_backend(device: str, precision: str = "fp32", local_rank: int = 0) -> Backend:
    """`device` is auto, cpu, cuda or cuda:N. DARKNET_PY_ARCH lists the GPU architectures to compile for."""
    if precision not in PRECISIONS:
        raise DarknetError(f"Unknown precision {precision!r}. Use fp32, bf16 or fp16.")
    if not (match := re.fullmatch(r"cpu|auto|cuda(?::([0-9]{1,4}))?", device)):
        raise DarknetError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if "OPENCV_FOR_THREADS_NUM" not in os.environ:  # the cores belong to our own threads, each of which calls OpenCV
        cv2.setNumThreads(1)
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
