""".data files, and the lists of names and images that they point to."""

import os
import re
from pathlib import Path

from darknet_py.errors import DarknetError
from darknet_py.formats.cfg import Section
from darknet_py.formats.text import read_lines, resolve, unquote

_KEYS = ("classes", "train", "valid", "test", "names", "labels", "top", "backup", "saveweights", "savelast")
_RARE_KEYS = ("results", "eval", "map", "difficult", "leaves", "start")


class DataFile(Section):
    """Unlike a cfg's, its values keep their inner spaces: they are paths."""

    def __init__(self, path: Path) -> None:
        super().__init__("", str(path))
        self.path = path
        for number, line in read_lines(path, most=1 << 20):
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
                if not (path := Path(resolve(self.text(key), self.path))).is_file():
                    raise self.fault(key, f"no such file, from the working directory or from {self.path.parent}/.")
                return path
        return None

    def folder(self, key: str, default: str) -> Path:
        """A folder to write to: from the working directory, unless it exists only beside this file."""
        return Path(os.path.expanduser(resolve(self.text(key, default), self.path)))


def read_names(path: Path) -> list[str]:
    if not (names := [name for _, name in read_lines(path, most=64 << 20)]):
        raise DarknetError(f"{path}: holds no names. Write one class name on each line.")
    return names


def names_beside(weights: Path | None) -> Path | None:
    """The class names that were saved with these weights."""
    path = weights and weights.parent / f"{weights.stem}.names"
    return path if path and path.is_file() else None


def read_list(path: Path) -> list[tuple[int, str]]:
    """The entries of a list of images, with their line numbers."""
    if not (entries := [(number, unquote(line)) for number, line in read_lines(path)]):
        raise DarknetError(f"{path}: the list is empty. Write the path of one image on each line.")
    return entries
