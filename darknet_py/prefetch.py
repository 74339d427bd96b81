"""Working ahead of a consumer on other threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetched(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int, threads: int
) -> Generator[Result, None, None]:
    """Like map, in order, with up to `ahead` results under way."""
    rest, pool = iter(items), ThreadPoolExecutor(threads, "darknet-py-loader")
    try:
        waiting = deque(pool.submit(function, item) for item in islice(rest, ahead))
        while waiting:
            waiting.extend(pool.submit(function, item) for item in islice(rest, 1))
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class OneAhead(Generic[Item]):
    """An endless generator's items. The next is fetched on another thread, and can be seen early."""

    def __init__(self, items: Generator[Item, None, None]) -> None:
        self._items, self._pool = items, ThreadPoolExecutor(1, "darknet-py-loader")
        self._next = self._pool.submit(next, items)

    def __next__(self) -> Item:
        item = self._next.result()
        self._next = self._pool.submit(next, self._items)
        return item

    def peek(self) -> Item | None:
        """The next item if it is ready. A fault is left for `next` to raise."""
        return self._next.result() if self._next.done() and not self._next.exception() else None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._items.close()
