"""Which of a detector's boxes a caller wants."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import NamedTuple

from darknet_py.support.errors import DarknetError, suggestion

type Classes = str | int | Iterable[str | int]  # names or numbers. Text may be a list, as in "cat,2,5-8"


class Selection(NamedTuple):
    thresh: float
    nms: float
    unwanted: Sequence[int] = ()  # classes
    agnostic: bool = False  # a box has only its best class, and suppresses those of any class


def unwanted_classes(names: Sequence[str], only: Classes | None, skipped: Classes) -> list[int]:
    """`names` has one for every class."""
    wanted = set(range(len(names))) if only is None else _numbers(only, names)
    return sorted(set(range(len(names))) - wanted | _numbers(skipped, names))


def _numbers(classes: Classes, names: Sequence[str]) -> set[int]:
    """A name wins over a number, and over a list, that is spelled alike."""
    if isinstance(classes, Iterable) and not isinstance(classes, str):
        return {number for item in classes for number in _numbers(item, names)}
    text = str(classes).strip()
    if not isinstance(classes, Integral) and text in names:
        return {number for number, name in enumerate(names) if name == text}
    if "," in text:
        return _numbers(filter(None, text.split(",")), names)
    if not (span := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)):
        hint = suggestion(text, names)
        raise DarknetError(f"No class is named {text!r}. {hint if len(hint) < 300 else 'Give a name or a number.'}")
    first, last = int(span[1]), int(span[2] or span[1])
    if not first <= last < len(names):
        raise DarknetError(f"Class {text}: this network has classes 0 to {len(names) - 1}.")
    return set(range(first, last + 1))
