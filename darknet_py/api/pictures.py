"""Where `detect` puts the pictures that it draws, on another thread."""

import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from darknet_py.formats.images import SUFFIXES, check_picture_name, write_picture
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import STDOUT, Outputs, is_signed
from darknet_py.support.workers import Job, Workers
from darknet_py.tasks.detect.results import Detection, drawn
from darknet_py.tasks.inference import Inferred

PICTURE, FOLDER = Path("predictions.jpg"), Path("predictions")
MOST_BEHIND = 4  # pictures


class Painter:
    """Draws a few pictures behind the caller, in order. Leaving the `with` waits for them all."""

    def __init__(self) -> None:
        self._thread, self._waiting = Workers(1), deque[Job[None]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.catch_up()
        finally:
            self._thread.close()

    def paint(self, inferred: Inferred, detections: Sequence[Detection], write: Callable[[np.ndarray], None]) -> None:
        self.begin(lambda: write(drawn(inferred.pixels(), detections)))

    def begin(self, work: Callable[[], None], most_behind: int = MOST_BEHIND) -> None:
        self._waiting.append(self._thread.submit(work))
        self.catch_up(most_behind)

    def catch_up(self, behind: int = 0) -> None:
        while len(self._waiting) > behind:
            self._waiting.popleft().result()


def is_earlier_picture(path: Path, place: Path | None) -> bool:
    """Whether it was drawn into `place`, or the usual folder, and so is not one of a folder's images."""
    inside = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(place or FOLDER))
    return inside and (place is None or is_signed(path))


class Gallery:
    """Several images get a folder, and no two share a name in it."""

    def __init__(self, outputs: Outputs, place: Path | None, several: bool, latest_too: bool) -> None:
        """With `latest_too` each is also drawn where a script that feeds Darknet looks for it."""
        self._outputs, self._usual, self._place = outputs, place is None, place or (FOLDER if several else PICTURE)
        self._is_folder = several or self._place.is_dir() or not (self._place.suffix or self._place == STDOUT)
        if self._place == STDOUT or (several and self._place.suffix.lower() in SUFFIXES and not self._place.is_dir()):
            raise DarknetError(f"{place} cannot hold the pictures of several images. Give --pictures a folder.")
        self._latest_too = latest_too and self._usual
        self._extra = [PICTURE] if self._latest_too and self._is_folder else []
        self._taken, self._copies, self._drawn = set[str](), Counter[str](), False
        self._real_place = os.path.realpath(self._place)

    def claim(self, image: str) -> Callable[[np.ndarray], None]:
        """Returns the function that writes its picture."""
        path = self._free_name(Path(image)) if self._is_folder else self._place
        self._outputs.claim(path, is_signed, set_aside=self._usual)
        check_picture_name(path)
        for extra in self._extra if len(self._taken) == 1 else ():
            self._outputs.claim(extra, is_signed, set_aside=True)

        def write(picture: np.ndarray) -> None:
            write_picture(path, picture)
            for extra in self._extra:
                storage.write_atomically(extra, [path.read_bytes()])
            self._drawn = True

        return write

    def _free_name(self, image: Path) -> Path:
        if os.path.realpath(image.parent) == self._real_place:
            raise DarknetError(f"{self._place} is among the images being read. Choose another place with --pictures.")
        name = f"{image.stem}.jpg"
        while name.casefold() in self._taken:
            self._copies[image.stem] += 1
            name = f"{image.stem}-{1 + self._copies[image.stem]}.jpg"
        self._taken.add(name.casefold())
        return self._place / name

    def forget_latest(self) -> None:
        """After an image that cannot be read, a script must not take the picture before for its own."""
        if self._latest_too and PICTURE.is_file() and is_signed(PICTURE):
            PICTURE.unlink()

    def announce(self) -> None:
        if self._drawn:
            remark(f"Drew the boxes in {self._place}{'/' * self._is_folder}")
