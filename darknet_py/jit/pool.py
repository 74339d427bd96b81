"""Runs a list of kernel steps on every core, with no Python between the steps."""

import ctypes
import functools
import itertools
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.jit.kernel import Kernel, Step
from darknet_py.jit.simd import (
    Floats,
    Longs,
    Pointer,
    atomic_add,
    atomic_read,
    call_kernel,
    spin,
    swap_float_mode,
    yield_thread,
)

LINE = 8  # int64s in a cache line: each counter has its own
FLUSH_DENORMALS = 0x9FC0  # denormal numbers are up to a hundred times slower
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)
LINGER = 4000  # yields, about a millisecond, before a helper sleeps: waking a core can take longer than a small network
_per_thread = threading.local()
_doorbell = np.zeros(LINE, np.int64)
_tickets = itertools.count(1)


@functools.cache
def thread_count() -> int:
    """DARKNET_PY_THREADS, or else the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = os.environ.get("DARKNET_PY_THREADS") or str(cores)
    if not count.isdecimal() or not 0 < int(count) <= 1024:
        raise DarknetError(f"DARKNET_PY_THREADS={count}: use a number from 1 to 1024, or leave it unset.")
    return int(count)


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count() - 1, "darknet-py")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def aligned_floats(count: int) -> np.ndarray:
    """Zeros that start on a cache line, with slack behind them for kernels that read a whole last vector."""
    spare = np.zeros(count + 128, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count]


class Schedule(NamedTuple):
    steps: Longs  # [length][kernel, arguments, tasks]
    counters: Longs  # [length][threads + 1][LINE]: tasks taken from each thread's share; tasks done, and failures
    doorbell: Longs  # the ticket of the latest call that needs helpers
    ticket: int
    length: int
    threads: int


@Kernel
def work_through(a: Schedule, thread: int, scratch: Floats) -> None:
    """Each thread starts on its own share of a step, whose input is in its cache, and then helps with the others."""
    mode = swap_float_mode(FLUSH_DENORMALS)
    if thread == 0 and a.threads > 1:
        a.doorbell[0] = a.ticket
    for index in range(a.length):
        step, counters = a.steps + 3 * index, a.counters + index * (a.threads + 1) * LINE
        tasks, done, finished = step[2], counters + a.threads * LINE, 0
        for turn in range(a.threads):
            share = (thread + turn) % a.threads
            first, last = share * tasks // a.threads, (share + 1) * tasks // a.threads
            while first + atomic_read(counters + share * LINE) < last:
                task = first + atomic_add(counters + share * LINE, 1)
                if task < last:
                    finished += 1
                    if call_kernel(step[0], step[1], task, scratch) > 0:
                        atomic_add(done + 1, 1)
        atomic_add(done, finished)
        waited = 0
        while atomic_read(done) < tasks:
            waited += 1
            if waited < 500:
                spin()
            else:
                yield_thread()
    swap_float_mode(mode)
    for _ in range(LINGER if thread else 0):
        if atomic_read(a.doorbell) > a.ticket:
            break
        yield_thread()


def _array_address(array: np.ndarray) -> int:
    assert array.flags.c_contiguous
    return int(array.ctypes.data)


def fields(arguments: tuple[Any, ...]) -> Iterator[Any]:
    """The numbers and pointers of nested arguments, in order."""
    for field in arguments:
        if isinstance(field, tuple):
            yield from fields(field)
        else:
            yield field


def _pack(arguments: tuple[Any, ...], address_of: Callable[[Any], int]) -> np.ndarray:
    values = [
        (0 if field.target is None else address_of(field.target)) if isinstance(field, Pointer) else field
        for field in fields(arguments)
    ]
    packed = struct.pack("".join("d" if isinstance(value, float) else "q" for value in values), *values)
    return np.frombuffer(packed, np.int64)


class Program:
    """Steps bound to their memory."""

    def __init__(self, steps: Sequence[Step], address_of: Callable[[Any], int] = _array_address) -> None:
        self._threads = min(thread_count(), max((step.tasks for step in steps), default=1)) or 1
        self._scratch = max((step.scratch for step in steps), default=0)
        self._arguments = [_pack(step.arguments, address_of) for step in steps]
        rows = [(s.kernel.address, a.ctypes.data, s.tasks) for s, a in zip(steps, self._arguments, strict=True)]
        self._table = np.array(rows, np.int64)
        schedule = Schedule(Longs(self._table), Longs(), Longs(_doorbell), 0, len(steps), self._threads)
        self._schedule = _pack(schedule, _array_address)
        self._entry = _ENTRY(work_through.address)

    def __call__(self) -> None:
        """A helper that wakes late finds its own counters at their ends, so nobody has to wait for it."""
        counters = np.zeros((len(self._table), self._threads + 1, LINE), np.int64)
        schedule = self._schedule.copy()
        schedule[Schedule._fields.index("counters")] = counters.ctypes.data
        schedule[Schedule._fields.index("ticket")] = next(_tickets)
        for thread in range(1, self._threads):
            _helpers().submit(self._work, schedule, thread, counters)
        self._work(schedule, 0, counters)
        if counters[:, -1, 1].any():
            raise RuntimeError("A CPU kernel raised an exception.")

    def _work(self, schedule: np.ndarray, thread: int, _kept_alive: np.ndarray) -> None:
        unused = ctypes.byref(ctypes.c_int64())  # for the result and the exception
        self._entry(unused, unused, schedule.ctypes.data, thread, _scratch(self._scratch).ctypes.data)


def _scratch(floats: int) -> np.ndarray:
    """This thread's."""
    if len(getattr(_per_thread, "scratch", ())) <= floats:
        _per_thread.scratch = aligned_floats(floats + 1)
    return _per_thread.scratch


def run(step: Step) -> None:
    """Runs one step whose pointers stand for NumPy arrays."""
    Program([step])()
