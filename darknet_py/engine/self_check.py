"""A GPU's first use: its plain kernels must agree with the CPU, and each fast path with the plain kernels."""

import functools
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from typing import NamedTuple

import numpy as np

from darknet_py.backends.cpu.backend import CpuBackend
from darknet_py.backends.cuda.backend import CudaBackend, Device
from darknet_py.engine import exercises
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, GpuFullError, remark

Results = Mapping[str, np.ndarray]


class Tolerance(NamedTuple):
    norm: float  # its order
    fraction: float  # of the expected values' norm, that the difference may have


# In float32, rounding gives a thousandth of this. In 16 bits it also changes which tap some pools take, and gives up to
# a third of it.
AGAINST_THE_CPU = {"fp32": Tolerance(np.inf, 2e-3), "bf16": Tolerance(2, 0.25), "fp16": Tolerance(2, 0.25)}
# The paths differ only where a rounding tips the other way.
AGAINST_PLAIN = {"fp32": Tolerance(np.inf, 1e-4), "bf16": Tolerance(np.inf, 2e-2), "fp16": Tolerance(np.inf, 4e-3)}


def _difference(found: Results, expected: Results, tolerance: Tolerance) -> str:
    """The first result that differs, or ""."""
    for name, values in found.items():
        error, size = (np.linalg.norm(x.ravel(), tolerance.norm) for x in (values - expected[name], expected[name]))
        if not error <= tolerance.fraction * size:
            return f"{name} differs by {error / max(float(size), 1e-30):.1e} of its size"
    return ""


def checked_backend(device: Device, identity: str) -> CudaBackend:
    """With the fast paths that are sound. Verdicts are remembered under `identity`."""
    plain = CudaBackend(device, frozenset())
    if storage.recall(passed := f"self_check_{identity}") is None:
        remark(f"Checking {device.name} against the CPU, once.")
        found, expected = exercises.small_network(plain), exercises.small_network(CpuBackend())
        if fault := _difference(found, expected, AGAINST_THE_CPU[device.precision]):
            raise DarknetError(
                f"{device.name} fails its self-check against the CPU: {fault}. "
                "Its results cannot be trusted. Use --device cpu, and please report this with the GPU's name."
            )
        storage.remember(passed, b"")
    plain_results, sound = functools.cache(lambda: exercises.single_layers(plain)), []
    for path in sorted(device.fast_paths):
        if fault := _fault_of(device, path, f"{passed}_{storage.digest(path)}", plain_results):
            remark(f"Doing without {path} on {device.name}, after a failed self-check: {fault}. Please report this.")
        else:
            sound.append(path)
    return CudaBackend(device, frozenset(sound))


def _results(device: Device, path: str) -> Iterator[Results]:
    """With one fast path, and then with each of its tilings alone."""
    fast = CudaBackend(device, frozenset([path]))
    yield exercises.single_layers(fast)
    for tiling in fast.tilings:
        fast.tilings, fast.processors = [tiling], 1
        yield exercises.single_layers(fast, [exercises.TILED])


def _fault_of(device: Device, path: str, key: str, plain_results: Callable[[], Results]) -> str:
    """A wrong result is remembered for good. A failure may pass, so it is tried again the next day."""
    today = f"{key}_{date.today()}"
    if (known := storage.recall(today) or storage.recall(key)) is not None:
        return known.decode()
    expected = plain_results()
    try:
        faults = (_difference(found, expected, AGAINST_PLAIN[device.precision]) for found in _results(device, path))
        fault = next(filter(None, faults), "")
    except GpuFullError:
        raise
    except DarknetError as error:
        fault = str(error).rstrip(". ")
        storage.remember(today, fault.encode())
        try:
            device.allocate(1).read(0, 1)
        except DarknetError:  # a kernel's fault spoils the GPU for the rest of the process
            raise DarknetError(f"Trying {path} failed: {fault}. Run the command again, to do without.") from None
    else:
        storage.remember(key, fault.encode())
    return fault
