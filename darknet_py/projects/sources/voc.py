"""Pascal VOC: an .xml file for each image, as the challenge, LabelImg, roLabelImg, CVAT and Roboflow write it."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from darknet_py.formats.text import read_lines
from darknet_py.projects.sources.finder import ImageFinder
from darknet_py.projects.sources.records import SPLIT_WORDS, Box, Reading, Record, around, number, turned
from darknet_py.support.errors import raise_all

_EDGES = ("xmin", "ymin", "xmax", "ymax")


def _number(element: Element, path: str) -> float:
    if not (text := element.findtext(path, "").strip()):
        raise ValueError(f"<{path}> is missing")
    return number(text)


def _box(element: Element) -> Box:
    name = element.findtext("name", "")
    if element.findtext("deleted", "").strip() == "1":
        return Box(name, (), "are marked as deleted")
    if element.find("robndbox") is not None:
        x, y, w, h, angle = (_number(element, f"robndbox/{key}") for key in ("cx", "cy", "w", "h", "angle"))
        return Box(name, turned((x - w / 2, y - h / 2, x + w / 2, y + h / 2), math.degrees(angle)))
    if element.find("bndbox") is None and (points := element.findall("polygon/pt")):  # MIT's LabelMe
        return Box(name, around((_number(point, "x"), _number(point, "y")) for point in points))
    corners = [_number(element, f"bndbox/{edge}") for edge in _EDGES]
    if max(corners) > 1:  # VOC counts pixels from 1, and includes the last
        for axis in (0, 1):
            low = axis if corners[axis] <= corners[axis + 2] else axis + 2
            corners[low] = corners[low] - 1 if corners[low] >= 1 else corners[low]
    attributes = {a.findtext("name"): a.findtext("value") for a in element.findall("attributes/attribute")}
    return Box(name, turned(corners, number(attributes.get("rotation") or 0)))


def _record(file: str, tree: Element, finder: ImageFinder) -> Record:
    # Tools keep a label file's own name in step with the image, but not always its <filename>.
    stem, named = Path(file).stem, PureWindowsPath(tree.findtext("filename", "").strip())
    renamed = named.stem != stem and (finder.has_stem(stem) or not named.name)
    width, height = (number(tree.findtext(f"size/{side}", "").strip() or 0) for side in ("width", "height"))
    return Record(
        image=f"{stem}.xml" if renamed else named.name,
        origin=file,
        boxes=list(map(_box, tree.findall("object"))),
        split=finder.split_of(file),
        in_pixels=True,
        size=(width, height),
    )


def _listed_splits(folder: Path) -> dict[str, str]:
    """By the entries of this folder's ImageSets/Main. One that is in two lists trains."""
    lists = [(SPLIT_WORDS.get(path.stem.lower()), path) for path in sorted(folder.glob("ImageSets/Main/*.txt"))]
    return {
        name.replace("\\", "/"): split
        for wanted in ("test", "valid", "train")
        for split, path in lists
        if split == wanted
        for _, name in read_lines(path)
    }


def read_voc(trees: Mapping[str, Element], finder: ImageFinder) -> Reading:
    by_folder, faults = defaultdict[str, list[Record]](list), []
    for file, tree in trees.items():
        try:
            by_folder[os.path.dirname(file)].append(_record(file, tree, finder))
        except ValueError as error:
            faults.append(f"{file}: {error}. Each <object> needs a <name> and a <bndbox> of four numbers.")
    raise_all(faults)
    reading = Reading("Pascal VOC labels", [], [])
    for folder, records in by_folder.items():
        finder.place(records)
        reading.records += records
        sets = (above for above in (Path(folder), *Path(folder).parents[:3]) if (above / "ImageSets").is_dir())
        if (top := next(sets, None)) and (listed := _listed_splits(top)):
            reading.split_from = "ImageSets/Main"
            _apply_lists(records, listed, top)
    reading.names = sorted({box.name.strip() for r in reading.records for box in r.boxes if not box.left_out})
    return reading


def _apply_lists(records: list[Record], listed: dict[str, str], top: Path) -> None:
    has_training_list = "train" in listed.values()
    for record in records:
        labels, image = Path(record.origin), Path(record.image)
        inner = "/".join(labels.with_suffix("").relative_to(top).parts[1:])  # below Annotations/
        if split := next((listed[name] for name in (inner, labels.stem, image.stem, image.name) if name in listed), ""):
            record.split = split
        elif has_training_list:
            record.left_out = record.left_out or "are in no list of ImageSets/Main"
