"""Where the usual tools put a YOLO data set's names and splits: an Ultralytics .yaml, a names file, or folder names."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from darknet_py.datasets.source import Listing, read_listing
from darknet_py.errors import DarknetError
from darknet_py.formats.data import read_names
from darknet_py.formats.text import read_bytes
from darknet_py.projects.collection import files_under

_SPLITS = {"train": "train", "val": "valid", "valid": "valid", "test": "test"}


class Description(NamedTuple):
    names: list[str]
    listings: list[tuple[str, Listing]]  # each with its split; none if the folders must be searched


def _load(file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_bytes(file), yaml.BaseLoader)  # which keeps `no` and `007` as text
        if not (isinstance(content, dict) and isinstance(names := content.get("names"), dict | list)):
            return {}
        ordered = [names[str(k)] for k in range(len(names))] if isinstance(names, dict) else names
        return content | {"names": list(map(str, ordered))}
    except (yaml.YAMLError, KeyError) as error:
        raise DarknetError(f"{file}: cannot read its names, which must be numbered from 0: {error}") from None


def _listings(file: Path, content: dict[str, Any]) -> list[tuple[str, Listing]]:
    """Its `path` is often that of another machine, and Roboflow starts its folders with a ../ that is not there."""
    bases, found = [file.parent / str(content.get("path", "")), file.parent], []
    for key, split in _SPLITS.items():
        value = content.get(key) or []
        for name in map(str, value if isinstance(value, list) else [value]):
            places = (base / spelling for base in bases for spelling in (name.removeprefix("../"), name))
            if place := next((place for place in places if place.exists()), None):
                found.append((split, read_listing(place, by_class_folder=False)))
            elif split == "train":
                return []
    return found


def describe(source: Path) -> Description:
    """`source` is a .yaml file or a folder."""
    files = files_under(source, "*.yaml", "*.yml") if source.is_dir() else [source]
    contents = [(file, content) for file in files if (content := _load(file))]
    if len({tuple(content["names"]) for _, content in contents}) > 1:
        raise DarknetError(f"{contents[0][0]} and other .yaml files name different classes. Give --data the right one.")
    if contents:
        return Description(contents[0][1]["names"], _listings(*contents[0]))
    if not source.is_dir():
        raise DarknetError(f"{source}: has no `names`, so it does not describe a data set.")
    files = files_under(source, "*.names", "classes.txt", "_darknet.labels", "labels.txt")
    return Description(read_names(files[0]) if files else [], [])
