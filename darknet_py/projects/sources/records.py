"""What every reader gives: for each image, its labels just as the tool wrote them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SIDE_PRECEDENCE = ("", "test", "valid", "train")  # an image that is named for two takes the later
MISSING = "are named in the labels, but are not there"
UNNAMED = "\0"  # stands for any class


@dataclass(frozen=True)
class Choices:
    """The user's answers, where a source could be read in two ways. "" leaves it to the evidence."""

    format: str = ""  # yolo, voc, coco, labelme or cvat
    names: tuple[str, ...] = ()  # that YOLO labels count
    rows: str = ""  # polygons, keypoints or boxes
    exif: str = ""  # upright or stored
    sizes: str = ""  # declared or actual
    unlabelled: str = ""  # background or skip
    skip_missing: bool = False


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]  # x, y, x, y of two opposite ones
    left_out: str = ""  # why, if it is no object's box


@dataclass
class Record:
    image: str
    origin: str = ""  # the file with its labels; "" if it has none
    boxes: list[Box] = field(default_factory=list)
    class_name: str = ""  # for a classifier
    split: str = ""  # train, valid or test, if the source says
    in_pixels: bool = False  # else in fractions of the image
    size: tuple[float, float] = (0, 0)  # the width and height that the labels declare, if they do
    shown_upright: bool = False  # its tool is known to apply EXIF rotation
    left_out: str = ""  # why


@dataclass
class Reading:
    kind: str  # for the user, like `split_from`
    names: list[str]  # in the source's order
    records: list[Record]
    split_from: str = "the names of folders"
    numbered: bool = False  # the classes have no names
    lists_all: bool = False  # an image that is listed without labels is meant as a background
    trees: list[str] = field(default_factory=list)  # folders that were searched
    files: list[str] = field(default_factory=list)  # that describe the set
    stray_labels: list[str] = field(default_factory=list)  # files without an image
    strange_files: list[str] = field(default_factory=list)  # which may be images of a kind that cannot be read


def split_named_in(*parts: str) -> str:
    """By a word such as train, val2017 or obj_train_data in the last of the parts that has one."""
    words = [word for part in parts for word in re.findall("[a-z]+", part.lower())]
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), "")


def number(text: object) -> float:
    if not math.isfinite(value := float(str(text).replace(",", "."))):
        raise ValueError(f"{text} is not a finite number")
    return value


def around(points: Iterable[Sequence[object]]) -> tuple[float, ...]:
    """The corners of the box that holds these x, y."""
    xs, ys = zip(*((number(x), number(y)) for x, y in points), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def turned(corners: Sequence[float], degrees: float, ellipse: bool = False) -> tuple[float, ...]:
    """The upright box that holds this one, or the ellipse in it, once that is turned about its centre."""
    if not degrees:
        return tuple(corners)
    (x0, y0, x1, y1), cos, sin = corners, abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    a, b = abs(x1 - x0) / 2, abs(y1 - y0) / 2
    w, h = (
        (math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos))
        if ellipse
        else (a * cos + b * sin, a * sin + b * cos)
    )
    return (x0 + x1) / 2 - w, (y0 + y1) / 2 - h, (x0 + x1) / 2 + w, (y0 + y1) / 2 + h
