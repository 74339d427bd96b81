"""Where `detect` puts the pictures that it draws, on another thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from darknet_py.cli.inputs import Images, check_outputs
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.images import write_image
from darknet_py.network import Network

PICTURE, FOLDER = Path("predictions.jpg"), Path("predictions")


def scored_classes(row: np.ndarray) -> list[int]:
    """The best first, and then the others in their order."""
    best = int(row[5:].argmax())
    return [best, *(k for k in np.flatnonzero(row[5:]).tolist() if k != best)]


class Painter:
    """Draws a few pictures behind the caller, in order. Leaving the `with` waits for them all."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._thread = ThreadPoolExecutor(1)
        self._waiting = deque[Future[None]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            for future in self._waiting:
                future.result()

    def paint(self, pixels: np.ndarray, rows: np.ndarray, write: Callable[[np.ndarray], None]) -> None:
        self._waiting.append(self._thread.submit(lambda: write(self._drawn(pixels, rows))))
        if len(self._waiting) > 4:
            self._waiting.popleft().result()

    def _drawn(self, pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        from darknet_py.drawing import draw_boxes

        boxes = []
        for row in rows[np.argsort(-rows[:, 5:].max(1))]:
            classes = scored_classes(row)[:3]
            label = ", ".join(f"{self._network.name_of(k)} {100 * row[5 + k]:.0f}%" for k in classes)
            boxes.append((classes[0], label, row[:4].tolist()))
        return draw_boxes(pixels, boxes)


class Gallery:
    """Several images get a folder, and no two share a name in it."""

    def __init__(self, place: Path | None, inputs: Images) -> None:
        self._place, self._taken = place or (FOLDER if inputs.several else PICTURE), set[str]()
        self._latest_too = inputs.interactive and not place  # where a script that feeds Darknet looks
        self._folder = inputs.several or self._place.is_dir() or not self._place.suffix
        if not self._folder:
            check_outputs([self._place], inputs.paths)

    def writer_for(self, image: Path) -> Callable[[np.ndarray], None]:
        path, copy = self._place / f"{image.stem}.jpg" if self._folder else self._place, 1
        while path.name.casefold() in self._taken:
            path = self._place / f"{image.stem}-{(copy := copy + 1)}.jpg"
        if self._folder and self._place.is_dir() and self._place.samefile(image.parent):
            raise DarknetError(f"{path} would be among the images being read. Choose another place with --pictures.")
        self._taken.add(path.name.casefold())

        def write(picture: np.ndarray) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            for place in (path, PICTURE) if self._latest_too else (path,):
                write_image(place, picture)

        return write

    def announce(self) -> None:
        if self._taken:
            remark(f"Drew the boxes in {self._place}{'/' * self._folder}")
