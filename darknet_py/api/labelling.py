"""`detect --save-labels`: a YOLO label file for each image, and the names that its numbers stand for."""

import os
from collections.abc import Sequence
from pathlib import Path

from darknet_py.formats.data import names_text, read_names
from darknet_py.formats.labels import boxes_text, find_labels, label_places
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import Outputs
from darknet_py.tasks.detect.results import Detection, as_labels

NAMES_FILE = "classes.txt"  # where LabelImg and `new` look


def _new_place(image: str) -> str:
    """In the labels/ tree, if the set has one."""
    beside, places = os.path.splitext(image)[0] + ".txt", list(label_places(image))
    return next((place for place in places if place != beside and os.path.isdir(os.path.dirname(place))), places[0])


class Labeller:
    def __init__(self, outputs: Outputs, names: list[str], overwrite: bool) -> None:
        self._outputs, self._names, self._overwrite = outputs, names, overwrite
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
                raise DarknetError(
                    f"{names_file} has other classes than this network, so the new labels would be misread. "
                    "Label these images in another folder."
                )

    def save(self, image: str, detections: Sequence[Detection]) -> None:
        if not (path := self._files.get(os.path.abspath(image))):
            raise DarknetError(f"{find_labels(image)} exists, and was kept. --overwrite-labels replaces it.")
        if self._names and not path.with_name(NAMES_FILE).exists():
            storage.write_atomically(path.with_name(NAMES_FILE), [names_text(self._names)])
        storage.write_atomically(path, [boxes_text(as_labels(detections), decimals=4).encode()])
