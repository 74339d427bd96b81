"""Recognises what kind of labelled pictures a source holds, and has them read. The source is never changed."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from darknet_py.datasets.source import data_file_of
from darknet_py.formats.images import SUFFIXES, strange_files, suffix_of
from darknet_py.formats.paths import files_under
from darknet_py.formats.text import read_bytes
from darknet_py.projects.sources import coco, cvat, darknet, labelme, ultralytics, voc, yolo
from darknet_py.projects.sources.finder import ImageFinder
from darknet_py.projects.sources.records import UNNAMED, Choices, Reading, Record
from darknet_py.support.errors import DarknetError, raise_all, remark

FORMATS = ("yolo", "voc", "coco", "labelme", "cvat")
_LABEL_WORDS = (b"<annotation", b'"annotations"', b'"shapes"')  # a broken file with one of these was meant as labels


def read_source(path: Path, working_directory: str, by_class: bool, choices: Choices) -> list[Reading]:
    """A reading for each kind of label that it has. `working_directory` is where a .data file's paths start."""
    if not path.exists():
        raise DarknetError(f"{path}: no such file or folder.")
    path, suffix = data_file_of(path), path.suffix.lower() if path.is_file() else ""
    if path.is_file() and (by_class or suffix not in (".json", ".xml", ".yaml", ".yml")):
        return [darknet.read_data_file(path, working_directory, by_class, choices)]
    if path.is_dir() and choices.format in ("", "yolo") and len(described := list(path.glob("*.data"))) == 1:
        try:
            reading = darknet.read_data_file(described[0], working_directory, by_class, choices)
            if any(not record.left_out for record in reading.records):
                return [reading]
            fault = "None of its images is there."
        except DarknetError as error:
            fault = str(error).splitlines()[0]
        remark(f"{described[0]} cannot be used, so the folder is searched instead. {fault}")
    if by_class:
        return [darknet.read_class_folders(path)]
    if suffix in (".yaml", ".yml"):
        if not (content := ultralytics.load_description(path)):
            raise DarknetError(f"{path}: has no `names`, so it does not describe a data set.")
        return _read_described(path, content, choices)
    root = path if path.is_dir() else path.parent
    if path.is_file() and root.resolve().name.lower() == "annotations":
        root = Path(os.path.normpath(root / ".."))
    return _search(root, choices, only=path if path.is_file() else None)


def has_boxes(path: Path) -> bool:
    """Whether a source is for a detector rather than a classifier, by a quick look."""
    if not path.exists():
        raise DarknetError(f"{path}: no such file or folder.")
    path = data_file_of(path)
    if path.is_dir() and len(described := list(path.glob("*.data"))) == 1:
        path = described[0]
    if path.is_file():
        return path.suffix.lower() in (".json", ".xml", ".yaml", ".yml") or darknet.lists_boxes(path)
    files = sorted(entry.path for entry in files_under(os.path.join(path, "")))
    stems = {Path(file).stem for file in files if suffix_of(file) in SUFFIXES}
    if any(darknet.may_hold_boxes(file) for file in files if suffix_of(file) == ".txt" and Path(file).stem in stems):
        return True
    documents = (read_bytes(Path(file)) for file in files if suffix_of(file) in (".json", ".xml"))
    return any(word in content for content in documents for word in _LABEL_WORDS) or bool(
        ultralytics.described_sets([file for file in files if suffix_of(file) in (".yaml", ".yml")])
    )


def _read_described(file: Path, content: dict[str, Any], choices: Choices) -> list[Reading]:
    if content.get("train"):
        return [ultralytics.read_ultralytics(file, content, choices)]
    rows = choices.rows or ("keypoints" if "kpt_shape" in content else "")
    return _search(
        file.parent, replace(choices, format="yolo", names=choices.names or tuple(content["names"]), rows=rows), file
    )


