"""Which side of the split an image is on. Once it has one it keeps it, and so do its copies."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from darknet_py.projects.account import Account
from darknet_py.projects.gathering import Item
from darknet_py.projects.sources.records import SIDE_PRECEDENCE

VALID_FRACTION = 0.2
_BY_CONTENT = "by a digest of each, with a fifth held out"


def _lot(item: Item) -> float:
    """From 0 to 1, and the same in any set that the image is ever part of."""
    return int(item.picture.digest[:8], 16) / 16**8


def _declared(items: Sequence[Item]) -> list[str]:
    """Test images stand in for missing validation images. A split with nothing on one side says nothing."""
    present = {item.split for item in items}
    if not present & {"valid", "test"} or not present & {"train", ""}:
        return [""] * len(items)
    declaring = {item.source for item in items if item.split}
    renamed = {"": "train", "test": "test" if "valid" in present else "valid"}
    return [renamed.get(item.split, item.split) if item.source in declaring else "" for item in items]


def choose_sides(items: Sequence[Item], own: Sequence[str], earlier: Mapping[str, str], account: Account) -> list[str]:
    """`own` has each item's side so far, or "". `earlier` has the side of every digest that ever had one."""
    declared, sides = _declared(items), list(own)
    copies = defaultdict[str, list[int]](list)
    for index, item in enumerate(items):
        copies[item.picture.digest].append(index)
    drawn = []
    for digest, group in copies.items():
        kept = max([earlier.get(digest, ""), *(own[index] for index in group)], key=SIDE_PRECEDENCE.index)
        said = max((declared[index] for index in group), key=SIDE_PRECEDENCE.index)
        side = kept or said or ("valid" if _lot(items[group[0]]) < VALID_FRACTION else "train")
        drawn += [] if kept or said else [group]
        for index in group:
            sides[index], item = own[index] or side, items[index]
            account.splits[
                "as they were split before" if kept else f"from {item.split_from}" if said else _BY_CONTENT
            ] += 1
            if declared[index] not in ("", sides[index]):
                reason = (
                    "keep the side that they had before"
                    if kept
                    else "are copies of images on another side, and join them"
                )
                account.notes.add(f"images that the source puts in {declared[index]} {reason}", item.image)
    _fill_empty_sides(items, sides, drawn)
    return sides


def _fill_empty_sides(items: Sequence[Item], sides: list[str], drawn: list[list[int]]) -> None:
    """A small set, or a small class, may have drawn only one side. The nearest miss then goes to the other."""
    by_class, taken = defaultdict[str, list[list[int]]](list), defaultdict[str, list[str]](list)
    for group in sorted(drawn, key=lambda group: _lot(items[group[0]])):
        by_class[items[group[0]].class_name].append(group)
    for item, side in zip(items, sides, strict=True):
        taken[item.class_name].append(side)
    for name, groups in by_class.items():
        if "train" not in taken[name]:
            moved, side = groups[-1], "train"
        elif "valid" not in taken[name] and taken[name].count("train") > len(groups[0]):
            moved, side = groups[0], "valid"
        else:
            continue
        for index in moved:
            sides[index] = side
