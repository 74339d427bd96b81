"""What a project remembers: project.json has its sources, and project-images.jsonl what it made of each image."""

import json
import os
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from darknet_py.formats.images import SUFFIXES, Header
from darknet_py.formats.paths import PROJECT_FILE, files_under
from darknet_py.formats.text import read_bytes
from darknet_py.projects.gathering import Picture
from darknet_py.projects.sources.records import Choices, Reading
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError

VERSION = 2  # a project of version 1 has no project.json
INDEX_FILE = "project-images.jsonl"


@dataclass
class Origin:
    """A source. Paths of its own start from `base`."""

    path: str  # from the project's folder
    absolute: str  # where it was last seen, for when only the project has moved
    working_directory: str  # that `new` ran in, where a .data file's paths start
    examples: list[str] = field(default_factory=list)  # a few of its images, by which it is recognised
    trees: list[str] = field(default_factory=list)  # watched at any depth
    folders: list[str] = field(default_factory=list)  # watched without their subfolders
    stamp: int | None = None  # of those, when they were read

    @property
    def base(self) -> str:
        return self.absolute if os.path.isdir(self.absolute) else os.path.dirname(self.absolute)

    def watch(self, readings: Sequence[Reading], read_since: int) -> None:
        trees = {os.path.abspath(tree) for reading in readings for tree in reading.trees}
        records = [record for reading in readings for record in reading.records]
        files = {
            *(file for r in readings for file in r.files),
            *(r.image for r in records),
            *(r.origin for r in records),
        }
        folders = {os.path.abspath(folder) for folder in set(map(os.path.dirname, filter(None, files)))} | {self.base}
        trees = {tree for tree in trees if not any(Path(tree).is_relative_to(other) for other in trees - {tree})}
        folders = {f for f in folders if os.path.isdir(f) and not any(Path(f).is_relative_to(tree) for tree in trees)}
        self.trees, self.folders = (
            sorted(storage.path_from(Path(self.base), Path(p)) for p in own) for own in (trees, folders)
        )
        self.stamp = self.stamp_now(read_since)

    def stamp_now(self, read_since: int | None = None) -> int | None:
        """Changes when any watched file does. None if that cannot be known, as when labels changed while being read."""
        total, latest, base = 0, 0, self.base
        suffixes = tuple(SUFFIXES | {suffix.upper() for suffix in SUFFIXES})
        try:
            walks = [files_under(os.path.join(base, tree), quiet=True) for tree in self.trees]
            for walk in (*walks, *(os.scandir(os.path.join(base, folder)) for folder in self.folders)):
                for entry in walk:
                    if entry.is_file():
                        status, name = entry.stat(), entry.path[len(base) :]
                        # Linking an image changes its ctime, and nothing else.
                        changed = 0 if name.endswith(suffixes) else status.st_ctime_ns
                        total += hash(
                            (zlib.crc32(name.encode(errors="replace")), status.st_size, status.st_mtime_ns, changed)
                        )
                        latest = changed if changed > latest else latest
        except OSError:
            return None
        return None if read_since and read_since < latest <= time.time_ns() else total % 2**53


@dataclass
class Entry:
    """An image that the project has, or once had."""

    source: int
    key: str  # its path, from the source's base
    picture: Picture
    side: str
    file: str = ""  # its link in the project
    labels: str | None = None  # a digest of the source's labels as last seen
    present: bool = True


@dataclass
class Manifest:
    sources: list[Origin]
    by_class: bool  # it is a classifier's
    names: list[str]  # as the sources spell them; net.names may rename them
    choices: Choices

    def save(self, folder: Path) -> None:
        text = json.dumps({"version": VERSION, **asdict(self)}, indent=1)
        storage.write_atomically(folder / PROJECT_FILE, [f"{text}\n".encode()])


def _damaged(path: Path, error: Exception) -> DarknetError:
    return DarknetError(f"{path}: cannot be read ({error!r}). Restore it, or make the project again with `new`.")


def read_manifest(folder: Path) -> Manifest:
    try:
        facts = json.loads(read_bytes(folder / PROJECT_FILE))
        if (version := facts.pop("version")) > VERSION:
            raise DarknetError(f"{folder} is a project of format {version}, from a newer darknet-py. Upgrade.")
        choices = Choices(**facts["choices"] | {"names": tuple(facts["choices"]["names"])})
        return Manifest(**facts | {"sources": [Origin(**own) for own in facts["sources"]], "choices": choices})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(folder / PROJECT_FILE, error) from None


def read_entries(folder: Path) -> list[Entry]:
    def entry(facts: dict[str, Any]) -> Entry:
        (size, modified), digest, header = facts.pop("picture")
        return Entry(**facts, picture=Picture((size, modified), digest, Header(*header)))

    try:
        return [entry(json.loads(line)) for line in read_bytes(folder / INDEX_FILE).splitlines()]
    except (ValueError, LookupError, TypeError) as error:
        raise _damaged(folder / INDEX_FILE, error) from None


def save_entries(folder: Path, entries: Iterable[Entry]) -> None:
    storage.write_atomically(folder / INDEX_FILE, (f"{json.dumps(vars(entry))}\n".encode() for entry in entries))
