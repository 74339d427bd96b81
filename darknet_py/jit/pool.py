"""Runs a list of kernel steps on every core, with no Python between the steps."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from darknet_py.jit import machine
from darknet_py.jit.arguments import array_address, pack
from darknet_py.jit.kernel import Kernel, Step
from darknet_py.jit.simd import (
    Floats,
    Longs,
    atomic_add,
    atomic_read,
    call_kernel,
    spin,
    swap_float_mode,
    yield_thread,
)
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import Workers

LINE = 8  # int64s in a cache line: each counter has its own
FLUSH_DENORMALS = 0x9FC0  # denormal numbers are up to a hundred times slower
LINGER = 4000  # yields, about a millisecond, before a helper sleeps: waking a core can take longer than a small network
SPINS = 500  # before a waiting thread yields its core, which it may be sharing with the thread that it waits for
_per_thread = threading.local()
_doorbell = np.zeros(LINE, np.int64)
_tickets = itertools.count(1)


@functools.cache
def _helpers(count: int) -> Workers:
    return Workers(count)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def aligned_floats(count: int) -> np.ndarray:
    """Zeros that start on a cache line, with slack behind them for kernels that read a whole last vector."""
    spare = np.zeros(count + 128, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count]


class Schedule(NamedTuple):
    steps: Longs  # [length][kernel, arguments, tasks]
    counters: Longs  # [length][threads + 1][LINE]: tasks taken from each thread's share; tasks done, and failures
    begun: Longs  # 1 once the caller is in the kernel
    doorbell: Longs  # the ticket of the latest call that needs helpers
    ticket: int
    length: int
    threads: int


_COUNTERS, _BEGUN, _TICKET = map(Schedule._fields.index, ("counters", "begun", "ticket"))


@Kernel
def work_through(a: Schedule, thread: int, scratch: Floats) -> None:
    """Each thread starts on its own share of a step, whose input is in its cache, and then helps with the others."""
    # Helpers wait for the caller, whom a Ctrl-C may keep from coming. It would not know that they went on writing.
    if thread == 0 and a.threads > 1:
        atomic_add(a.begun, 1)
        a.doorbell[0] = a.ticket
    for _ in range(LINGER if thread else 0):
        if atomic_read(a.begun):
            break
        yield_thread()
    if thread and not atomic_read(a.begun):
        return
    mode = swap_float_mode(FLUSH_DENORMALS)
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
            if waited < SPINS:
                spin()
            else:
                yield_thread()
    swap_float_mode(mode)
    for _ in range(LINGER if thread else 0):
        if atomic_read(a.doorbell) > a.ticket:
            break
        yield_thread()


class Program:
    """Steps bound to their memory."""

    def __init__(self, steps: Sequence[Step], address_of: Callable[[Any], int] = array_address) -> None:
        self._cores = thread_count()
        self._threads = min(self._cores, max((step.tasks for step in steps), default=1)) or 1
        self._scratch = max((step.scratch for step in steps), default=0)
        self._arguments = [pack(step.arguments, address_of) for step in steps]
        rows = [(s.kernel.address, a.ctypes.data, s.tasks) for s, a in zip(steps, self._arguments, strict=True)]
        self._table = np.array(rows, np.int64)
        schedule = Schedule(
            steps=Longs(self._table),
            counters=Longs(),
            begun=Longs(),
            doorbell=Longs(_doorbell),
            ticket=0,
            length=len(steps),
            threads=self._threads,
        )
        self._schedule, self._entry = pack(schedule), work_through.address

    def __call__(self) -> None:
        """A helper that wakes late finds its own counters at their ends, so nobody has to wait for it."""
        counters = np.zeros((1 + len(self._table), self._threads + 1, LINE), np.int64)  # `begun`, then the steps'
        schedule = self._schedule.copy()
        schedule[_BEGUN] = start = counters.ctypes.data
        schedule[_COUNTERS], schedule[_TICKET] = start + counters.strides[0], next(_tickets)
        for thread in range(1, self._threads):
            _helpers(self._cores - 1).submit(self._work, schedule, thread, counters)
        self._work(schedule, 0, counters)
        if counters[:, -1, 1].any():
            raise RuntimeError("A CPU kernel raised an exception.")

    def _work(self, schedule: np.ndarray, thread: int, _kept_alive: np.ndarray) -> None:
        machine.call(self._entry, schedule, thread, _scratch(self._scratch))


def _scratch(floats: int) -> np.ndarray:
    """This thread's."""
    if len(getattr(_per_thread, "scratch", ())) <= floats:
        _per_thread.scratch = aligned_floats(floats + 1)
    return _per_thread.scratch


def run(step: Step) -> None:
    """Runs one step whose pointers stand for NumPy arrays."""
    Program([step])()
