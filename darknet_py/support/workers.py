"""Working ahead of a consumer on other threads.

concurrent.futures will not do: it refuses work once the main thread has returned, and a Ctrl-C can leave one of its
locks held. Every step here is a single call into C.
"""

import _thread
import functools
import operator
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

_LOCKS: "weakref.WeakSet[_thread.LockType]" = weakref.WeakSet()


def fork_safe_lock() -> _thread.LockType:
    """It is free in a forked child, where the thread that held it does not exist."""
    _LOCKS.add(lock := threading.Lock())
    return lock


def holding[Result](lock: _thread.LockType, work: Callable[[], Result]) -> Result:
    """For a lock that the main thread takes often. In Python 3.14, a Ctrl-C just as `with` takes it leaves it held."""
    held = list[bool]()
    try:
        held.extend(map(operator.call, [lock.acquire]))  # takes it and notes that, with no bytecode between
        return work()
    finally:
        if held:
            lock.release()


def _free_locks() -> None:
    for lock in _LOCKS:
        if lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


class Job[Result]:
    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._ended = work, queue.SimpleQueue[None]()
        self.done = False
        self.error: BaseException | None = None

    def run(self, cancelled: bool) -> None:
        try:
            if not cancelled:
                self._result = self._work()
        except BaseException as error:
            self.error = error
        del self._work
        self.done = True
        self._ended.put(None)

    def wait(self) -> None:
        if not self.done:
            self._ended.put(self._ended.get())  # for another thread that waits

    def result(self) -> Result:
        self.wait()
        if self.error:
            raise self.error
        return self._result


class _Backlog:
    """What the threads hold on to. They must not keep their Workers alive."""

    def __init__(self) -> None:
        self.waiting = queue.SimpleQueue[Job[Any] | None]()
        self._running: dict[int, Job[Any]] = {}  # by thread
        self._process, self._closed = os.getpid(), False

    def serve(self) -> None:
        thread = _thread.get_ident()
        while job := self.waiting.get():
            self._running[thread] = job
            job.run(cancelled=self._closed)
            del self._running[thread], job
        self.waiting.put(None)  # for the next thread

    def add(self, job: Job[Any]) -> None:
        """At exit, a thread that is still at work can come after `close`, when nobody serves."""
        self.waiting.put(job)
        if self._closed:
            with suppress(queue.Empty):
                while True:
                    if late := self.waiting.get_nowait():
                        late.run(cancelled=True)
            self.waiting.put(None)

    def close(self) -> None:
        self._closed = True
        self.waiting.put(None)
        for thread, job in self._running.copy().items() if self._process == os.getpid() else ():
            if thread != _thread.get_ident():
                job.wait()


class Workers:
    """Up to `threads` threads, which start jobs in order. `close` drops those that wait, and waits for the others."""

    def __init__(self, threads: int) -> None:
        self._unstarted, self._backlog = threads, _Backlog()
        self.close = weakref.finalize(self, self._backlog.close)  # at exit too, so that none is caught in native code

    def submit[Result](self, function: Callable[..., Result], *arguments: Any) -> Job[Result]:
        if self._unstarted > 0:
            _thread.start_new_thread(self._backlog.serve, ())
            self._unstarted -= 1
        self._backlog.add(job := Job(functools.partial(function, *arguments)))
        return job


def prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int, threads: int
) -> Generator[Result, None, None]:
    """Like map, in order, with up to `ahead` results under way."""
    rest, workers = iter(items), Workers(threads)
    try:
        waiting = deque(workers.submit(function, item) for item in islice(rest, ahead))
        while waiting:
            waiting.extend(workers.submit(function, item) for item in islice(rest, 1))
            yield waiting.popleft().result()
    finally:
        workers.close()


class OneAhead[Item]:
    """An endless generator's items. The next is fetched on another thread, and can be seen early."""

    def __init__(self, items: Generator[Item, None, None]) -> None:
        self._items, self._worker = items, Workers(1)
        self._next: Job[Item] = self._worker.submit(next, items)

    def __next__(self) -> Item:
        item = self._next.result()
        self._next = self._worker.submit(next, self._items)
        return item

    def peek(self) -> Item | None:
        """The next item if it is ready. A fault is left for `next` to raise."""
        return self._next.result() if self._next.done and not self._next.error else None

    def close(self) -> None:
        self._worker.close()
        self._items.close()
