"""Darknet's -json_port and -mjpeg_port: what a run makes, sent to whoever connects. No client can slow the run."""

import functools
import os
import socket
import socketserver
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import cv2
import numpy as np

from darknet_py.formats.images import encode_image
from darknet_py.formats.results import encoded
from darknet_py.support.errors import DarknetError, remark

STALLED_SECONDS = 30  # after which a client that reads nothing is dropped
PARTING_SECONDS = 0.5  # for clients to take the last of it
Message = Callable[[], bytes]  # encoded by the thread of the first client that wants it


class _Port(socketserver.ThreadingTCPServer):
    """Each client has a thread and a backlog, whose oldest messages it misses if it falls behind."""

    daemon_threads, allow_reuse_address = True, os.name != "nt"  # where that would share a port that is in use
    content_type: ClassVar[str]
    backlog: ClassVar[int]

    def __init__(self, host: str, port: int) -> None:
        self._news, self._ended = threading.Condition(), False
        self._backlogs, self._latest = dict[socket.socket, deque[Message]](), list[Message]()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), socketserver.BaseRequestHandler)
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", error)
            raise DarknetError(f"Cannot listen on {host}, port {port} ({reason}). Choose another.") from None
        remark(f"Serving {self.content_type.partition(';')[0]} on {host}, port {self.server_address[1]}.")

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        with self._news:
            self._ended = True
            self._news.notify_all()
            self._news.wait_for(lambda: not self._backlogs, PARTING_SECONDS)
            for client in self._backlogs:
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def _publish(self, message: Message) -> None:
        with self._news:
            self._latest = [functools.cache(message)]
            for backlog in self._backlogs.values():
                backlog += self._latest
            self._news.notify_all()

    def _messages(self, backlog: deque[Message]) -> Iterator[bytes]:
        while True:
            with self._news:
                self._news.wait_for(lambda: backlog or self._ended)
                if not backlog:
                    return
                message = backlog.popleft()
            yield message()

    def _body(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        raise NotImplementedError

    def finish_request(self, request: Any, client_address: Any) -> None:
        """As in Darknet, it answers without waiting to be asked, so that a bare socket is a client too."""
        with self._news:
            backlog = self._backlogs[request] = deque(self._latest, self.backlog)
        try:
            with suppress(OSError):
                request.settimeout(STALLED_SECONDS)
                head = f"HTTP/1.0 200 OK\r\nContent-Type: {self.content_type}\r\nCache-Control: no-store\r\n\r\n"
                request.sendall(head.encode())
                for chunk in self._body(self._messages(backlog)):
                    request.sendall(chunk)
                request.setblocking(False)
                request.recv(1 << 16)  # closing with the request unread would reset the connection
        finally:
            with self._news:
                del self._backlogs[request]
                self._news.notify_all()


class JsonPort(_Port):
    """One list, with an entry on each line."""

    content_type, backlog = "application/json", 1000

    def send(self, entry: dict[str, Any]) -> None:
        self._publish(lambda: encoded(entry))

    def _body(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        yield b"[\n"
        for index, message in enumerate(messages):
            yield b", \n" * bool(index) + message
        yield b"\n]\n"


class PicturePort(_Port):
    """Motion JPEG, which a browser shows."""

    content_type, backlog = "multipart/x-mixed-replace; boundary=mjpegstream", 1

    def send(self, picture: np.ndarray) -> None:
        """RGB, which must not change afterwards."""
        self._publish(lambda: encode_image(Path("frame.jpg"), picture))

    def send_file(self, content: bytes) -> None:
        self.send(np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)))

    def _body(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        yield b"--mjpegstream\r\n"
        for jpeg in messages:  # a browser shows a picture once it has the boundary after it
            yield b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n--mjpegstream\r\n" % (len(jpeg), jpeg)