def _search(root: Path, choices: Choices, only: Path | None) -> list[Reading]:
    """`only` is the one label file or description to heed."""
    top = os.path.join(root, "")
    files = sorted(entry.path for entry in files_under(top))
    yamls = [file for file in files if suffix_of(file) in (".yaml", ".yml")]
    if not only and choices.format in ("", "yolo") and (sets := ultralytics.described_sets(yamls)):
        readings = [reading for file, content in sets for reading in _read_described(file, content, choices)]
        readings[0].trees.append(top)
        return readings
    images = [file for file in files if suffix_of(file) in SUFFIXES]
    finder = ImageFinder(images, top)
    named = [os.path.join(top, os.path.relpath(only, top))] if only else files
    readings = _read_documents(named, finder, choices.format)
    if choices.format == "yolo" or not (only or choices.format):
        readings += [own] if (own := yolo.read_folder(top, images, files, choices, finder.split_of)).records else []
    if not readings:
        kinds = choices.format or "YOLO (.txt), Pascal VOC (.xml), COCO (.json), LabelMe (.json) or CVAT (.xml)"
        raise DarknetError(f"{only or root}: found no images with {kinds} labels, which a detector needs.")
    _settle_unnamed(readings)
    covered = {record.image for reading in readings for record in reading.records}
    readings[-1].records += [Record(image, split=finder.split_of(image)) for image in images if image not in covered]
    readings[0].trees, readings[0].strange_files = [top], strange_files(files)
    return readings


def _parse_xml(content: bytes) -> ElementTree.Element:
    tree = ElementTree.fromstring(content.lstrip())
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
    return tree


def _read_documents(files: Sequence[str], finder: ImageFinder, wanted: str) -> list[Reading]:
    kinds: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any, ImageFinder], Reading]]] = {
        "voc": (".xml", lambda tree: tree.tag == "annotation", voc.read_voc),
        "cvat": (".xml", lambda tree: tree.tag == "annotations", cvat.read_cvat),
        "coco": (".json", coco.is_coco, coco.read_coco),
        "labelme": (".json", labelme.is_labelme, labelme.read_labelme),
    }
    kinds = {name: kind for name, kind in kinds.items() if wanted in ("", name)}
    suffixes, parsed, broken = (
        {suffix for suffix, _, _ in kinds.values()},
        dict[str, Any](),
        list[tuple[str, bool, str]](),
    )
    for file in (file for file in files if suffix_of(file) in suffixes):
        content, language = read_bytes(Path(file)), suffix_of(file)[1:].upper()
        try:
            parsed[file] = _parse_xml(content) if language == "XML" else json.loads(content)
        except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
            fault = f"{file}: not valid {language} ({error}). Mend or remove it."
            broken.append((suffix_of(file), any(word in content for word in _LABEL_WORDS), fault))
    found = [
        (suffix, read, own)
        for suffix, is_kind, read in kinds.values()
        if (
            own := {file: content for file, content in parsed.items() if suffix_of(file) == suffix and is_kind(content)}
        )
    ]
    in_use = {suffix for suffix, _, _ in found}
    raise_all([fault for suffix, meant, fault in broken if meant or suffix in in_use or len(files) == 1])
    return [read(own, finder) for _, read, own in found]


def _settle_unnamed(readings: list[Reading]) -> None:
    """YOLO labels without names, beside labels that have them, can only confirm their boxes."""
    *named, last = readings
    if not (named and last.numbered):
        return
    covered = {record.image for reading in named for record in reading.records}
    if any(record.image not in covered for record in last.records):
        raise DarknetError(
            f"{last.records[0].origin} and other YOLO labels have no class names, so they cannot join the "
            f"{named[0].kind}. Name their classes with --names, or choose one kind with --format."
        )
    stray = len(last.records) < len(covered) / 2  # as when LabelImg was once set to YOLO
    for record in last.records:
        reason = "are in a few YOLO files without class names, for images that have other labels" if stray else ""
        record.boxes = [box._replace(name=UNNAMED, left_out=reason) for box in record.boxes]
    last.names, last.numbered = [], False
