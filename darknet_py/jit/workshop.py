"""Compiles kernels on several cores. Numba holds a lock while it compiles, so each core needs a process."""

import contextlib
import importlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

from darknet_py.jit import machine
from darknet_py.jit.fingerprint import reach_of, symbol_of
from darknet_py.support.threads import thread_count, usable_cores
from darknet_py.support.workers import Workers

Function = Callable[..., None]
PROCESS_WORK = 12000  # bytes of bytecode, about 4 s, which pay for starting a process
MOST_PROCESSES = 6  # each takes 300 MB, and the largest kernel bounds the gain


def object_code(function: Function, symbol: str) -> bytes:
    from darknet_py.jit.compiler import compile_kernel

    return compile_kernel(function, reach_of(function).functions, symbol, machine.target_machine())


def _size(function: Function) -> int:
    return sum(len(helper.__code__.co_code) for helper in reach_of(function).functions)


def compile_all(functions: Sequence[Function], first: Callable[[], None]) -> dict[Function, bytes]:
    """`first` is done here while the other processes start. What one of them fails at is done here too."""
    waiting, codes = queue.SimpleQueue[Function | None](), dict[Function, bytes]()
    count = min(thread_count(), usable_cores(), MOST_PROCESSES, sum(map(_size, functions)) // PROCESS_WORK + 1)
    for function in [*sorted(functions, key=_size, reverse=True), *[None] * count]:
        waiting.put(function)
    with contextlib.ExitStack() as stack:
        stack.callback((feeders := Workers(count - 1)).close)
        jobs = [feeders.submit(_feed, stack.enter_context(_process()), waiting, codes) for _ in range(count - 1)]
        first()
        while function := waiting.get():
            codes[function] = object_code(function, symbol_of(function))
        for job in jobs:
            job.wait()
    return {function: codes.get(function) or object_code(function, symbol_of(function)) for function in functions}


@contextlib.contextmanager
def _process() -> Iterator[subprocess.Popen[bytes]]:
    """Not by multiprocessing, which would run the user's script again."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    )
    with contextlib.suppress(BrokenPipeError), process:
        try:
            yield process
        finally:
            process.kill()


def _feed(
    process: subprocess.Popen[bytes], waiting: queue.SimpleQueue[Function | None], codes: dict[Function, bytes]
) -> None:
    assert process.stdin and process.stdout
    while function := waiting.get():
        os.write(process.stdin.fileno(), f"{function.__module__} {function.__name__}\n".encode())
        symbol, code = pickle.load(process.stdout)
        if symbol == symbol_of(function):  # else it has found other sources
            codes[function] = code


if __name__ == "__main__":
    for module, name in map(str.split, sys.stdin):
        wanted = getattr(importlib.import_module(module), name).function
        pickle.dump((symbol_of(wanted), object_code(wanted, symbol_of(wanted))), sys.stdout.buffer)
        sys.stdout.buffer.flush()
