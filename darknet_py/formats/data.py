""".data files, and the lists of names and images that they point to."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from darknet_py.formats.cfg import Section
from darknet_py.formats.paths import Locator
from darknet_py.formats.text import PADDING, read_lines, unquote
from darknet_py.support.errors import DarknetError

_KEYS = ("classes", "train", "valid", "test", "names", "labels", "top", "backup", "saveweights", "savelast")
_RARE_KEYS = ("results", "eval", "map", "difficult", "leaves", "start", "rows")
_NOT_NAMES = re.compile(r"(classes|train|valid|names|labels|backup)\s*=|(names|nc)\s*:|\[net(work)?\]$|[{[]\s*($|\")")


class DataFile(Section):
    """Unlike a cfg's, its values keep their inner spaces: they are paths."""

    def __init__(self, path: Path, working_directory: str = "") -> None:
        super().__init__("", str(path))
        self.path, self.working_directory, self.locator = path, working_directory, Locator(path, working_directory)
        for number, line in read_lines(path, most=1 << 20, has_comments=True):
            if line.startswith("["):
                raise DarknetError(f"{path}:{number}: a .data file has no sections. Are the arguments in order?")
            if not line.startswith(("#", ";")):
                commented = re.split(r"""\s+[#;](?![^\s"']*[/\\.]|[^"']*["']$)""", line)[0]  # not "set #2/a.txt"
                self.add(commented, f"{path}:{number}")
        self.ignore(*_KEYS, *_RARE_KEYS)
        self.remark_unknown_keys()

    def file(self, *keys: str) -> Path | None:
        """The file under the first of the keys that is present."""
        for key in keys:
            if key in self:
                if not (path := Path(self.locator(self.text(key)))).is_file():
                    raise self.fault(key, f"no such file, from the working directory or from {self.path.parent}/.")
                return path
        return None

    def folder(self, key: str, default: str) -> Path:
        """A folder to write to: from the working directory, unless it exists only beside this file."""
        return Path(self.locator(os.path.expanduser(self.text(key, default))))


def class_name(text: str) -> str:
    """As a names file would hold it. macOS spells accents in file names differently."""
    return unicodedata.normalize("NFC", re.sub(r"[\r\n]+", " ", text).strip(PADDING))


def read_names(path: Path, classes: int = 0) -> list[str]:
    """Blank lines are skipped, unless `classes` shows that they stand for unused classes, which get their numbers."""
    if not (lines := read_lines(path, most=64 << 20)):
        raise DarknetError(f"{path}: holds no names. Write one class name on each line.")
    if other := next((line for line in lines if _NOT_NAMES.match(line[1])), None):
        raise DarknetError(
            f"{path}:{other[0]}: {other[1][:40]!r} is not a class name. A names file has one name on each line; "
            "a .data file goes with --data."
        )
    if len(lines) < classes == lines[-1][0]:
        named = dict(lines)
        lines = [(number, named.get(number, str(number - 1))) for number in range(1, classes + 1)]
    return [class_name(name) for _, name in lines]


def names_text(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode(errors="replace")


def names_beside(weights: Path | None) -> Path | None:
    """The class names that were saved with these weights."""
    path = weights and weights.parent / f"{weights.stem}.names"
    return path if path and path.is_file() else None


def read_list(path: Path) -> list[tuple[int, str]]:
    """The entries of a list of images, with their line numbers."""
    if not (entries := [(number, unquote(line)) for number, line in read_lines(path)]):
        raise DarknetError(f"{path}: the list is empty. Write the path of one image on each line.")
    return entries
