"""One GPU through PyCUDA: its memory, and launches of the compiled kernels on the default stream."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from darknet_py import storage
from darknet_py.backends.cuda.architectures import native_targets, parse_targets, usable_targets
from darknet_py.backends.cuda.backend import BoundCall
from darknet_py.backends.cuda.compiler import Nvcc
from darknet_py.backends.cuda.launches import THREADS
from darknet_py.errors import DarknetError, NoGpuError

NON_BLOCKING = 1  # a stream that does not wait for the default one


class Gpu:
    def __init__(self, index: int | None, architectures: str, local_rank: int = 0) -> None:
        """Without an index, the ranks of a host take its GPUs in turn."""
        asked = parse_targets(architectures)
        try:
            from pycuda import driver
        except ImportError as error:
            missing = error.name == "pycuda"
            raise NoGpuError(
                "PyCUDA is not installed; see the `cuda` extra" if missing else f"no CUDA driver: {error}"
            ) from None
        try:
            driver.init()
            count = driver.Device.count()
            index = local_rank % max(count, 1) if index is None else index
            if index >= count:
                raise NoGpuError(f"there is no GPU {index}; {count} found")
            device = driver.Device(index)
            self._context = device.retain_primary_context()
        except driver.Error as error:
            raise NoGpuError(str(error)) from None
        weakref.finalize(self, self._context.detach)  # PyCUDA's destructor would not release it as a primary context
        nvcc, (major, minor) = Nvcc(), device.compute_capability()
        targets = usable_targets(asked, nvcc.supported) if asked else native_targets(10 * major + minor, nvcc.supported)
        if not targets:
            raise NoGpuError(f"this nvcc no longer supports sm_{major}{minor}; an older CUDA toolkit may")
        self.driver = driver
        self.name = f"cuda:{index} ({device.name()})"
        image = nvcc.fatbin(targets)
        self.capacity: int = device.total_memory()
        self.identity = storage.digest(self.name, major, minor, driver.get_driver_version(), image)
        with self.current(f"It is sm_{major}{minor}: does --arch include that, and is the driver as new as nvcc?"):
            self._module = driver.module_from_buffer(image)

    @contextlib.contextmanager
    def current(self, hint: str = "") -> Iterator[None]:
        """Makes the context current on the calling thread, whichever that is."""
        self._context.push()
        try:
            yield
        except self.driver.MemoryError:
            raise DarknetError(f"{self.name} is out of memory. Raise subdivisions in [net], or free the GPU.") from None
        except self.driver.Error as error:
            raise DarknetError(f"{self.name}: {error}. {hint}") from None
        finally:
            self._context.pop()

    def allocate(self, words: int) -> "GpuMemory":
        return GpuMemory(self, words)

    def bind(self, calls: Sequence[BoundCall]) -> Callable[[], None]:
        with self.current():
            launches = [(self._module.get_function(c.kernel).prepare(c.layout), c.grid, c.values) for c in calls]

        def run() -> None:
            with self.current():
                for function, grid, values in launches:
                    function.prepared_call(grid, (THREADS, 1, 1), *values)

        return run


class GpuMemory:
    def __init__(self, gpu: Gpu, words: int) -> None:
        with gpu.current():
            allocation = gpu.driver.mem_alloc(4 * max(words, 1))
            gpu.driver.memset_d32(allocation, 0, words)
        self._gpu, self.address = gpu, int(allocation)
        self._loans: dict[tuple[int, int], tuple[Any, Any, np.ndarray | None]] = {}
        weakref.finalize(self, _free, gpu, allocation, self._loans)

    def write(self, start: int, values: np.ndarray) -> None:
        with self._gpu.current():
            self._gpu.driver.memcpy_htod(self.address + 4 * start, np.ascontiguousarray(values))

    def read(self, start: int, count: int) -> np.ndarray:
        values = np.empty(count, np.float32)
        with self._gpu.current():
            self._gpu.driver.memcpy_dtoh(values, self.address + 4 * start)
        return values

    def lend(self, start: int, count: int, on_device: bool) -> contextlib.AbstractContextManager[Any]:
        """What the loan needs is made once, on this thread, since PyCUDA cannot free it from another."""
        driver = self._gpu.driver
        with self._gpu.current():
            if (start, count) not in self._loans:
                pinned = None if on_device else driver.pagelocked_empty(count, np.float32)
                self._loans[start, count] = driver.Event(), driver.Stream(NON_BLOCKING), pinned
            self._loans[start, count][0].record()
        return self._lent(self.address + 4 * start, count, *self._loans[start, count])

    @contextlib.contextmanager
    def _lent(self, address: int, count: int, written: Any, stream: Any, pinned: np.ndarray | None) -> Iterator[Any]:
        with self._gpu.current():
            written.synchronize()
            if pinned is None:
                interface = {"data": (address, False), "shape": (count,), "typestr": "<f4", "version": 2}
                yield SimpleNamespace(__cuda_array_interface__=interface)
                return
            self._gpu.driver.memcpy_dtoh_async(pinned, address, stream)
            stream.synchronize()
            yield pinned
            self._gpu.driver.memcpy_htod_async(address, pinned, stream)
            stream.synchronize()


def _free(gpu: Gpu, allocation: Any, loans: dict[Any, Any]) -> None:
    with gpu.current():
        loans.clear()
        allocation.free()
