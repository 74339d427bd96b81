"""Putting off a request to stop until the work so far is safe."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects the first Ctrl-C, SIGTERM or hang-up. A second one acts at once."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, handlers[number])

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # not under nohup
    handlers: dict[int, signal._HANDLER] = {number: signal.signal(number, catch) for number in heeded}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
