"""Labelled images as they come from any tool, and their split into training and validation."""

import re
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

VALID_SHARE = 0.2
_SPLIT_WORDS = {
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


def split_named_in(*parts: str) -> str:
    """By a word such as train, val2017 or obj_train_data in the last of the parts that has one."""
    words = [word for part in parts for word in re.findall("[a-z]+", part.lower())]
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), "")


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
