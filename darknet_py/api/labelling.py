"""`detect --save-labels`: a YOLO label file for each image, and the names that its numbers stand for."""

import os
from collections.abc import Sequence
from pathlib import Path

from darknet_py.formats.data import names_text, read_names
from darknet_py.formats.labels import boxes_text, find_labels, label_places
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import Attic, Outputs
from darknet_py.tasks.detect.results import Detection, as_labels

NAMES_FILE = "classes.txt"  # where LabelImg and `new` look


def _new_place(image: str) -> str:
    """In the labels/ tree, if the set has one."""
    beside, places = os.path.splitext(image)[0] + ".txt", list(label_places(image))
    return next((place for place in places if place != beside and os.path.isdir(os.path.dirname(place))), places[0])


class Labeller:
    def __init__(self, outputs: Outputs, names: list[str], overwrite: bool, set_aside: bool) -> None:
        """With `set_aside`, labels that we wrote are replaced, and any others are moved to earlier-N/."""
        self._outputs, self._names, self._overwrite = outputs, names, overwrite or set_aside
        self._attic = Attic() if set_aside and not overwrite else None
        self._files, self._folders = dict[str, Path](), set[Path]()

    def claim(self, image: str) -> None:
        existing = find_labels(image)
        if (key := os.path.abspath(image)) in self._files or (existing and not self._overwrite):
            return
        if not os.path.isfile(image):  # which is reported when its turn comes
            return
        path = self._files[key] = self._outputs.claim(Path(existing or _new_place(image)), lambda _: True)
        if self._names and path.parent not in self._folders:
            self._folders.add(path.parent)
            if not (names_file := path.with_name(NAMES_FILE)).exists():
                self._outputs.claim(names_file, lambda _: True)
            elif read_names(names_file)[: len(self._names)] != self._names:
                fault = f"{names_file} has other classes than this network, so the new labels would be misread."
                if not self._attic:
                    raise DarknetError(f"{fault} Label these images in another folder.")
                remark(fault)

    def save(self, image: str, detections: Sequence[Detection]) -> None:
        if not (path := self._files.get(os.path.abspath(image))):
            raise DarknetError(f"{find_labels(image)} exists, and was kept. --overwrite-labels replaces it.")
        if self._names and not path.with_name(NAMES_FILE).exists():
            storage.write_atomically(path.with_name(NAMES_FILE), [names_text(self._names)])
        content = boxes_text(as_labels(detections), decimals=4).encode()
        if self._attic:  # a label file has no room for a signature, so the cache remembers what we wrote
            key = f"labels-{storage.digest(os.path.realpath(path))}"
            if path.is_file() and path.read_bytes() not in (content, storage.recall(key)):
                self._attic = Attic() if self._attic.beside(path).exists() else self._attic
                self._attic.take(path)
            storage.remember(key, content)
        storage.write_atomically(path, [content])
