"""The files that a command will write. All are checked before any is written, and none of the user's is lost."""

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.storage import move

STDOUT = Path("-")
# Ends the pictures and videos that we write, so that a later run knows them from the user's own. An editor drops it.
SIGNATURE = b"Drawn by darknet-py"
Recognizer = Callable[[Path], bool]  # whether a file is an earlier output of the same kind


def is_signed(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(SIGNATURE) - 16))  # a PNG file has 16 bytes after it
        return SIGNATURE in file.read()


def starts_like(pattern: bytes) -> Recognizer:
    def recognizes(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(4096), re.DOTALL) is not None

    return recognizes


def unwritable(folder: Path) -> Path | None:
    """What keeps files from being written in this folder, which need not exist yet."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    return None if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK) else nearest


class Attic:
    """Takes files that are in the way, into a new earlier-N/ beside them."""

    def __init__(self) -> None:
        self._folders: dict[Path, Path] = {}
        self._lock = threading.Lock()

    def beside(self, path: Path) -> Path:
        """The place for this file."""
        with self._lock:  # a run's saves and its chart are on different threads
            if path.parent not in self._folders:
                folders = (path.with_name(f"earlier-{number}") for number in itertools.count(1))
                (folder := next(folder for folder in folders if not os.path.lexists(folder))).mkdir()
                self._folders[path.parent] = folder
        return self._folders[path.parent] / path.name

    def take(self, path: Path, *companions: Path) -> None:
        """All of them, or none."""
        with contextlib.ExitStack() as undoing:
            for file in (path, *companions):
                move(file, place := self.beside(file))
                undoing.callback(move, place, file)
            undoing.pop_all()
        remark(f"{path} was there already, and has been moved to {self._folders[path.parent]}/.")


def _identity(path: Path | str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


class Outputs:
    def __init__(self, inputs: Iterable[Path | str | None] = ()) -> None:
        self._unseen, self._inputs = list(filter(None, inputs)), set[tuple[int, int] | None]()
        self._claimed, self._folders, self._in_the_way = set[str](), dict[Path, str](), list[Path]()
        self._attic = Attic()

    def protect(self, inputs: Iterable[Path | str]) -> None:
        self._unseen += inputs

    def claim(self, path: Path, is_ours: Recognizer, set_aside: bool = False) -> Path:
        """An earlier output is replaced. Any other file is an error or, if we chose the name, is `set_aside`."""
        if path == STDOUT:
            raise DarknetError("Only --out can be -, for JSON on stdout. Name a file.")
        if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device
            return path
        real = Path(os.path.realpath(path)) if path.is_symlink() else path
        if real.parent not in self._folders:
            if obstacle := unwritable(real.parent):
                raise DarknetError(f"{path}: {obstacle} is not a writable folder. Choose another place.")
            self._folders[real.parent] = os.path.realpath(real.parent)
        if (key := os.path.join(self._folders[real.parent], real.name)) in self._claimed:
            raise DarknetError(f"{path} would be written twice. Give each output its own name.")
        self._claimed.add(key)
        if path.exists():
            self._check_existing(path, is_ours, set_aside)
        return path

    def _check_existing(self, path: Path, is_ours: Recognizer, set_aside: bool) -> None:
        if path.is_dir() or not os.access(path, os.W_OK):
            raise DarknetError(f"{path}: cannot write a file there. Choose another place.")
        while self._unseen:
            self._inputs.add(_identity(self._unseen.pop()))
        if _identity(path) in self._inputs:
            raise DarknetError(f"{path} is an input, and would be lost. Choose another name to write to.")
        if not path.stat().st_size or is_ours(path):
            return
        if not set_aside:
            raise DarknetError(
                f"{path} is not an earlier output of this kind, and would be lost. Choose another name, or delete it."
            )
        self._in_the_way.append(path)

    def make_room(self) -> None:
        """Once everything has been claimed."""
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        while self._in_the_way:
            self._attic.take(self._in_the_way.pop())
