"""LabelMe's JSON: a file for each image. LabelMe shows a photo upright."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from darknet_py.projects.sources.finder import ImageFinder
from darknet_py.projects.sources.records import Box, Reading, Record, around, number
from darknet_py.support.errors import DarknetError

_NO_OBJECTS = ("point", "points", "line", "linestrip")


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and {"shapes", "imagePath"} <= content.keys()


def _box(shape: dict[str, Any]) -> Box:
    name, kind, points = str(shape["label"]), shape.get("shape_type") or "polygon", shape["points"]
    if kind in _NO_OBJECTS or not points:
        return Box(name, (), "are points or lines")
    if name == "__ignore__":
        return Box(name, (), "are marked __ignore__")
    if kind == "circle":  # its centre, and a point on it
        (x, y), radius = points[0], math.dist(*points)
        return Box(name, around([(x - radius, y - radius), (x + radius, y + radius)]))
    left, top, right, bottom = around(points)
    return Box(name, (left, top, right + (kind == "mask"), bottom + (kind == "mask")))  # a mask includes its last pixel


def _boxes(shapes: list[dict[str, Any]]) -> list[Box]:
    """Polygons with one label and one group_id are the visible parts of one object."""
    boxes, first_of_group = list[Box](), dict[tuple[str, object], int]()
    for shape, box in zip(shapes, map(_box, shapes), strict=True):
        if shape.get("group_id") is not None and shape.get("shape_type") != "rectangle" and not box.left_out:
            first = first_of_group.setdefault((box.name, shape["group_id"]), len(boxes))
            if first < len(boxes):
                both = (*boxes[first].corners, *box.corners)
                boxes[first] = Box(box.name, around(zip(both[::2], both[1::2], strict=True)))
                box = Box(box.name, (), "are joined to another part of their object")
        boxes.append(box)
    return boxes


def read_labelme(contents: Mapping[str, Any], finder: ImageFinder) -> Reading:
    by_folder = defaultdict[str, list[Record]](list)
    for file, content in contents.items():
        try:
            stem, named = Path(file).stem, str(content["imagePath"])
            renamed = PureWindowsPath(named).stem != stem and finder.has_stem(stem)
            record = Record(
                image=f"{stem}.json" if renamed else named,
                origin=file,
                boxes=_boxes(content["shapes"]),
                split=finder.split_of(file),
                in_pixels=True,
                size=(number(content.get("imageWidth") or 0), number(content.get("imageHeight") or 0)),
                shown_upright=True,
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DarknetError(
                f"{file}: not LabelMe's shapes ({type(error).__name__}: {error}). Save it again."
            ) from None
        by_folder[os.path.dirname(file)].append(record)
    for own in by_folder.values():
        finder.place(own)
    records = [record for own in by_folder.values() for record in own]
    return Reading(
        "LabelMe labels", sorted({box.name.strip() for r in records for box in r.boxes if not box.left_out}), records
    )
