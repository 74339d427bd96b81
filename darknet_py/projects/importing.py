"""Recognises what kind of labelled pictures a source holds, and reads them. The source is never changed."""

from pathlib import Path

import numpy as np
import yaml

from darknet_py.datasets.source import Listing, Source, open_source, read_listing
from darknet_py.datasets.survey import Needs, survey
from darknet_py.errors import DarknetError, raise_all, remark
from darknet_py.formats.data import read_names
from darknet_py.formats.images import images_under
from darknet_py.formats.labels import find_labels
from darknet_py.formats.text import read_bytes
from darknet_py.layers.heads import MOST_CLASSES
from darknet_py.projects.annotations import read_coco, read_voc
from darknet_py.projects.collection import Collection, Item, split_named_in


def _files(root: Path, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(root.rglob(pattern)))
    return [
        path for path in found if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    ]


def read_collection(path: Path, task: str) -> Collection:
    if not path.exists():
        raise DarknetError(f"{path}: no such file or folder.")
    if path.is_file() and path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return _from_source("a .data file", open_source(path, task), task)
    root = path if path.is_dir() else path.parent.absolute()
    if path.is_dir() and len(described := list(root.glob("*.data"))) == 1:
        try:
            return _from_source(str(described[0]), open_source(described[0], task), task)
        except DarknetError as error:
            remark(f"{described[0]} cannot be used, so the folder is searched instead. {str(error).splitlines()[0]}")
    if task == "classify":
        return _from_source("class folders", open_source(root, task), task)
    if path.suffix.lower() == ".json":
        root = root.parent if root.name.lower() == "annotations" else root
        found = read_coco([path.absolute()], images_under(root), root)
    else:
        images = images_under(root)
        found = (
            _read_yolo(images, root)
            or read_voc(_files(root, "*.xml"), images, root)
            or read_coco(_files(root, "*.json"), images, root)
        )
    if not found:
        raise DarknetError(
            f"{path}: found no images with YOLO (.txt), Pascal VOC (.xml) or COCO (.json) labels, "
            "which a detector needs."
        )
    return found


def _surveyed(listing: Listing, task: str, labels: list[str], classes: int) -> list[Item]:
    faults: list[str] = []
    examples = survey(listing, Needs(task, 3, classes or MOST_CLASSES), labels, False, faults)
    raise_all(faults)
    return [Item(Path(path), truth, "") for path, truth in zip(examples.paths, examples.truth, strict=True)]


def _named(names: list[str], items: list[Item]) -> list[str]:
    if names:
        return names
    remark("No class names were found, so classes are numbered. Edit net.names to name them.")
    return [str(k) for k in range(int(np.concatenate([item.truth for item in items])[:, 0].max(initial=0)) + 1)]


def _from_source(kind: str, source: Source, task: str) -> Collection:
    if source.data and task == "classify" and not source.labels:
        raise source.data.fault("labels", "missing. Name a file with one class on each line.")
    items: dict[Path, Item] = {}  # an image that is in both lists only trains
    for split in filter(source.has, ("valid", "train")):
        listing = read_listing(source.location(split), by_class_folder=task == "classify")
        items |= {
            item.image: item._replace(split=split)
            for item in _surveyed(listing, task, source.labels, len(source.labels))
        }
    if not items:
        source.location("train")
    return Collection(kind, _named(source.labels, [*items.values()]), [*items.values()])


def _yolo_names(root: Path) -> list[str]:
    for file in _files(root, "*.yaml", "*.yml"):
        try:
            content = yaml.load(read_bytes(file), yaml.BaseLoader)  # which keeps `no` and `007` as text
            if isinstance(content, dict) and isinstance(names := content.get("names"), dict | list):
                return [str(names[str(k)] if isinstance(names, dict) else names[k]) for k in range(len(names))]
        except (yaml.YAMLError, KeyError) as error:
            raise DarknetError(f"{file}: cannot read its names, which must be numbered from 0: {error}") from None
    files = _files(root, "*.names", "classes.txt", "_darknet.labels", "labels.txt")
    return read_names(files[0]) if files else []


def _read_yolo(images: list[Path], root: Path) -> Collection | None:
    if not any(find_labels(str(image)) for image in images):
        return None
    names = _yolo_names(root)
    items = _surveyed(Listing(root, [(0, str(image)) for image in images]), "detect", [], len(names))
    items = [item._replace(split=split_named_in(*item.image.relative_to(root).parts[:-1])) for item in items]
    return Collection("YOLO labels", _named(names, items), items)
