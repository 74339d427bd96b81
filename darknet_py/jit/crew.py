"""Helper threads that live in machine code. A pass costs its caller one call and two wake-ups, however many."""

import _thread
import ctypes
import functools
import os
from typing import NamedTuple

import numpy as np

from darknet_py.jit import machine
from darknet_py.jit.arguments import pack
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import Floats, Longs, atomic_add, atomic_read, atomic_swap, call_c, call_kernel, yield_thread
from darknet_py.support.threads import MOST_THREADS
from darknet_py.support.workers import fork_safe_lock

LINE = 8  # int64s in a cache line: each counter has its own
LINGER = 4000  # yields, about a millisecond, before a helper sleeps: waking a core can take longer than a small network
# The board's first lines. ROUND is odd while a job is open, and the job's three numbers follow it.
TAKEN, ROUND, INSIDE, BUNKS = (LINE * line for line in range(4))
ENTRY, ARGUMENTS, THREADS = ROUND + 1, ROUND + 2, ROUND + 3
_STARTING = fork_safe_lock()


class Job(NamedTuple):
    board: Longs  # from BUNKS, each helper has a line: whether it sleeps, and the lock that it sleeps on
    acquire: int  # CPython's portable lock functions, which do not need the GIL
    release: int
    entry: int = 0  # of a kernel whose task is the thread's number. It must finish even if only thread 0 comes
    arguments: int = 0
    threads: int = 0


def _wake_two_more(a: Job, thread: int, threads: int) -> None:
    for other in range(2 * thread + 1, min(2 * thread + 3, threads)):
        bunk = a.board + (BUNKS + other * LINE)
        if atomic_swap(bunk, 0):
            call_c(a.release, bunk[1], 0)


def _lead(a: Job, scratch: Floats) -> None:
    if a.threads == 1 or atomic_swap(a.board + TAKEN, 1):  # another caller has the helpers
        call_kernel(a.entry, a.arguments, 0, scratch)
        return
    a.board[ENTRY], a.board[ARGUMENTS], a.board[THREADS] = a.entry, a.arguments, a.threads
    atomic_add(a.board + ROUND, 1)
    _wake_two_more(a, 0, a.threads)
    call_kernel(a.entry, a.arguments, 0, scratch)
    atomic_add(a.board + ROUND, 1)
    while atomic_add(a.board + INSIDE, 0):  # after which no helper touches the job's memory
        yield_thread()
    atomic_swap(a.board + TAKEN, 0)


def _serve(a: Job, thread: int, scratch: Floats) -> None:
    bunk, seen, idle = a.board + (BUNKS + thread * LINE), 0, 0
    while True:
        now = atomic_read(a.board + ROUND)
        if now == seen or not now & 1:
            idle += 1
            if idle < LINGER:
                yield_thread()
                continue
            atomic_swap(bunk, 1)
            now = atomic_add(a.board + ROUND, 0)
            if now == seen or not now & 1 or not atomic_swap(bunk, 0):  # in the last case a wake-up is on its way
                call_c(a.acquire, bunk[1], 1)
        atomic_add(a.board + INSIDE, 1)
        now = atomic_add(a.board + ROUND, 0)
        if now & 1 and now != seen:
            seen, threads = now, a.board[THREADS]
            if thread < threads:
                _wake_two_more(a, thread, threads)
                call_kernel(a.board[ENTRY], a.board[ARGUMENTS], thread, scratch)
                idle = 0
        atomic_add(a.board + INSIDE, -1)


@Kernel
def take_part(a: Job, thread: int, scratch: Floats) -> None:
    if thread:
        _serve(a, thread, scratch)
    else:
        _lead(a, scratch)


class Crew:
    def __init__(self) -> None:
        self._board, self._size = np.zeros(BUNKS + MOST_THREADS * LINE, np.int64), 1
        functions = ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock
        self._idle = Job(Longs(self._board), *(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))

    def job(self, entry: int, arguments: np.ndarray, threads: int) -> np.ndarray:
        """For `take_part`, as thread 0."""
        with _STARTING:
            while self._size < threads:
                self._size += 1  # first, so that a Ctrl-C leaves a place empty rather than filled twice
                _thread.start_new_thread(self._help, (self._size - 1, take_part.address))
        return pack(self._idle._replace(entry=entry, arguments=arguments.ctypes.data, threads=threads))

    def _help(self, thread: int, address: int) -> None:
        lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(self._idle.acquire)(lock, 1)
        self._board[BUNKS + thread * LINE + 1] = lock
        machine.bound(address, pack(self._idle), thread, self._board)()


crew = functools.cache(Crew)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=crew.cache_clear)
