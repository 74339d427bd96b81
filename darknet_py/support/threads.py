"""How many threads the process computes with."""

import contextlib
import functools
import math
import os
from pathlib import Path

from darknet_py.support.errors import DarknetError

MOST_THREADS = 1024


@functools.cache
def cpu_quota(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """In whole cores: the tightest limit on a container, or on a group that this process is in."""
    folders, limits = [cgroups], [MOST_THREADS]
    with contextlib.suppress(OSError):
        inner = Path(own.read_text().partition("0::/")[2].strip())
        folders += [cgroups / part for part in (inner, *inner.parents)]
    version_1 = [cgroups / "cpu/cpu.cfs_quota_us", cgroups / "cpu/cpu.cfs_period_us"]
    for files in (*([folder / "cpu.max"] for folder in folders), version_1):
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def usable_cores() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, cpu_quota())


def thread_count() -> int:
    """DARKNET_PY_THREADS, or else the cores that this process may use."""
    if not (count := os.environ.get("DARKNET_PY_THREADS")):
        return usable_cores()
    if not count.isdecimal() or not 0 < int(count) <= MOST_THREADS:
        raise DarknetError(f"DARKNET_PY_THREADS={count}: use a number from 1 to {MOST_THREADS}, or leave it unset.")
    return int(count)


def set_threads(count: int) -> None:
    """Limits the CPU threads of this process and its children, as `--threads` does. Call it before loading networks."""
    if not (isinstance(count, int) and 0 < count <= MOST_THREADS):
        raise DarknetError(f"Cannot use {count!r} threads. Give a number from 1 to {MOST_THREADS}.")
    os.environ["DARKNET_PY_THREADS"] = str(count)
