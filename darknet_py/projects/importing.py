"""Recognises what kind of labelled pictures a source holds, and reads them. The source is never changed."""

from pathlib import Path

import numpy as np

from darknet_py.datasets.source import Listing, Source, open_source, read_listing
from darknet_py.datasets.survey import Needs, survey
from darknet_py.errors import DarknetError, raise_all, remark
from darknet_py.formats.images import images_under
from darknet_py.formats.labels import find_labels
from darknet_py.layers.heads import MOST_CLASSES
from darknet_py.projects.annotations import read_coco, read_voc
from darknet_py.projects.collection import Collection, Item, files_under, split_named_in
from darknet_py.projects.yolo_layouts import describe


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
        found = _read_boxes(path, root)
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
    items = []
    for split in [split for split in ("train", "valid") if source.has(split)] or ["train"]:
        listing = read_listing(source.location(split), by_class_folder=task == "classify")
        items += [item._replace(split=split) for item in _surveyed(listing, task, source.labels, len(source.labels))]
    return Collection(kind, _named(source.labels, items), items)


def _read_boxes(path: Path, root: Path) -> Collection | None:
    """Of several kinds of label, the one that covers the most images."""
    names, listings = describe(path)
    if listings:
        found = [(split, _surveyed(listing, "detect", [], len(names))) for split, listing in listings]
        return Collection("YOLO labels", names, [item._replace(split=split) for split, own in found for item in own])
    images = images_under(root)
    labelled = sum(find_labels(str(image)) is not None for image in images)
    if not labelled or labelled < len(images) / 2:
        other = read_voc(files_under(root, "*.xml"), images, root) or read_coco(
            files_under(root, "*.json"), images, root
        )
        if other and labelled:
            remark(
                f"{root} has YOLO labels for {labelled} images and {other.kind} for {len(other.items)}. "
                "The larger set is used."
            )
        if not labelled or (other and len(other.items) > labelled):
            return other
    items = _surveyed(Listing(root, [(0, str(image)) for image in images]), "detect", [], len(names))
    items = [item._replace(split=split_named_in(*item.image.relative_to(root).parts[:-1])) for item in items]
    return Collection("YOLO labels", _named(names, items), items)
