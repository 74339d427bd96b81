"""Runs a list of kernel steps on every core, with no Python between the steps."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from darknet_py.jit import machine
from darknet_py.jit.arguments import array_address, pack
from darknet_py.jit.crew import LINE, Crew, crew, take_part
from darknet_py.jit.kernel import Kernel, Step, want
from darknet_py.jit.simd import Floats, Longs, atomic_add, atomic_read, call_kernel, spin, swap_float_mode, yield_thread
from darknet_py.support.rounding import round_up
from darknet_py.support.threads import thread_count, usable_cores

FLUSH_DENORMALS = 0x9FC0  # denormal numbers are up to a hundred times slower
SPINS = 500  # before a waiting thread yields its core, which it may be sharing with the thread that it waits for
NEIGHBOURS = 4  # shares that a helper looks at, its own first. Only the caller looks at all
_per_thread = threading.local()


def aligned_floats(count: int, make: Callable[..., np.ndarray] = np.zeros) -> np.ndarray:
    """They start on a cache line, with slack behind them for kernels that read a whole last vector."""
    spare = make(count + 128, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count]


class Schedule(NamedTuple):
    steps: Longs  # [length][kernel, arguments, tasks]
    counters: Longs  # [length][threads + 1][LINE]: tasks taken from each thread's share, and tasks done
    failures: Longs
    length: int
    threads: int
    scratch: Floats  # [threads][pitch]
    pitch: int


_SCRATCH = Schedule._fields.index("scratch")


@Kernel
def work_through(a: Schedule, thread: int, _: Floats) -> None:
    """Each thread starts on its own share of a step, whose input is in its cache, and then helps with the others."""
    scratch = a.scratch + thread * a.pitch
    mode = swap_float_mode(FLUSH_DENORMALS)
    for index in range(a.length):
        step, counters = a.steps + 3 * index, a.counters + index * (a.threads + 1) * LINE
        tasks, done, finished = step[2], counters + a.threads * LINE, 0
        for turn in range(min(a.threads, NEIGHBOURS) if thread else a.threads):
            share = (thread + turn) % a.threads
            first, last = share * tasks // a.threads, (share + 1) * tasks // a.threads
            while first + atomic_read(counters + share * LINE) < last:
                task = first + atomic_add(counters + share * LINE, 1)
                if task < last:
                    finished += 1
                    if call_kernel(step[0], step[1], task, scratch) > 0:
                        atomic_add(a.failures, 1)
        if finished:
            atomic_add(done, finished)
        waited = 0
        while atomic_read(done) < tasks:
            waited += 1
            if waited < SPINS:
                spin()
            else:
                yield_thread()
    swap_float_mode(mode)


class Program:
    """Steps bound to their memory. One thread at a time may call it."""

    def __init__(self, steps: Sequence[Step], address_of: Callable[[Any], int] = array_address) -> None:
        want(work_through, take_part)
        # More threads than cores would only wait for each other. The tasks, and so the results, stay the same.
        self._threads = min(thread_count(), usable_cores(), max((step.tasks for step in steps), default=1)) or 1
        self._pitch = round_up(max((step.scratch for step in steps), default=0), 2 * LINE)
        distinct = {id(step.arguments): step.arguments for step in steps}
        packed = {key: pack(arguments, address_of) for key, arguments in distinct.items()}
        self.arguments = [packed[id(step.arguments)] + step.shift for step in steps]
        rows = [(s.kernel.address, a.ctypes.data, s.tasks) for s, a in zip(steps, self.arguments, strict=True)]
        self._table = np.array(rows, np.int64)
        self._counters = np.zeros((len(steps), self._threads + 1, LINE), np.int64)
        self._failures = np.zeros(1, np.int64)
        schedule = Schedule(
            Longs(self._table),
            Longs(self._counters),
            Longs(self._failures),
            len(steps),
            self._threads,
            Floats(),
            self._pitch,
        )
        self._schedule = pack(schedule).copy()
        self._crew: Crew | None = None
        self._scratch: np.ndarray | None = None

    def __call__(self) -> None:
        scratch = _scratch(self._threads * self._pitch)
        if self._crew is not crew() or self._scratch is not scratch:  # at first, after a fork, and on another thread
            self._scratch, self._schedule[_SCRATCH] = None, scratch.ctypes.data
            job = crew().job(work_through.address, self._schedule, self._threads)
            self._run, self._crew, self._scratch = machine.bound(take_part.address, job, 0, scratch), crew(), scratch
        self._counters.fill(0)
        self._failures[0] = 0
        self._run()
        if self._failures[0]:
            raise RuntimeError("A CPU kernel raised an exception.")


def _scratch(floats: int) -> np.ndarray:
    """The calling thread's, which its helpers use too."""
    if len(getattr(_per_thread, "scratch", ())) <= floats:
        _per_thread.scratch = aligned_floats(floats + 1)
    return _per_thread.scratch


def run(step: Step) -> None:
    """Runs one step whose pointers stand for NumPy arrays."""
    Program([step])()
