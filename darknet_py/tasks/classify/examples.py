"""Which class a classifier's image belongs to. Darknet takes any substring of the path, and finds `rain` in train/."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from darknet_py.datasets.source import SPLIT_FOLDERS, Listing
from darknet_py.datasets.survey import Entry, Finding, Reader
from darknet_py.formats.data import class_name
from darknet_py.formats.paths import Found

_SPLITS = {name for names in SPLIT_FOLDERS.values() for name in names}  # `train` may be a class and a folder


def _token(name: str) -> str:
    """A pattern for the name where it does not continue a word, or a number."""
    before, after = (r"\d" if edge.isdigit() else r"[^\W\d_]" for edge in (name[0], name[-1]))
    return f"(?<!{before}){re.escape(name)}(?!{after})"


class ClassFinder:
    def __init__(self, labels: Sequence[str]) -> None:
        self._classes = {class_name(label): index for index, label in enumerate(labels)}
        self._tokens = re.compile("|".join(map(_token, sorted(self._classes, key=len, reverse=True))))

    def __call__(self, path: str) -> int:
        """Its folder's name; else a whole token of its file name, longest first; else a folder further up."""
        *folders, name = (part.strip() for part in class_name(os.path.abspath(path)).split(os.sep))
        folder = folders[-1]
        if folder in self._classes and folder not in _SPLITS:
            return self._classes[folder]
        found = set(self._tokens.findall(os.path.splitext(name)[0])) or self._classes.keys() & {folder}
        found = found or self._classes.keys() & set(folders) - _SPLITS or set(self._tokens.findall(folder))
        if len(found) == 1:
            return self._classes[found.pop()]
        problem = f"could be of class {' or '.join(sorted(found))}" if found else "names no class"
        raise ValueError(f"{path} {problem}. Put it in a folder named after its class.")


class ClassReader(Reader):
    def __init__(self, listing: Listing, channels: int, labels: Sequence[str]) -> None:
        super().__init__(listing, channels)
        self._classes, self._find_class = {label: k for k, label in enumerate(labels)}, ClassFinder(labels)
        self._has_class_folders = listing.origin.is_dir()

    def locate(self, text: str) -> tuple[list[Found], int]:
        image = self.find(text)
        if not self._has_class_folders:
            return [image], self._find_class(image[0])
        if (folder := class_name(Path(text).relative_to(self.listing.origin).parts[0])) not in self._classes:
            raise ValueError(f"{text} is not in the folder of a known class. Move or remove it.")
        return [image], self._classes[folder]

    def truth(self, entry: Entry, finding: Finding) -> int:
        return entry.label
