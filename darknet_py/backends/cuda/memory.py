"""A GPU's memory, and the pinned host memory through which it is read and written without stopping the GPU."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np


class Owner(Protocol):
    """What memory needs of its GPU: the driver, the context, and the stream of its launches."""

    driver: Any
    stream: Any

    def current(self) -> contextlib.AbstractContextManager[None]: ...

    def new_stream(self) -> Any: ...


class _Route(NamedTuple):
    """What one span's transfers need. It is made once, and freed with the memory."""

    pinned: Any  # None for a loan on the device
    done: Any  # an event, after which the host may use `pinned`
    stream: Any  # of its own, beside the launches
    landing: Any  # device memory in which an overlapped upload waits for its turn


class GpuMemory:
    def __init__(self, gpu: Owner, floats: int) -> None:
        with gpu.current():
            allocation = gpu.driver.mem_alloc(4 * max(floats, 1))
            gpu.driver.memset_d32_async(allocation, 0, floats, gpu.stream)
        self._gpu, self._driver, self.address = gpu, gpu.driver, int(allocation)
        self._routes: dict[tuple[str, int, int], _Route] = {}
        weakref.finalize(self, _free, gpu, allocation, self._routes)

    def write(self, start: int, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values)
        with self._gpu.current():
            self._driver.memcpy_htod_async(self.address + 4 * start, values, self._gpu.stream)
            self._gpu.stream.synchronize()

    def read(self, start: int, count: int) -> np.ndarray:
        values = np.empty(count, np.float32)
        with self._gpu.current():
            self._driver.memcpy_dtoh_async(values, self.address + 4 * start, self._gpu.stream)
            self._gpu.stream.synchronize()
        return values

    def _route(self, use: str, start: int, count: int) -> _Route:
        if (key := (use, start, count)) not in self._routes:
            self._routes[key] = _Route(
                None if use == "device loan" else self._driver.pagelocked_empty(max(count, 1), np.float32)[:count],
                self._driver.Event(self._driver.event_flags.DISABLE_TIMING),
                None if use in ("send", "receive") else self._gpu.new_stream(),
                self._driver.mem_alloc(4 * count) if use == "overlap" else None,
            )
        return self._routes[key]

    @contextlib.contextmanager
    def sending(self, start: int, count: int, overlap: bool) -> Iterator[np.ndarray]:
        driver, launches, address = self._driver, self._gpu.stream, self.address + 4 * start
        with self._gpu.current():
            route = self._route("overlap" if overlap else "send", start, count)
            route.done.synchronize()  # the last values have arrived
        yield route.pinned
        with self._gpu.current():
            if overlap:
                driver.memcpy_htod_async(route.landing, route.pinned, route.stream)
                launches.wait_for_event(route.done.record(route.stream))
                driver.memcpy_dtod_async(address, route.landing, 4 * count, launches)
            else:
                driver.memcpy_htod_async(address, route.pinned, launches)
            route.done.record(launches)

    def receive(self, start: int, count: int) -> Callable[[], np.ndarray]:
        with self._gpu.current():
            route = self._route("receive", start, count)
            self._driver.memcpy_dtoh_async(route.pinned, self.address + 4 * start, self._gpu.stream)
            route.done.record(self._gpu.stream)

        def wait() -> np.ndarray:
            with self._gpu.current():
                route.done.synchronize()
            return np.asarray(route.pinned)

        return wait

    def lend(self, start: int, count: int, on_device: bool) -> contextlib.AbstractContextManager[Any]:
        """What the loan needs is made on this thread, since PyCUDA cannot free it from another."""
        with self._gpu.current():
            route = self._route("device loan" if on_device else "loan", start, count)
            route.done.record(self._gpu.stream)
        return self._lent(self.address + 4 * start, count, route)

    @contextlib.contextmanager
    def _lent(self, address: int, count: int, route: _Route) -> Iterator[Any]:
        with self._gpu.current():
            route.done.synchronize()
            if route.pinned is None:
                interface = {"data": (address, False), "shape": (count,), "typestr": "<f4", "version": 2}
                yield SimpleNamespace(__cuda_array_interface__=interface)
                return
            self._driver.memcpy_dtoh_async(route.pinned, address, route.stream)
            route.stream.synchronize()
            yield route.pinned
            self._driver.memcpy_htod_async(address, route.pinned, route.stream)
            route.stream.synchronize()


def _free(gpu: Owner, allocation: Any, routes: dict[Any, _Route]) -> None:
    with gpu.current():
        with contextlib.suppress(gpu.driver.Error):  # a fault has been raised where it was met
            gpu.stream.synchronize()
        routes.clear()
        allocation.free()
