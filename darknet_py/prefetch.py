"""Working ahead of a consumer on other threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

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
