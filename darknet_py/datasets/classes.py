"""Which class a classifier's image belongs to. Darknet takes any substring of the path, and finds `rain` in train/."""

import os
import re
import unicodedata
from collections.abc import Sequence

from darknet_py.datasets.source import SPLIT_FOLDERS

_SPLITS = {name for names in SPLIT_FOLDERS.values() for name in names}  # `train` may be a class and a folder


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS spells accents in file names differently


def _token(name: str) -> str:
    """A pattern for the name where it does not continue a word, or a number."""
    before, after = (r"\d" if edge.isdigit() else r"[^\W\d_]" for edge in (name[0], name[-1]))
    return f"(?<!{before}){re.escape(name)}(?!{after})"


class ClassFinder:
    def __init__(self, labels: Sequence[str]) -> None:
        self._classes = {_plain(label): index for index, label in enumerate(labels)}
        self._tokens = re.compile("|".join(map(_token, sorted(self._classes, key=len, reverse=True))))

    def __call__(self, path: str) -> int:
        """Its folder's name; else a whole token of its file name, longest first; else a folder further up."""
        *folders, name = _plain(os.path.abspath(path)).split(os.sep)
        folder = folders[-1]
        if folder in self._classes and folder not in _SPLITS:
            return self._classes[folder]
        found = set(self._tokens.findall(os.path.splitext(name)[0])) or self._classes.keys() & {folder}
        found = found or self._classes.keys() & set(folders) - _SPLITS or set(self._tokens.findall(folder))
        if len(found) == 1:
            return self._classes[found.pop()]
        problem = f"could be of class {' or '.join(sorted(found))}" if found else "names no class"
        raise ValueError(f"{path} {problem}. Put it in a folder named after its class.")
