"""Putting off a request to stop until the work so far is safe."""

import contextlib
import ctypes
import functools
import signal
import sys
import threading
import time
from collections.abc import Iterator

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
CONSOLE_CLOSED = 2  # Windows' CTRL_CLOSE_EVENT
_listeners: list[list[int]] = []


@functools.cache
def _watch_console() -> object:
    """Windows ends a process when the handler of a closed console returns, or after five seconds. So this one waits."""
    if sys.platform != "win32":
        return None

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
    def handle(event: int) -> bool:
        if event != CONSOLE_CLOSED or not _listeners:
            return False
        for caught in _listeners:
            caught.append(signal.SIGBREAK)
        time.sleep(60)  # the main thread ends the process sooner
        return True

    ctypes.windll.kernel32.SetConsoleCtrlHandler(handle, True)
    return handle  # which must stay alive


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects the first Ctrl-C, Ctrl-Break, SIGTERM, hang-up or closing of the console. A second one acts at once."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, handlers[number])

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # not under nohup
    handlers: dict[int, signal._HANDLER] = {number: signal.signal(number, catch) for number in heeded}
    if heeded:
        _watch_console()  # last, since the latest handler is asked first
        _listeners.append(caught)
    try:
        yield caught
    finally:
        if heeded:
            _listeners.pop()
        for number, handler in handlers.items():
            signal.signal(number, handler)
