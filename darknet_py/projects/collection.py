"""Labelled images as they come from any tool, and their split into training and validation."""

import os
import re
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

VALID_SHARE = 0.2
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
}


class Item(NamedTuple):
    image: Path
    truth: Any  # a class, or rows of class, cx, cy, w, h
    split: str  # train, valid, test, or "" if the source does not say


class Collection(NamedTuple):
    kind: str  # for the user: what was recognised
    names: list[str]
    items: list[Item]


def files_under(root: Path, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(root.rglob(pattern)))
    return [
        path for path in found if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    ]


def split_named_in(*parts: str) -> str:
    """By a word such as train, val2017 or obj_train_data in the last of the parts that has one."""
    words = [word for part in parts for word in re.findall("[a-z]+", part.lower())]
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), "")


def each_once(items: list[Item]) -> list[Item]:
    """An image that is named twice trains if either says so, and otherwise goes where a split is named."""
    strength, chosen = ("", "test", "valid", "train").index, dict[str, Item]()
    for item in items:
        key = os.path.abspath(item.image)
        chosen[key] = max(chosen.get(key, item), item, key=lambda candidate: strength(candidate.split))
    return list(chosen.values())


def with_splits(items: list[Item]) -> list[Item]:
    """Test images stand in for missing validation images. With neither, a seeded share of each class is held out."""
    if not any(item.split in ("train", "") for item in items):
        items = [item._replace(split="") for item in items]
    present = {item.split for item in items}
    renamed = {"": "train", "test": "test" if "valid" in present else "valid"}
    items = [item._replace(split=renamed.get(item.split, item.split)) for item in items]
    if present & {"valid", "test"}:
        return items
    groups = defaultdict[int, list[int]](list)
    for index, item in enumerate(items):
        groups[item.truth if isinstance(item.truth, int) else 0].append(index)
    counts = [(group, min(len(group) - 1, max(1, round(VALID_SHARE * len(group))))) for group in groups.values()]
    held_out = {index for group, count in counts for index in Random(0).sample(group, count)}
    return [item._replace(split="valid") if index in held_out else item for index, item in enumerate(items)]
