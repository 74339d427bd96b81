"""One GPU through PyCUDA: its kernels, and the stream on which they are launched in order."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from darknet_py.backends.cuda import graphs
from darknet_py.backends.cuda.architectures import (
    Target,
    has_tensor_cores,
    native_targets,
    usable_targets,
    with_warpgroups,
)
from darknet_py.backends.cuda.backend import BoundCall
from darknet_py.backends.cuda.calls import GRAPH_REPLAY, TENSOR_CORES, THREADS, WARPGROUPS, WIDE_ACCESSES
from darknet_py.backends.cuda.compiler import Nvcc
from darknet_py.backends.cuda.memory import GpuMemory
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, GpuFullError, NoGpuError

NON_BLOCKING = 1  # a stream that does not wait for the default one
FEWEST_REPLAYED = 4  # launches


class Gpu:
    def __init__(self, index: int | None, asked: list[Target], precisions: Sequence[str], local_rank: int = 0) -> None:
        """Without an index, the ranks of a host take its GPUs in turn.

        It takes the first of the precisions that its tensor cores have, or else the last.
        """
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
        targets = with_warpgroups(targets) if nvcc.release >= 12 else targets
        fast = [name for name in precisions if has_tensor_cores(targets, 10 * major + minor, name)]
        self.driver, self.precision = driver, [*fast, precisions[-1]][0]
        self.name = f"cuda:{index} ({device.name()})"
        image = nvcc.fatbin(targets, self.precision)
        self.capacity: int = device.total_memory()
        self.processors: int = device.get_attribute(driver.device_attribute.MULTIPROCESSOR_COUNT)
        self.fast_paths = frozenset([WIDE_ACCESSES, *[TENSOR_CORES] * bool(fast), *[GRAPH_REPLAY] * graphs.available()])
        if fast and (major, minor) == (9, 0) and any("sm_90a" in target.codes for target in targets):
            self.fast_paths |= {WARPGROUPS}
        host_code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        self.identity = storage.digest(self.name, major, minor, driver.get_driver_version(), image, host_code)
        with self.current(f"It is sm_{major}{minor}: does --arch include that, and is the driver as new as nvcc?"):
            self._module = driver.module_from_buffer(image)
            self.stream = self.new_stream()
        self._shared_limits = Counter[str]()  # the bytes that each kernel has been allowed

    @contextlib.contextmanager
    def current(self, hint: str = "") -> Iterator[None]:
        """Makes the context current on the calling thread, whichever that is."""
        self._context.push()
        try:
            yield
        except self.driver.MemoryError:
            raise GpuFullError(f"{self.name} is out of memory. Raise subdivisions in [net], or free the GPU.") from None
        except self.driver.Error as error:
            raise DarknetError(f"{self.name}: {error}. {hint}") from None
        finally:
            self._context.pop()

    def new_stream(self) -> Any:
        return self.driver.Stream(NON_BLOCKING)

    def allocate(self, floats: int) -> GpuMemory:
        return GpuMemory(self, floats)

    def bind(self, calls: Sequence[BoundCall], replay: bool) -> Callable[[], None]:
        with self.current():
            functions = [self._module.get_function(call.kernel).prepare(call.layout) for call in calls]
            for function, call in zip(functions, calls, strict=True):
                if call.shared_bytes > self._shared_limits[call.kernel]:  # which holds for its earlier calls too
                    self._shared_limits[call.kernel] = call.shared_bytes
                    function.set_attribute(
                        self.driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, call.shared_bytes
                    )
        return _Sequence(self, list(zip(functions, calls, strict=True)), replay and len(calls) >= FEWEST_REPLAYED)


class _Sequence:
    """Launches in order. With `replay`, they become a graph of two lanes when they prove to be wanted a second time."""

    def __init__(self, gpu: Gpu, launches: list[tuple[Any, BoundCall]], replay: bool) -> None:
        self._gpu, self._launches, self._replay = gpu, launches, replay
        self._has_run, self._graph = False, 0

    def _record(self, main: Any, aside: Any) -> None:
        def mark(stream: Any) -> Any:
            return self._gpu.driver.Event(self._gpu.driver.event_flags.DISABLE_TIMING).record(stream)

        awaited, ends = {call.after for _, call in self._launches}, dict[int, Any]()
        aside.wait_for_event(mark(main))  # which brings it into the capture
        for index, (function, call) in enumerate(self._launches):
            stream = aside if call.aside else main
            if call.after is not None:
                stream.wait_for_event(ends[call.after])
            _launch(function, call, stream)
            if index in awaited:
                ends[index] = mark(stream)
        main.wait_for_event(mark(aside))

    def _capture(self) -> None:
        main, aside = self._gpu.new_stream(), self._gpu.new_stream()  # other threads may be launching on the GPU's own
        self._graph = graphs.capture(main.handle, lambda: self._record(main, aside))
        weakref.finalize(self, _destroy, self._gpu, self._graph)

    def __call__(self) -> None:
        with self._gpu.current():
            if self._replay and self._has_run and not self._graph:
                self._capture()
            if self._graph:
                graphs.replay(self._graph, self._gpu.stream.handle)
            else:
                for function, call in self._launches:
                    _launch(function, call, self._gpu.stream)
        self._has_run = True


def _launch(function: Any, call: BoundCall, stream: Any) -> None:
    function.prepared_async_call(call.grid, (THREADS, 1, 1), stream, *call.values, shared_size=call.shared_bytes)


def _destroy(gpu: Gpu, graph: int) -> None:
    with gpu.current():
        graphs.destroy(graph)
