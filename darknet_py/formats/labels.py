"""YOLO label files: a line `class cx cy w h` for each box, in fractions of the image."""

import contextlib
import math
import os
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from darknet_py.formats.text import read_lines
from darknet_py.support.errors import DarknetError

ROW_KINDS = ("polygons", "keypoints", "boxes")  # of a longer line: corners, a box and its points, or several boxes
JUDGED_FILES = 300
_DARKNET_FOLDERS = re.compile(r"(?<![^/\\])(?:images(?=[/\\](?:train|val)201[47][/\\])|JPEGImages(?=[/\\]))")
_IMAGE_FOLDERS = re.compile(r"images|JPEGImages|(?<![^/\\])raw(?=[/\\])", re.IGNORECASE)


def label_places(image: str) -> Iterator[str]:
    """Where an image's labels may be, in order: by AlexeyAB's rule, beside it, or in a labels/ tree."""
    beside = os.path.splitext(image)[0] + ".txt"
    if "JPEGImages" in beside or "201" in beside:  # which saves a search in each of a long list's paths
        yield _DARKNET_FOLDERS.sub("labels", beside)
    yield beside
    folder, name = os.path.split(os.path.abspath(beside))
    for match in reversed(list(_IMAGE_FOLDERS.finditer(folder + os.sep))):
        yield os.path.join(f"{folder[: match.start()]}labels{folder[match.end() :]}", name)


def find_labels(image: str) -> str | None:
    return next((place for place in label_places(image) if os.path.isfile(place)), None)


class RowJudge:
    """Says which of ROW_KINDS the long rows of a data set are. It looks when the first is met, unless it was told."""

    def __init__(self, files: Sequence[str] = (), kind: str = "") -> None:
        self._sample, self._kind = files[:: len(files) // JUDGED_FILES + 1], kind

    def __call__(self, met_in: Path) -> str:
        self._kind = self._kind or _kind_of_rows([met_in, *self._sample])
        return self._kind


def read_boxes(path: Path, classes: int, judge: RowJudge | None = None) -> np.ndarray:
    """Rows of class, cx, cy, w, h. Every bad line is reported."""
    boxes, faults, kind = [], [], ""
    for number, line in read_lines(path, most=64 << 20):
        try:
            if len(values := _numbers(line)) > 6:
                kind = kind or (judge or RowJudge())(path)
            boxes += [_checked(box, classes) for box in _boxes_in(values, kind, line)]
        except ValueError as error:
            faults.append(f"{path}:{number}: {error}")
    if faults:
        more = [f"{path}: {len(faults) - 3} more bad lines."] if len(faults) > 3 else []
        raise DarknetError("\n  ".join(faults[:3] + more))
    return np.array(boxes, np.float32).reshape(-1, 5)


def boxes_text(boxes: Iterable[Iterable[float]], decimals: int = 6) -> str:
    return "".join(f"{label:.0f} {' '.join(f'{x:.{decimals}f}' for x in box)}\n" for label, *box in boxes)


def _numbers(line: str) -> list[float]:
    # In a line with no decimal point, a comma between digits is a decimal comma. Any other comma separates.
    line = line.partition("#")[0]
    spaced = len(line.replace(";", " ").split()) > 1
    words = re.findall(r"[^\s,;]+", re.sub(r"(?<=\d),(?=\d)", ".", line) if spaced and "." not in line else line)
    try:
        return [float(word) for word in words]
    except ValueError:
        raise ValueError(f"cannot read {line[:60]!r}. Write five numbers: class cx cy w h.") from None


def _boxes_in(values: list[float], kind: str, line: str) -> list[list[float]]:
    count, finite = len(values), all(map(math.isfinite, values))
    if finite and count % 5 == 0 and (count <= 5 or kind == "boxes"):
        return [values[at : at + 5] for at in range(0, count, 5)]
    if finite and count > 6 and kind == "keypoints":
        return [values[:5]]
    if finite and count > 6 and count % 2 and kind == "polygons":
        xs, ys = values[1::2], values[2::2]
        return [[values[0], (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]]
    hint = " If the sixth is a score or a track's number, remove it." * (count == 6)
    raise ValueError(f"expected five finite numbers (class cx cy w h), or a polygon, not {line[:60]!r}.{hint}")


def _checked(row: list[float], classes: int) -> list[float]:
    label, *box = row
    if label != int(label) or not 0 <= label < classes:
        hint = "Classes count from 0: do yours start at 1?" if label == classes else "Mend the label, or classes=."
        raise ValueError(f"class {label:g} is not one of 0 to {classes - 1}. {hint}")
    if max(box) >= 2:
        raise ValueError(
            f"{max(box):g} looks like pixels. Divide cx and w by the image's width, cy and h by its height."
        )
    if min(box[2:]) < 0 or not all(-0.05 <= centre <= 1.05 for centre in box[:2]):
        raise ValueError("the box is outside the image, or has a negative size. Write centre and size, from 0 to 1.")
    return row


def _kind_of_rows(files: Sequence[Path | str]) -> str:
    """What the lines of more than six numbers are, judged from all those of these files. It is one of ROW_KINDS."""
    rows = []
    for file in files:
        with contextlib.suppress(DarknetError, ValueError):  # it is reported when it is read
            rows += [values for _, line in read_lines(Path(file), 64 << 20) if len(values := _numbers(line)) > 6]

    def most(test: Callable[[list[float]], bool]) -> bool:
        return sum(map(test, rows)) >= 0.9 * len(rows)  # a few bad rows must not change the reading of the others

    if most(lambda r: len(r) % 5 == 0 and all(x.is_integer() for x in r[::5]) and min(r[3::5] + r[4::5]) > 0):
        return "boxes"
    usual = statistics.mode(map(len, rows))  # every object has the same number of keypoints
    if usual % 3 == 2 and most(lambda r: len(r) == usual and set(r[7::3]) <= {0, 1, 2}):  # x, y and visibility
        return "keypoints"
    steps = [step for step in (2, 3) if (usual - 5) % step == 0]
    if not any(most(lambda r, step=step: len(r) == usual and _points_in_box(r, step)) for step in steps):  # type: ignore[misc]
        return "polygons"
    if usual % 2 == 0:
        return "keypoints"
    if usual == 9 and most(
        lambda r: len(r) == 9 and abs(r[1] + r[5] - r[3] - r[7]) + abs(r[2] + r[6] - r[4] - r[8]) < 0.01
    ):
        return "polygons"  # the corners of turned rectangles
    raise DarknetError(
        f"{files[0]}: rows of {usual} numbers could be polygons, or boxes with keypoints. Say which with "
        "`--rows polygons` or `--rows keypoints` to `new`, or a line such as `rows = polygons` in the .data file."
    )


def _points_in_box(row: list[float], step: int) -> bool:
    """Whether it starts with a box inside the image, which holds most of the points that follow. 0, 0 is no point."""
    x, y, w, h = row[1:5]
    points = [point for point in zip(row[5::step], row[6::step], strict=True) if any(point)]
    inside = sum(abs(u - x) <= 0.6 * w and abs(v - y) <= 0.6 * h for u, v in points)
    return max(abs(x - 0.5) + w / 2, abs(y - 0.5) + h / 2) < 0.52 and inside >= 0.75 * len(points)
