"""A list of images, each with a YOLO label file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from darknet_py.datasets.source import Listing
from darknet_py.datasets.survey import NO_BOXES, Entry, Finding, Reader
from darknet_py.formats.labels import RowJudge, label_places, read_boxes
from darknet_py.formats.paths import Found, first_found
from darknet_py.support.errors import remark


class BoxReader(Reader):
    def __init__(self, listing: Listing, channels: int, classes: int, rows: str = "") -> None:
        """`rows` is one of ROW_KINDS, or "" to judge long rows by what they hold."""
        super().__init__(listing, channels)
        self._classes, self._rows = classes, rows

    @property
    def options(self) -> object:
        return super().options, self._classes, self._rows

    def locate(self, text: str) -> tuple[list[Found], int]:
        image = self.find(text)
        labels = first_found(label_places(image[0]))
        return [image, labels] if labels else [image], 0

    def review(self, entries: Sequence[Entry], faults: list[str]) -> None:
        self._judge = RowJudge([entry.files[1] for entry in entries if entry.files[1:]], self._rows)
        if not (images := [entry.files[0] for entry in entries if len(entry.files) == 1]):
            return
        origin, missing = self.listing.origin, f"label file, such as {next(label_places(images[0]))}"
        if len(images) == len(entries):
            remedy = "Put them there, or in a labels/ tree. `darknet-py new` reads other kinds of label."
            faults.append(f"{origin}: no image has a {missing}. {remedy}")
        else:
            remark(f"{origin}: {len(images)} of {len(entries)} images have no {missing}. They count as empty.")

    def boxes(self, entry: Entry) -> np.ndarray:
        return read_boxes(Path(entry.files[1]), self._classes, self._judge) if entry.files[1:] else NO_BOXES

    def truth(self, entry: Entry, finding: Finding) -> np.ndarray:
        return finding.boxes
