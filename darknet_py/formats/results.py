"""Results as JSON, in a file or on stdout."""

import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, Self

from darknet_py.formats.growing import Draft, growing_file
from darknet_py.formats.images import SUFFIXES
from darknet_py.formats.video import VIDEO_SUFFIXES
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import STDOUT, Outputs, starts_like

_OTHER_FORMATS = {
    *(".csv", ".tsv", ".xml", ".yaml", ".yml", ".toml", ".jsonl", ".ndjson", ".html", ".md", ".pdf", ".xls", ".xlsx"),
    *(".npy", ".npz", ".pkl", ".parquet", ".gz", ".zip", *SUFFIXES, *VIDEO_SUFFIXES),
}
_is_results = starts_like(rb'\s*(\[\s*(\]|$|\{\s*"(frame_id|image_id)")|\{\s*"task")')  # Darknet's own too


def claim_json(outputs: Outputs, path: Path | None, set_aside: bool = False) -> None:
    if path is None or path == STDOUT:
        return
    outputs.claim(path, _is_results, set_aside)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DarknetError(f"{path}: these results are JSON, not {path.suffix}. End the name with .json.")


def claim_json_lines(outputs: Outputs, path: Path | None) -> None:
    if path is None or path == STDOUT:
        return
    outputs.claim(path, starts_like(rb'\{"frame_id"'))
    if path.suffix.lower() in _OTHER_FORMATS - {".jsonl", ".ndjson"}:
        raise DarknetError(f"{path}: these results are JSON lines, not {path.suffix}. End the name with .jsonl.")


def encoded(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace")


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    if path == STDOUT:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
    else:
        storage.write_atomically(path, chunks)


def write_json(path: Path, value: Any) -> None:
    _write(path, [encoded(value, indent=1), b"\n"])


class JsonList:
    """A JSON list with an entry on each line, kept on disk as it grows.

    It is written to `path` at the end; after a fault or Ctrl-C too, if it holds anything. With no path it only counts.
    """

    def __init__(self, path: Path | None, whole_or_nothing: bool = False) -> None:
        self._path, self._whole_or_nothing, self.count = path, whole_or_nothing, 0

    def __enter__(self) -> Self:
        self._spool = tempfile.SpooledTemporaryFile(1 << 20)
        return self

    def append(self, entry: dict[str, Any]) -> None:
        if self._path:
            self._spool.write(b",\n" * bool(self.count) + encoded(entry))
        self.count += 1

    def __exit__(self, _: object, fault: BaseException | None, __: object) -> None:
        with self._spool:
            partial = self.count and not self._whole_or_nothing and not isinstance(fault, OSError)
            if self._path and (partial or not fault):
                self._spool.seek(0)
                _write(self._path, itertools.chain([b"[\n"], self._spool, [b"\n]\n"]))


AddEntry = Callable[[dict[str, Any]], None]


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with nullcontext(sys.stdout.buffer) if path == STDOUT else path.open("wb") as file:
        yield file


@contextmanager
def json_lines(path: Path) -> Iterator[AddEntry]:
    """Each entry is a line, written in place as soon as it is given."""
    with _opened(path) as file:

        def add(entry: dict[str, Any]) -> None:
            file.write(encoded(entry) + b"\n")
            file.flush()

        yield add


@contextmanager
def growing_json_list(path: Path) -> Iterator[AddEntry]:
    """As JsonList, for a run that may be killed: the file is a closed list after every entry."""
    end, count = b"\n]\n", 0
    with nullcontext(Draft(path)) if path == STDOUT else growing_file(path) as draft, _opened(draft.path) as file:
        rewinds = draft.path != path

        def add(entry: dict[str, Any]) -> None:
            nonlocal count
            draft.is_whole = False
            if count and rewinds:
                file.seek(-len(end), os.SEEK_END)
            file.write((b",\n" if count else b"[\n") + encoded(entry) + end * rewinds)
            file.flush()
            draft.is_whole, count = True, count + 1

        try:
            yield add
        finally:
            if not rewinds:
                file.write(b"[" * (not count) + end)
                file.flush()
