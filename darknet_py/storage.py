"""Files that are either whole or absent, and a cache built on them."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_cache_path


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """After a crash or a full disk, `path` has either its old content or all of the new."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        with path.open("wb") as stream:
            stream.writelines(chunks)
        return
    path = path.resolve() if path.is_symlink() else path
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with temporary.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _cache_folder() -> Path:
    return Path(os.environ.get("DARKNET_PY_CACHE") or user_cache_path("darknet-py", appauthor=False))


def recall(key: str) -> bytes | None:
    """The bytes remembered under `key`. A missing or damaged entry gives None."""
    try:
        entry = (_cache_folder() / key).read_bytes()
    except OSError:
        return None
    checksum, content = entry[:32], entry[32:]
    return content if hashlib.sha256(content).digest() == checksum else None


def remember(key: str, content: bytes) -> None:
    """A cache that cannot be written costs time only."""
    with contextlib.suppress(OSError):
        _cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(_cache_folder() / key, [hashlib.sha256(content).digest(), content])
