"""Where the paths in a .data file or a list point, and walking a folder."""

import os
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from darknet_py.support.errors import remark

type FilePath = str | PathLike[str]
Found = tuple[str, os.stat_result]
PROJECT_FILE = "project.json"
_NOT_DATA = (".", "__MACOSX", "darkmark_image_cache")  # DarkMark keeps resized copies and tiles of every image there


def is_project(folder: FilePath) -> bool:
    return all(os.path.isfile(os.path.join(folder, name)) for name in (PROJECT_FILE, "net.data"))


def _former_place(folder: Path) -> str:
    """Where a project without a project.json was made. Its paths are absolute, and stand for those in `folder`."""
    if not all((folder / name).is_file() for name in ("net.data", "net.cfg", "net.names", "train.txt")):
        return ""
    text = os.fsdecode((folder / "net.data").read_bytes())
    made = re.search(r"(?ms)^train = ([^\n]+[/\\])train\.txt$.*^names = \1net\.names$.*^backup = \1backup$", text)
    return made[1] if made and os.path.isabs(made[1]) and made[1] != os.path.join(folder.absolute(), "") else ""


def first_found(places: Iterable[str]) -> Found | None:
    for place in places:
        try:
            return place, os.stat(place)
        except (OSError, ValueError):
            continue
    return None


class Locator:
    """Finds what one file names: from the working directory, as in Darknet, or else from that file's folder.

    A project's files start from their own folder, so that it can be copied and moved.
    """

    def __init__(self, named_in: Path, working_directory: str = "") -> None:
        own, working = (os.path.join(folder, "") for folder in (os.path.dirname(named_in), working_directory))
        self.folder, self._former = own, _former_place(named_in.parent)
        self._bases = [own] if is_project(named_in.parent) else [working, own]

    def places(self, name: str) -> Iterator[str]:
        """Where it may be, the likeliest first."""
        if self._former and name.startswith(self._former):
            name = os.path.abspath(self.folder + name.removeprefix(self._former))
        yield from self._from_bases(name)
        for spelling in (os.path.expanduser(name), name.replace("\\", "/")):  # the second from Windows
            yield from self._from_bases(spelling) if spelling != name else ()

    def _from_bases(self, name: str) -> list[str]:
        return [name] if os.path.isabs(name) else [base + name for base in self._bases]

    def __call__(self, name: str) -> str:
        """The first place that exists, or else the likeliest."""
        return next((place for place in self.places(name) if os.path.exists(place)), None) or next(self.places(name))


def _leads_back(link: str, folder: str) -> bool:
    return Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(link))


def subfolders(folder: Path) -> list[Path]:
    """Sorted, without hidden ones and links that lead back up."""
    found = (path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(_NOT_DATA))
    return [path for path in found if not (path.is_symlink() and _leads_back(str(path), str(folder)))]


def files_under(root: FilePath, quiet: bool = False) -> Iterator[os.DirEntry[str]]:
    """At any depth, without hidden files and projects. A folder is read once, however many links lead to it."""
    top = os.fspath(root)
    waiting, links, seen, repeated = [top], list[str](), set[str](), list[str]()
    while waiting or links:
        folder = waiting.pop() if waiting else links.pop(0)  # under its own name, if it has one here
        if (real := os.path.realpath(folder)) in seen or (folder != top and _leads_back(folder, top)):
            repeated.append(folder)
            continue
        seen.add(real)
        if folder != top and is_project(folder):
            continue
        with os.scandir(folder) as entries:
            inner = []
            for entry in entries:
                if entry.name.startswith(_NOT_DATA):
                    continue
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    inner.append(entry)
                else:
                    yield entry
        for entry in sorted(inner, key=lambda entry: entry.name):
            (links if entry.is_symlink() else waiting).append(entry.path)
    if repeated and not quiet:
        some = f"{len(repeated)} links, such as {repeated[0]},"
        remark(f"{root}: {some} lead back or to a folder already read. They are skipped.")
