"""Keeps what is slow to make from a large photo, for the length of a run: in memory, and then in a nameless file."""

import contextlib
import math
import shutil
import tempfile
import weakref
from typing import IO, NamedTuple

import numpy as np

from darknet_py.support.storage import cache_folder
from darknet_py.support.workers import fork_safe_lock

LARGE_PHOTO = 1 << 20  # pixels, from which decoding costs about as much as training on the image
MEMORY_BYTES, DISK_BYTES = 512 << 20, 32 << 30
DISK_FRACTION = 0.25  # of the free space, at most


class _Stored(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Shelf:
    """What does not fit, or cannot be written, is simply not kept."""

    def __init__(self) -> None:
        self._items: dict[object, np.ndarray | _Stored] = {}
        self._in_memory, self._on_disk, self._room = 0, 0, DISK_BYTES
        self._file: IO[bytes] | None = None
        self._lock = fork_safe_lock()

    def get(self, key: object) -> np.ndarray | None:
        """Callers must not change what they get."""
        if not isinstance(item := self._items.get(key), _Stored):
            return item
        assert self._file
        with self._lock:
            self._file.seek(item.offset)
            return np.frombuffer(self._file.read(math.prod(item.shape) * item.dtype.itemsize), item.dtype).reshape(
                item.shape
            )

    def put(self, key: object, array: np.ndarray) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._in_memory + array.nbytes <= MEMORY_BYTES:
                self._items[key], self._in_memory = array, self._in_memory + array.nbytes
            elif (file := self._file or self._open()) and self._on_disk + array.nbytes <= self._room:
                file.seek(self._on_disk)
                if file.write(array.tobytes()) == array.nbytes:
                    self._items[key] = _Stored(self._on_disk, array.shape, array.dtype)
                    self._on_disk += array.nbytes

    def _open(self) -> IO[bytes]:
        """In the cache's folder, since the usual temporary one may be memory."""
        (folder := cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        self._room = min(DISK_BYTES, int(shutil.disk_usage(folder).free * DISK_FRACTION))
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115  (closed with the shelf)
        weakref.finalize(self, self._file.close)
        return self._file
