"""Pascal VOC and COCO labels. Both give boxes in pixels, and name their images rather than lie beside them."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from darknet_py.errors import DarknetError, raise_all, remark
from darknet_py.formats.data import read_list
from darknet_py.formats.images import read_image
from darknet_py.formats.text import read_bytes
from darknet_py.projects.collection import SPLIT_WORDS, Collection, Item, split_named_in

_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")  # COCO's own files


class _Pictures:
    """Finds an image by its name. Among namesakes, the one whose folders are most like the label file's."""

    def __init__(self, images: Sequence[Path], root: Path) -> None:
        self._root, self._by_stem = root, defaultdict[str, list[Path]](list)
        for image in images:
            self._by_stem[image.stem].append(image)

    def split_of(self, labels: Path, with_name: bool) -> str:
        return split_named_in(*labels.relative_to(self._root).parts[: None if with_name else -1])

    def find(self, name: str, labels: Path) -> Path:
        given = PureWindowsPath(name)

        def likeness(image: Path) -> tuple[int, ...]:
            same_split = self.split_of(image, False) == self.split_of(labels, labels.suffix == ".json")
            return (
                image.parts[-len(given.parts) :] == given.parts,
                image.parent == labels.parent,
                "JPEGImages" in image.parts,  # not a segmentation mask
                same_split,
                len(set(image.parts) & set(labels.parts)),
            )

        ranked = sorted(self._by_stem.get(given.stem, []), key=likeness, reverse=True)
        if not ranked or (len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1])):
            found = f"could be {ranked[0]} or {ranked[1]}" if ranked else f"is not under {self._root}"
            raise DarknetError(
                f"{labels}: its image {given.stem} {found}. Keep one copy of each image with the labels."
            )
        return ranked[0]


def _fractions(boxes: list[list[float]], size: Sequence[float], image: Path) -> np.ndarray:
    """From rows of class, left, top, right, bottom in pixels. Boxes are clipped, and empty ones dropped."""
    if not all(math.isfinite(value) for box in boxes for value in box):
        raise ValueError("a box is not finite")
    rows = np.reshape(boxes, (-1, 5))
    sides = size if min(size) > 0 else read_image(image).shape[1::-1]
    low, high = (np.clip(rows[:, at : at + 2] / sides, 0, 1) for at in (1, 3))
    return np.column_stack([rows[:, 0], (low + high) / 2, high - low])[(high > low).all(1)]


def _number(element: ElementTree.Element, path: str) -> float:
    if not (text := element.findtext(path, "").strip()):
        raise ValueError(f"<{path}> is missing")
    return float(text.replace(",", "."))


def read_voc(files: Sequence[Path], images: Sequence[Path], root: Path) -> Collection | None:
    pictures, trees, faults = _Pictures(images, root), {}, []
    for file in files:
        try:
            if (tree := ElementTree.fromstring(read_bytes(file))).tag == "annotation":
                trees[file] = tree
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            faults.append(f"{file}: not valid XML ({error}). Mend or remove it.")
    if not trees:
        return None
    names = sorted({o.findtext("name", "").strip() for tree in trees.values() for o in tree.findall("object")} - {""})
    stems, listed = {image.stem for image in images}, dict[str, str]()
    for path in sorted(root.glob("**/ImageSets/Main/*.txt")):
        if (split := SPLIT_WORDS.get(path.stem.lower())) and path.stat().st_size:
            listed |= {name if name in stems else Path(name).stem: split for _, name in read_list(path)}
    items = []
    for file, tree in trees.items():
        try:  # tools keep a label file's own name in step with the image, but not always its <filename>
            image = pictures.find(file.name if file.stem in stems else tree.findtext("filename", file.name), file)
            boxes = [
                [
                    names.index(o.findtext("name", "").strip()),
                    *(_number(o, f"bndbox/{edge}") - edge.endswith("min") for edge in ("xmin", "ymin", "xmax", "ymax")),
                ]
                for o in tree.findall("object")
            ]  # VOC counts pixels from 1, and includes the last
            size = [float(tree.findtext(f"size/{side}") or 0) for side in ("width", "height")]
            items.append(
                Item(image, _fractions(boxes, size, image), listed.get(image.stem) or pictures.split_of(image, False))
            )
        except DarknetError as error:
            faults.append(str(error))
        except ValueError as error:
            faults.append(f"{file}: {error}. Each <object> needs a <name> and a <bndbox> of four numbers.")
    raise_all(faults)
    if "train" in listed.values() and (unlisted := sum(item.image.stem not in listed for item in items)):
        remark(f"{unlisted} labelled images are in no list of ImageSets/Main, and are left out.")
        items = [item for item in items if item.image.stem in listed]
    return Collection("Pascal VOC labels", names, items)


def _load_coco(file: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(read_bytes(file))
    except (ValueError, RecursionError) as error:
        raise DarknetError(f"{file}: not valid JSON ({error}). Mend or remove it.") from None
    return content if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys() else None


def read_coco(files: Sequence[Path], images: Sequence[Path], root: Path) -> Collection | None:
    files = [file for file in files if not file.name.startswith(_OTHER_TASKS)] or files
    if not (contents := {file: content for file in files if (content := _load_coco(file))}):
        return None
    pictures, names, items, faults, crowds = _Pictures(images, root), list[str](), [], [], 0
    for file, content in contents.items():
        try:
            categories = sorted(content["categories"], key=lambda category: category["id"])
            used = {a["category_id"] for a in content["annotations"]}
            parents = {c.get("supercategory") for c in categories}
            # Roboflow adds a category that is only the others' parent.
            named = {c["id"]: str(c["name"]).strip() for c in categories if c["id"] in used or c["name"] not in parents}
            names += [name for name in dict.fromkeys(named.values()) if name not in names]
            boxes: dict[Any, list[list[float]]] = {entry["id"]: [] for entry in content["images"]}
            for annotation in content["annotations"]:
                x, y, w, h = map(float, annotation["bbox"])
                crowds += bool(annotation.get("iscrowd"))
                if not annotation.get("iscrowd"):
                    boxes[annotation["image_id"]].append(
                        [names.index(named[annotation["category_id"]]), x, y, x + w, y + h]
                    )
            for entry in content["images"]:
                try:
                    image = pictures.find(entry["file_name"], file)
                    truth = _fractions(
                        boxes[entry["id"]], [float(entry.get(side) or 0) for side in ("width", "height")], image
                    )
                    items.append(Item(image, truth, pictures.split_of(file, True) or pictures.split_of(image, False)))
                except DarknetError as error:
                    faults.append(str(error))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            faults.append(
                f"{file}: not COCO boxes ({type(error).__name__}: {error}). Export it again for object detection."
            )
    raise_all(faults)
    if crowds:
        remark(f"{crowds} crowd regions are left out: YOLO labels cannot mark them.")
    return Collection("COCO labels", names, items)
