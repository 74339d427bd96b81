"""Two lanes of launches, each in order. What is not needed soon goes aside, and fills the main lane's gaps."""

from collections.abc import Callable, Iterator, Sequence

from darknet_py.backends.cuda.calls import Call
from darknet_py.plan.tensor import Tensor

Span = tuple[int, int]  # of addresses


def _meet(spans: Sequence[Span], others: Sequence[Span]) -> bool:
    return any(start < other_end and other_start < end for start, end in spans for other_start, other_end in others)


def waits(calls: Sequence[Call], address_of: Callable[[Tensor], int]) -> Iterator[int | None]:
    """For each call, the call in the other lane that must have ended first, if any is left to wait for."""

    def span(tensor: Tensor) -> Span:
        start = address_of(tensor) - tensor.offset * tensor.dtype.itemsize
        return start, start + tensor.buffer.size * tensor.dtype.itemsize

    latest_main: int | None = None
    under_way: dict[int, tuple[list[Span], list[Span]]] = {}  # what the calls aside touch, and write
    for index, call in enumerate(calls):
        touched, written = list(map(span, call.tensors)), list(map(span, call.written))
        if call.aside:
            yield latest_main
            under_way[index], latest_main = (touched, written), None
        else:
            clashes = (n for n, other in under_way.items() if _meet(written, other[0]) or _meet(touched, other[1]))
            yield (last := max(clashes, default=None))
            under_way = {n: other for n, other in under_way.items() if last is None or n > last}
            latest_main = index
