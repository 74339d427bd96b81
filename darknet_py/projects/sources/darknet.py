"""What `train` itself reads: a .data file, or a folder of class folders."""

import os
import re
from pathlib import Path

from darknet_py.datasets.source import Source, open_data_file, open_source, read_listing
from darknet_py.formats.data import DataFile, class_name
from darknet_py.formats.labels import find_labels
from darknet_py.formats.paths import subfolders
from darknet_py.formats.text import read_bytes
from darknet_py.projects.sources.records import Choices, Reading, Record, split_named_in
from darknet_py.projects.sources.yolo import MovedLocator, listed_records, read_labels, require_same_order
from darknet_py.support.errors import raise_all
from darknet_py.tasks.classify.examples import ClassFinder

SAMPLED = 200  # images, to tell what a .data file is for


def read_data_file(path: Path, working_directory: str, by_class: bool, choices: Choices) -> Reading:
    data = DataFile(path, working_directory)
    data.locator = MovedLocator(path, working_directory)
    source = open_data_file(data, by_class)
    if by_class and not source.labels:
        raise data.fault("labels", "missing. Name a file with one class on each line.")
    reading = Reading(f"the lists of {path.name}", source.names, [], str(path), lists_all=True)
    reading.files = [str(file) for file in source.files if os.path.isfile(file)]
    for split in [split for split in ("train", "valid") if source.has(split)] or ["train"]:
        file = source.location(split)
        reading.records += listed_records(
            read_listing(file).entries, MovedLocator(file, working_directory), file, split
        )
    if by_class:
        return _with_classes(reading, source)
    names = choices.names or source.names
    require_same_order(reading, () if choices.names else names, source.names_file or path)
    return read_labels(reading, lambda _: names, choices.rows or source.rows)


def may_hold_boxes(file: str | Path) -> bool:
    """As opposed to a caption, which has words and few numbers."""
    text = read_bytes(Path(file))
    return len(re.findall(rb"\d+", text)) >= 4 or not re.search(rb"[A-Za-z]", text)


def lists_boxes(path: Path) -> bool:
    """Whether a .data file is a detector's. If its images cannot be found, reading it as one will say so."""
    if "labels" in (data := DataFile(path)):
        return False
    data.locator = MovedLocator(path, "")
    file = open_data_file(data, by_class=False).location("train")
    entries, locate = read_listing(file).entries, MovedLocator(file, "")
    images = [locate(name) for _, name in entries[:: len(entries) // SAMPLED + 1]]
    return any(map(may_hold_boxes, filter(None, map(find_labels, images)))) or not any(map(os.path.isfile, images))


def _with_classes(reading: Reading, source: Source) -> Reading:
    find_class, faults = ClassFinder(source.labels), []
    reading.names = source.names if len(source.names) == len(source.labels) else source.labels
    for record in (record for record in reading.records if not record.left_out):
        try:
            record.origin, record.class_name = record.image, reading.names[find_class(record.image)]
        except ValueError as error:
            faults.append(str(error))
    raise_all(faults)
    return reading


def read_class_folders(root: Path) -> Reading:
    source = open_source(root, by_class=True)
    reading, folders = Reading("class folders", source.names, [], trees=[str(root)]), source.folders
    if "valid" in folders:  # beside train/ and valid/ there may be a test/
        others = (folder for folder in subfolders(folders["valid"].parent) if folder not in folders.values())
        if test := next((folder for folder in others if split_named_in(folder.name) == "test"), None):
            folders = folders | {"test": test}
    for split, folder in folders.items():
        for _, image in read_listing(folder).entries:
            first, *rest = Path(image).relative_to(folder).parts
            record = Record(image, image, class_name=class_name(first), split=split if len(folders) > 1 else "")
            record.left_out = "" if rest else "are in no class's folder"
            reading.records.append(record)
    return reading
