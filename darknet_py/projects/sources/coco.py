"""COCO's JSON, as the challenge, CVAT, Label Studio and Roboflow write it."""

import os
from collections.abc import Mapping
from typing import Any

from darknet_py.projects.sources.finder import ImageFinder
from darknet_py.projects.sources.records import MISSING, Box, Reading, Record, around, number, split_named_in, turned
from darknet_py.support.errors import DarknetError

_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")  # COCO's own files


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def _box(annotation: dict[str, Any], name: str) -> Box:
    polygons = annotation.get("segmentation")
    if annotation.get("iscrowd") in (1, "1"):
        return Box(name, (), "are crowd regions, which YOLO labels cannot mark")
    if not any(annotation.get("bbox") or ()) and polygons and isinstance(polygons, list):
        return Box(name, around(point for own in polygons for point in zip(own[::2], own[1::2], strict=True)))
    x, y, w, h = map(number, annotation["bbox"])
    attributes = annotation.get("attributes")  # CVAT gives a box before its turn
    return Box(
        name,
        turned((x, y, x + w, y + h), number(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0),
    )


def _read_file(file: str, content: dict[str, Any], finder: ImageFinder) -> tuple[list[str], list[Record]]:
    def identity(value: object) -> str:
        return str(value).removesuffix(".0")  # tools mix 1, 1.0 and "1"

    categories = sorted(content["categories"], key=lambda c: (len(identity(c["id"])), identity(c["id"])))
    used = {identity(annotation["category_id"]) for annotation in content["annotations"]}
    # Roboflow adds a category that is only the others' parent.
    idle = {"", *(c.get("supercategory") for c in categories if c.get("supercategory") != c["name"])}
    names = {
        identity(c["id"]): str(c["name"])
        for c in categories
        if identity(c["id"]) in used or str(c["name"]).strip() not in idle
    }
    split = split_named_in(*finder.parts_of(file))
    records = {
        identity(entry["id"]): Record(
            image=entry["file_name"],
            origin=file,
            split=split,
            in_pixels=True,
            size=(number(entry.get("width") or 0), number(entry.get("height") or 0)),
        )
        for entry in content["images"]
    }
    if len(records) < len(content["images"]) or len({identity(c["id"]) for c in categories}) < len(categories):
        raise DarknetError(
            f"{file}: two images or categories share an id, so their boxes cannot be told apart. Export it again."
        )
    finder.place(list(records.values()))
    for annotation in content["annotations"]:
        if (key := identity(annotation["image_id"])) not in records:
            records[key] = Record(f"with id {key}", file, left_out=MISSING)
        records[key].boxes.append(_box(annotation, names[identity(annotation["category_id"])]))
    return list(names.values()), list(records.values())


def read_coco(contents: Mapping[str, Any], finder: ImageFinder) -> Reading:
    reading = Reading("COCO labels", [], [], "the names of files and folders")
    for file in [file for file in contents if not os.path.basename(file).startswith(_OTHER_TASKS)] or contents:
        try:
            names, records = _read_file(file, contents[file], finder)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            fault = f"{type(error).__name__}: {error}"
            raise DarknetError(f"{file}: not COCO boxes ({fault}). Export it again for object detection.") from None
        reading.names += names
        reading.records += records
    return reading
