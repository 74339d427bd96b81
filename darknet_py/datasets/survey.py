"""Reads every image and label of a list before they are needed, and remembers the files that were sound."""

import hashlib
import io
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.source import Listing
from darknet_py.formats.images import read_image
from darknet_py.formats.paths import Found, first_found
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError
from darknet_py.support.progress import with_bar
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import prefetched

NO_BOXES = np.zeros((0, 5), np.float32)
CHUNK = 64  # entries that a thread takes at a time, since a small image decodes faster than it is handed over
CACHE_FORMAT = 2  # raised whenever a file would be read differently


class Entry(NamedTuple):
    line: int
    files: list[str]  # the image; then its label file, or the second image and the flow
    stamp: int  # changes when any of them does
    label: int


class Finding(NamedTuple):
    boxes: np.ndarray
    decoded_bytes: int = 0  # this and the rest are 0 if it was not decoded
    width: int = 0
    height: int = 0
    digest: int = 0


class Reader(ABC):
    """How one task's examples lie in the files of one list."""

    def __init__(self, listing: Listing, channels: int) -> None:
        self.listing, self.channels = listing, channels

    @property
    def options(self) -> object:
        """All that its findings depend on, besides the files."""
        return type(self).__name__, self.channels

    def find(self, name: str) -> Found:
        if found := first_found(self.listing.locator.places(name)):
            return found
        raise ValueError(f"{name}: no such file. Mend the path, or remove the line.")

    @abstractmethod
    def locate(self, text: str) -> tuple[list[Found], int]:
        """An entry's files and class. Raises ValueError."""

    def review(self, entries: Sequence[Entry], faults: list[str]) -> None:  # noqa: B027  (optional)
        """Sees all the entries, before any is read."""

    def boxes(self, entry: Entry) -> np.ndarray:
        return NO_BOXES

    def decode(self, files: list[str]) -> Any:
        return read_image(Path(files[0]), self.channels)

    @abstractmethod
    def truth(self, entry: Entry, finding: Finding) -> Any: ...


def survey(reader: Reader, decode: bool, faults: list[str]) -> Examples:
    """Adds what is wrong to `faults`. Without `decode`, images are only looked for."""
    entries = _locate(reader, faults)
    reader.review(entries, faults)
    findings = _inspect_all(reader, entries, decode, faults)
    files = [entry.files for entry in entries]
    table = np.array([finding[1:] for finding in findings], np.int64).reshape(-1, 4)
    return Examples(
        paths=[own[0] for own in files],
        truth=list(map(reader.truth, entries, findings)),
        decode=lambda index: reader.decode(files[index]),
        on_disk=True,
        total_bytes=int(table[:, 0].sum()),
        sizes=table[:, 1:3],
        digests=table[:, 3],
    )


def _locate(reader: Reader, faults: list[str]) -> list[Entry]:
    entries = []
    for line, text in reader.listing.entries:
        try:
            found, label = reader.locate(text)
        except ValueError as error:
            faults.append(f"{reader.listing.place(line)}: {error}")
            continue
        stamp = zlib.crc32(text.encode(errors="replace"))  # not every file system numbers its files
        for _, status in found:
            stamp = hash((stamp, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        entries.append(Entry(line, [path for path, _ in found], stamp, label))
    return entries


def _inspect(reader: Reader, entry: Entry, decode: bool) -> Finding | list[str]:
    finding, problems = Finding(NO_BOXES), []
    try:
        if decode:
            decoded = reader.decode(entry.files)
            arrays, digest = decoded if isinstance(decoded, tuple) else (decoded,), hashlib.sha256()
            for array in arrays:
                digest.update(np.ascontiguousarray(array).data)
            height, width = arrays[0].shape[:2]
            size = sum(array.nbytes for array in arrays)
            finding = Finding(NO_BOXES, size, width, height, int.from_bytes(digest.digest()[:7]) ^ width)
    except DarknetError as error:
        problems.append(str(error))
    try:
        finding = finding._replace(boxes=reader.boxes(entry))
    except DarknetError as error:
        problems.append(str(error))
    return problems or finding


def _inspect_all(reader: Reader, entries: list[Entry], decode: bool, faults: list[str]) -> list[Finding]:
    listing = reader.listing
    key = "survey_" + storage.digest(os.path.abspath(listing.origin), reader.options, CACHE_FORMAT)
    known, unread = _recall(key), Finding(NO_BOXES)
    if new := [e for e in entries if e.stamp not in known or (decode and not known[e.stamp].decoded_bytes)]:
        chunks = batched(new, CHUNK)
        results = prefetched(lambda chunk: [_inspect(reader, e, decode) for e in chunk], chunks, 64, thread_count())
        results_shown = with_bar(chain.from_iterable(results), len(new), f"Checking {listing.origin.name}")
        for entry, result in zip(new, results_shown, strict=True):
            if isinstance(result, Finding):
                known[entry.stamp] = result
            else:
                faults += [f"{problem} (listed at {listing.place(entry.line)})" for problem in result]
        _remember(key, {entry.stamp: known[entry.stamp] for entry in entries if entry.stamp in known})
    return [known.get(entry.stamp, unread) for entry in entries]


def _recall(key: str) -> dict[int, Finding]:
    if not (content := storage.recall(key)):
        return {}
    saved = np.load(io.BytesIO(content))
    boxes = saved["boxes"]
    return {stamp: Finding(boxes[end - count : end], *rest) for stamp, count, *rest, end in saved["table"].tolist()}


def _remember(key: str, known: dict[int, Finding]) -> None:
    table = np.array([(stamp, len(f.boxes), *f[1:]) for stamp, f in known.items()], np.int64).reshape(-1, 6)
    boxes = np.concatenate([NO_BOXES, *(finding.boxes for finding in known.values())])
    np.savez(content := io.BytesIO(), table=np.column_stack([table, table[:, 1].cumsum()]), boxes=boxes)
    storage.remember(key, content.getvalue())
