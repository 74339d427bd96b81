"""The compiler's cache key, the packing of arguments, its check of itself, and the threads."""

import os
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pytest

from darknet_py import DarknetError
from darknet_py.jit import canary, crew, kernel, pool, workshop
from darknet_py.jit.arguments import pack
from darknet_py.jit.fingerprint import symbol_of
from darknet_py.jit.simd import Floats, load_record
from darknet_py.support.threads import MOST_THREADS, cpu_quota

SOURCE = """
from typing import NamedTuple
import numpy as np
from darknet_py.jit.simd import Floats
GAIN, TABLE, PAIR = 2.0, np.arange(3), (1, (2, 3))
class Inputs(NamedTuple):
    y: Floats
    count: int
def closure(offset):
    return lambda x: x + offset
shifted = closure(5)
def helper(x, power=3, *, low=7):
    return shifted(x) ** power * GAIN + TABLE[1] + PAIR[1][0] + other.LIMIT - 11
def work(a: Inputs, task: int, scratch: Floats):
    a.y[task] = helper(a.count)
"""


def key(source=SOURCE, limit=1):
    (other := ModuleType("other")).LIMIT = limit
    exec(source, names := {"other": other})
    return symbol_of(names["work"])


@pytest.mark.parametrize(
    "change",
    [
        ("2.0", "2.5"),
        ("arange(3)", "arange(1, 4)"),
        ("(2, 3)", "(4, 3)"),
        ("count: int", "count: float"),
        ("closure(5)", "closure(6)"),
        ("power=3", "power=4"),
        ("low=7", "low=8"),
        ("- 11", "- 12"),
        ("- 11", "+ 11"),
    ],
    ids=str,
)
def test_the_key_follows_all_that_a_kernel_reaches(change):
    assert key(SOURCE.replace(*change)) != key()


def test_the_key_follows_other_modules_and_nothing_idle():
    assert key(limit=2) != key() == key(f"# A comment.\nUNUSED = 4\n{SOURCE}")


def test_the_key_follows_numbas_settings():
    def key_with(**settings):
        script = "from darknet_py.jit import canary, fingerprint; print(fingerprint.symbol_of(canary.canary))"
        return subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)

    assert key_with(NUMBA_OPT="1") != key_with(PYTHONHASHSEED="1") == key_with(NUMBA_NUM_THREADS="1")


class Pair(NamedTuple):
    first: float
    second: float


class Inputs(NamedTuple):
    y: Floats
    gain: float
    nested: tuple[int, bool]


def mix(a: Inputs, task: int, scratch: Floats):
    pair = load_record(Pair, a.y + 3 * task)
    a.y[3 * task + 2] = pair.first * a.gain + pair.second * a.nested[0] + a.nested[1]


@pytest.fixture
def fresh_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel, "_WANTED", set())
    kernel.check_compiler.cache_clear()
    return kernel.Kernel(mix)


@pytest.mark.parametrize("gain", [3, 3.0, np.float32(3), np.int64(3)], ids=repr)
def test_arguments_are_packed_as_declared(gain):
    assert pack(Inputs(Floats(), gain, (np.int32(-2), True))).tobytes() == struct.pack("qdqq", 0, 3, -2, 1)
    with pytest.raises(struct.error):
        pack(Inputs(Floats(), gain, (2.5, True)))


def test_a_kernel_runs_each_task_once(fresh_kernel):
    y = np.arange(300, dtype=np.float32).reshape(100, 3)
    pool.run(fresh_kernel.over(100, Inputs(Floats(y), 3, (-2, True))))
    assert y[:, 2].tolist() == [3 * task - 1 for task in range(100)]


@pytest.mark.parametrize(("fault", "message"), [("misreads", "gives wrong results"), ("raises", "fails .KeyError")])
def test_a_compiler_that_goes_wrong_is_an_error_and_caches_nothing(fresh_kernel, monkeypatch, tmp_path, fault, message):
    if fault == "misreads":  # as if its tuples were laid out differently
        monkeypatch.setattr(canary, "pack", lambda a: pack(a._replace(nested=(3, 0.25))))
    else:
        monkeypatch.setattr(workshop, "object_code", lambda *_: {}["an internal of Numba"])
    with pytest.raises(DarknetError, match=f"Compiling with Numba .* {message}"):
        _ = fresh_kernel.address
    assert not list(tmp_path.rglob("mix*"))


def test_helpers_miss_no_task_whether_they_sleep_or_are_shared(fresh_kernel, monkeypatch):
    monkeypatch.setenv("DARKNET_PY_THREADS", "11"), monkeypatch.setattr(pool, "usable_cores", lambda: 11)

    def caller(seed):
        random, y = np.random.default_rng(seed), np.zeros((40, 3), np.float32)
        programs = [pool.Program([fresh_kernel.over(tasks, Inputs(Floats(y), 2, (0, False)))] * 3) for tasks in (2, 40)]
        for turn in range(1, 150):
            y[:, 0], (tasks, program) = turn, random.choice(np.array(list(zip((2, 40), programs, strict=True)), object))
            program()
            assert (y[:tasks, 2] == 2 * turn).all()
            time.sleep(random.choice([0, 0, 0.004]))

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(caller, range(3)))


def test_another_process_compiles_a_share(monkeypatch):
    monkeypatch.setattr(workshop, "PROCESS_WORK", 1), monkeypatch.setattr(workshop, "thread_count", lambda: 2)
    (
        monkeypatch.setattr(workshop, "usable_cores", lambda: 2),
        monkeypatch.setattr(workshop, "object_code", lambda *_: b"here"),
    )
    codes = workshop.compile_all([pool.work_through.function, crew.take_part.function], first=lambda: time.sleep(0.2))
    assert sorted(code == b"here" for code in codes.values()) == [False, True]
    assert all(code == b"here" or symbol_of(function).encode() in code for function, code in codes.items())


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, MOST_THREADS),
        ({"cpu.max": "800000 100000", "a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, MOST_THREADS),
    ],
)
def test_a_containers_quota(tmp_path, files, cores):
    for name, text in {"own": "0::/a/b", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True), (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path, tmp_path / "own") == cores
