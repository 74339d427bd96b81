"""How many threads the process computes with."""

import os

from darknet_py.support.errors import DarknetError

MOST_THREADS = 1024


def thread_count() -> int:
    """DARKNET_PY_THREADS, or else the cores that this process may use."""
    if not (count := os.environ.get("DARKNET_PY_THREADS")):
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not count.isdecimal() or not 0 < int(count) <= MOST_THREADS:
        raise DarknetError(f"DARKNET_PY_THREADS={count}: use a number from 1 to {MOST_THREADS}, or leave it unset.")
    return int(count)


def set_threads(count: int) -> None:
    """Limits the CPU threads of this process and its children, as `--threads` does. Call it before loading networks."""
    if not (isinstance(count, int) and 0 < count <= MOST_THREADS):
        raise DarknetError(f"Cannot use {count!r} threads. Give a number from 1 to {MOST_THREADS}.")
    os.environ["DARKNET_PY_THREADS"] = str(count)
