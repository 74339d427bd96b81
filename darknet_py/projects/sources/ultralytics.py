"""Ultralytics' .yaml file, which Roboflow and CVAT also write."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from darknet_py.datasets.source import read_listing
from darknet_py.formats.paths import files_under
from darknet_py.formats.text import read_bytes
from darknet_py.projects.sources.records import Choices, Reading, split_named_in
from darknet_py.projects.sources.yolo import MovedLocator, listed_records, read_labels, require_same_order
from darknet_py.support.errors import DarknetError

_SPLITS = {"train": "train", "val": "valid", "valid": "valid", "validation": "valid", "test": "test"}


def load_description(file: Path) -> dict[str, Any]:
    """Empty if it is some other .yaml file."""
    text = read_bytes(file)
    try:
        content = yaml.load(text, yaml.BaseLoader)  # which keeps `no` and `007` as text
        if not (isinstance(content, dict) and isinstance(names := content.get("names"), dict | list)):
            return {}
        ordered = [names[str(k)] for k in range(len(names))] if isinstance(names, dict) else names
    except (yaml.YAMLError, KeyError) as error:
        if b"names" not in text.replace(b"\0", b""):
            return {}
        raise DarknetError(f"{file}: cannot read its names, which must be numbered from 0: {error}") from None
    return content | {"names": [str(name).strip() or str(k) for k, name in enumerate(ordered)]}


def _endings(path: str) -> Iterator[str]:
    """Itself, and then ever less of it. Roboflow starts with a ../ that is not there, so that comes second."""
    parts = path.replace("\\", "/").rstrip("/").split("/")
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    yield from (endings[1], endings[0], *endings[2:]) if parts[0] == ".." and parts[1:] else endings


def _places(file: Path, content: dict[str, Any], name: str) -> Iterator[Path]:
    """Its paths are often those of another machine. What is cut from one must not be what says its split."""
    top = str(content.get("path") or ".")
    bases = [file.parent / ending for ending in (top, *_endings(top))] + [file.parent]
    word = split_named_in(*Path(name).parts[-2:])
    for ending in _endings(name):
        if split_named_in(ending) == word and (ending != "images" or name.strip("./") == ending):
            yield from (base / ending for base in bases)


def read_ultralytics(file: Path, content: dict[str, Any], choices: Choices) -> Reading:
    reading = Reading("YOLO labels", [], [], str(file), files=[str(file)])
    for key, split in _SPLITS.items():
        value = content.get(key) or []
        for name in (
            str(name) for name in (value if isinstance(value, list) else [value]) if name not in ("null", "~")
        ):
            if not (place := next((place for place in _places(file, content, name) if place.exists()), None)):
                if split == "test":  # which is often named without being there
                    continue
                where = os.path.join(str(content.get("path") or ""), name)
                raise DarknetError(f"{file}: its {key} is {where}, which is not there. Mend `path` or `{key}`.")
            place = Path(os.path.normpath(place))
            if place.is_dir() and split == "test" and not any(files_under(place)):
                continue
            (reading.trees if place.is_dir() else reading.files).append(str(place))
            listing = read_listing(place)
            # A list's entries start from its own folder, whatever the working directory holds.
            locator = listing.locator if place.is_dir() else MovedLocator(place, str(place.parent))
            reading.records += listed_records(listing.entries, locator, place, split)
    names = choices.names or content["names"]
    require_same_order(reading, () if choices.names else names, file)
    return read_labels(reading, lambda _: names, choices.rows or ("keypoints" if "kpt_shape" in content else ""))


def described_sets(files: Sequence[str]) -> list[tuple[Path, dict[str, Any]]]:
    """One for each folder that has any. Two for the same images must agree."""
    found: list[tuple[Path, dict[str, Any]]] = []
    for file in sorted((Path(file) for file in files), key=lambda file: (len(file.parts), file)):
        if content := load_description(file):
            rival, theirs = next(
                ((other, own) for other, own in found if file.is_relative_to(other.parent)), (None, {})
            )
            if rival and theirs["names"] != content["names"]:
                raise DarknetError(f"{rival} and {file} name different classes. Give --data the right one.")
            if rival and any(theirs.get(key) != content.get(key) for key in ("path", *_SPLITS)):
                raise DarknetError(f"{rival} and {file} name different images. Give --data the right one, or both.")
            found += [] if rival else [(file, content)]
    return found
