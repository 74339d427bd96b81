"""Files that are either whole or absent, and a cache built on them."""

import contextlib
import errno
import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from platformdirs import user_cache_path

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8)  # seconds. A virus scanner or a reader lets go of a file within these


class HeldFileError(PermissionError):
    """Windows does not move, replace or delete a file while a program has it open."""


def move(path: Path, target: Path) -> None:
    """Replaces the target. Waits a moment for a program that holds either."""
    for pause in (*PAUSES, None):
        try:
            path.replace(target)
            return
        except OSError as error:
            if getattr(error, "winerror", None) not in (5, 32):  # access denied, and sharing violation
                raise
            if pause is None:
                raise HeldFileError(
                    errno.EACCES, "Another program has it open, or it is read-only", str(path)
                ) from error
            time.sleep(pause)


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """After a crash or a full disk, `path` has either its old content or all of the new."""
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(chunks)


@contextlib.contextmanager
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """A file to write, which takes the place of `path` if all goes well."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial{suffix}")
    try:
        yield draft
        with draft.open("ab") as file:
            os.fsync(file.fileno())
        move(draft, path)
    except OSError as error:
        if error.errno == errno.EPIPE or error.filename not in (None, str(draft)):
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `folder` if all goes well. That must be absent or empty."""
    folder = Path(os.path.abspath(folder))
    (draft := folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.partial")).mkdir(parents=True)
    try:
        yield draft
        if folder.exists():  # perhaps as the working directory, which must not be replaced
            for path in draft.iterdir():
                shutil.move(path, folder / path.name)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def path_from(folder: Path, path: Path) -> str:
    """The way from the folder to the path, which holds when the two move together."""
    try:
        return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
    except ValueError:  # on another drive
        return os.path.abspath(path)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    return Path(os.environ.get("DARKNET_PY_CACHE") or user_cache_path("darknet-py", appauthor=False))


def recall(key: str) -> bytes | None:
    """The bytes remembered under `key`. A missing or damaged entry gives None."""
    try:
        entry = (cache_folder() / key).read_bytes()
    except OSError:
        return None
    checksum, content = entry[:32], entry[32:]
    return content if hashlib.sha256(content).digest() == checksum else None


def remember(key: str, content: bytes) -> None:
    """A cache that cannot be written costs time only."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(cache_folder() / key, [hashlib.sha256(content).digest(), content])


@contextlib.contextmanager
def turn_at(key: str) -> Iterator[None]:
    """Waits for other processes that are making the same entries. It is only to save work, so it may give up."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_folder() / f"{key}.lock", timeout=90))
        yield
