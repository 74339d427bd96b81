""".cfg files: sections of key=value lines, whose values are checked as they are read."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from darknet_py.formats.text import read_lines, unquote
from darknet_py.support.errors import DarknetError, remark, suggestion

LARGEST_INTEGER = 2**31 - 1
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+(?:[eE][-+]?\d+)?")  # but not 1,000


class Option(NamedTuple):
    value: str
    place: str  # file:line


@dataclass
class Section:
    name: str
    place: str
    options: dict[str, Option] = field(default_factory=dict)
    overrides: dict[str, str | None] = field(default_factory=dict)  # what the file says under each key that has one
    _asked: set[str] = field(default_factory=set)
    _said: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return key in self.options

    def describe(self, key: str | None, message: str) -> str:
        title = f"[{self.name}] " if self.name else ""
        if key in self.options:
            value = self.options[key].value
            return (
                f"{self.options[key].place}: {title}{key}={value if len(value) < 50 else value[:45] + '...'}: {message}"
            )
        return f"{self.place}: {title}{f'{key}: ' if key else ''}{message}"

    def fault(self, key: str | None, message: str) -> DarknetError:
        return DarknetError(self.describe(key, message))

    def reject(self, key: str, message: str) -> None:
        raise self.fault(key, message)

    def remark(self, key: str | None, message: str) -> None:
        """Said once, however often the network is built."""
        if (text := self.describe(key, message)) not in self._said:
            self._said.add(text)
            remark(text)

    def add(self, line: str, place: str) -> None:
        key, equals, value = (part.strip() for part in line.partition("="))
        if not (equals and key):
            raise DarknetError(f"{place}: cannot read {line[:60]!r}. Write key=value, or start a comment with #.")
        if not value:
            remark(f"{place}: {key}= has no value and is ignored.")
        elif (first := self.options.setdefault(key, Option(unquote(value), place))).value != unquote(value):
            remark(f"{place}: {key}={value} is ignored: as in Darknet, the first one counts ({first.place}).")

    def override(self, key: str, value: object) -> None:
        self.overrides.setdefault(key, self.options[key].value if key in self else None)
        place = f"{self.place.rpartition(':')[0]} (overridden)"
        self.options[key] = Option(str(int(value) if isinstance(value, bool) else value), place)

    def change(self, **values: object) -> None:
        """None removes a key."""
        self.options |= {key: Option(str(value), self.place) for key, value in values.items()}
        self.options = {key: option for key, option in self.options.items() if values.get(key, "") is not None}

    def text(self, key: str, default: str = "") -> str:
        self._asked.add(key)
        return self.options[key].value if key in self.options else default

    def choice(self, key: str, default: str, known: Collection[str]) -> str:
        if (word := self.text(key, default)) not in known:
            raise self.fault(key, f"unknown {key}. {suggestion(word, known)}")
        return word

    def _parse(self, key: str, text: str, low: float, high: float) -> float:
        match = _NUMBER.match(text)
        if not match or text[match.end() :].startswith(","):
            raise self.fault(key, "expected a number, written like 1000 or 0.5.")
        if match.end() < len(text):
            self.remark(key, f"read as {match[0]}, as Darknet does.")
        if not low <= float(match[0]) <= high:
            raise self.fault(
                key, f"must be at least {low:.10g}." if float(match[0]) < low else f"must be at most {high:.10g}."
            )
        return float(match[0])

    def number(self, key: str, default: float, low: float = -3e38, high: float = 3e38) -> float:
        text = self.text(key)
        if _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(",", ".")
        return self._parse(key, text, low, high) if text else float(default)

    def integer(self, key: str, default: int, low: int = 0, high: int = LARGEST_INTEGER) -> int:
        value = self._parse(key, self.text(key), low, high) if self.text(key) else default
        if value != int(value):
            self.remark(key, f"read as {int(value)}, as Darknet does.")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.integer(key, default) != 0

    def numbers(self, key: str, low: float = -3e38, high: float = 3e38) -> list[float]:
        return [self._parse(key, item, low, high) for item in self.text(key).split(",") if item]

    def integers(self, key: str, low: int = -LARGEST_INTEGER, high: int = LARGEST_INTEGER) -> list[int]:
        return [math.trunc(value) for value in self.numbers(key, low, high)]

    def ignore(self, *keys: str) -> None:
        """Keys that change nothing here."""
        self._asked.update(keys)

    def refuse(self, *keys: str) -> None:
        """Keys that would change the maths, and are not implemented."""
        for key in keys:
            if self.text(key, "0") not in ("0", "0.0"):
                self.reject(key, "this option is not implemented. Remove it.")

    def _unknown(self, overrides: bool) -> Iterator[tuple[str, str]]:
        """The keys that nothing has read, each with a hint."""
        for key in self.options:
            if key not in self._asked and (key in self.overrides) == overrides:
                hint = suggestion(key, self._asked)
                yield key, f" {hint}" if hint.startswith("Did") else ""

    def remark_unknown_keys(self) -> None:
        for key, hint in self._unknown(overrides=False):
            self.remark(key, f"unknown key, ignored.{hint}")

    def unknown_overrides(self) -> list[str]:
        remedy = " Only keys of [net] can be overridden: change any other in the cfg."
        return [self.describe(key, f"unknown key.{hint or remedy}") for key, hint in self._unknown(overrides=True)]


class TrainingKeys(Section):
    """A section, for the keys that only training reads. A faulty one gives its default, and is added to `faults`."""

    def __init__(self, section: Section, faults: list[str]) -> None:
        super().__init__(**vars(section))
        self._faults = faults

    def reject(self, key: str, message: str) -> None:
        self._faults.append(self.describe(key, message))

    def _or_default[Value](self, key: str, read: Callable[[], Value], default: Value) -> Value:
        try:
            return read()
        except DarknetError as fault:
            if key in self.overrides:  # which was asked of this very command
                raise
            self._faults.append(str(fault))
            return default

    def choice(self, key: str, default: str, known: Collection[str]) -> str:
        return self._or_default(key, lambda: Section.choice(self, key, default, known), default)

    def number(self, key: str, default: float, low: float = -3e38, high: float = 3e38) -> float:
        return self._or_default(key, lambda: Section.number(self, key, default, low, high), float(default))

    def integer(self, key: str, default: int, low: int = 0, high: int = LARGEST_INTEGER) -> int:
        return self._or_default(key, lambda: Section.integer(self, key, default, low, high), int(default))

    def numbers(self, key: str, low: float = -3e38, high: float = 3e38) -> list[float]:
        return self._or_default(key, lambda: Section.numbers(self, key, low, high), [])


class Cfg(NamedTuple):
    path: Path
    net: Section
    layers: list[Section]


def section_text(section: Section) -> str:
    return f"[{section.name}]\n" + "".join(f"{key}={option.value}\n" for key, option in section.options.items())


def cfg_text(cfg: Cfg) -> str:
    return "\n".join(map(section_text, (cfg.net, *cfg.layers)))


def read_cfg(path: Path, overrides: Mapping[str, object] | None = None) -> Cfg:
    """`overrides` replace keys of [net]."""
    sections: list[Section] = []
    for number, text in read_lines(path, most=16 << 20, has_comments=True):
        line, place = "".join(re.split("[#;]", text)[0].split()), f"{path}:{number}"
        if line.startswith("["):
            if not re.fullmatch(r"\[[^][]+\]", line):
                raise DarknetError(f"{place}: cannot read {text[:60]!r}. Put the section's [name] alone on its line.")
            sections.append(Section(line[1:-1], place))
        elif line and not sections:
            raise DarknetError(f"{place}: a cfg starts with [net], not {text[:60]!r}. Is this the right file?")
        elif line:
            sections[-1].add(line, place)
    if not sections or sections[0].name not in ("net", "network"):
        raise DarknetError(f"{sections[0].place if sections else path}: a cfg starts with [net].")
    if len(sections) == 1:
        raise DarknetError(f"{path}: no layer follows [net]. Is the file complete?")
    for key, value in (overrides or {}).items():
        sections[0].override(key, value)
    return Cfg(path, sections[0], sections[1:])
