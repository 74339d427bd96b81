"""YOLO label files: a line `class cx cy w h` for each box, in fractions of the image."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.formats.text import read_lines

_DARKNET_FOLDERS = re.compile(r"(?<![^/\\])(?:images(?=[/\\](?:train|val)201[47][/\\])|JPEGImages(?=[/\\]))")
_IMAGE_FOLDERS = re.compile(r"images|JPEGImages|(?<![^/\\])raw(?=[/\\])", re.IGNORECASE)


def label_places(image: str) -> Iterator[str]:
    """Where an image's labels may be, in order: by AlexeyAB's rule, beside it, or in a labels/ tree."""
    beside = os.path.splitext(image)[0] + ".txt"
    yield _DARKNET_FOLDERS.sub("labels", beside)
    yield beside
    folder, name = os.path.split(os.path.abspath(beside))
    for match in reversed(list(_IMAGE_FOLDERS.finditer(folder + os.sep))):
        yield os.path.join(f"{folder[: match.start()]}labels{folder[match.end() :]}", name)


def find_labels(image: str) -> str | None:
    return next((place for place in label_places(image) if os.path.isfile(place)), None)


def read_boxes(path: Path, classes: int) -> np.ndarray:
    """Rows of class, cx, cy, w, h. Every bad line is reported."""
    boxes, faults = [], []
    for number, line in read_lines(path, most=64 << 20):
        try:
            boxes += _parse_line(line.partition("#")[0], classes)
        except ValueError as error:
            faults.append(f"{path}:{number}: {error}")
    if faults:
        more = [f"{path}: {len(faults) - 3} more bad lines."] if len(faults) > 3 else []
        raise DarknetError("\n  ".join(faults[:3] + more))
    return np.array(boxes, np.float32).reshape(-1, 5)


def boxes_text(boxes: Iterable[Iterable[float]], decimals: int = 6) -> str:
    return "".join(f"{label:.0f} {' '.join(f'{x:.{decimals}f}' for x in box)}\n" for label, *box in boxes)


def _parse_line(line: str, classes: int) -> list[list[float]]:
    # In a line with no decimal point, a comma between digits is a decimal comma. Any other comma separates.
    spaced = len(line.replace(";", " ").split()) > 1
    words = re.findall(r"[^\s,;]+", re.sub(r"(?<=\d),(?=\d)", ".", line) if spaced and "." not in line else line)
    try:
        values = [float(word) for word in words]
    except ValueError:
        raise ValueError(f"cannot read {line[:60]!r}. Write five numbers: class cx cy w h.") from None
    if len(values) % 5 or not all(map(math.isfinite, values)):
        raise ValueError(f"expected five finite numbers (class cx cy w h), not {line[:60]!r}.")
    boxes = [values[at : at + 5] for at in range(0, len(values), 5)]
    for label, *box in boxes:
        if label != int(label) or not 0 <= label < classes:
            hint = "Classes count from 0: do yours start at 1?" if label == classes else "Mend the label, or classes=."
            raise ValueError(f"class {label:g} is not one of 0 to {classes - 1}. {hint}")
        if max(box) >= 2:
            raise ValueError(
                f"{max(box):g} looks like pixels. Divide cx and w by the image's width, cy and h by its height."
            )
        if min(box[2:]) < 0 or not all(-0.05 <= centre <= 1.05 for centre in box[:2]):
            raise ValueError(
                "the box is outside the image, or has a negative size. Write centre and size, from 0 to 1."
            )
    return boxes
