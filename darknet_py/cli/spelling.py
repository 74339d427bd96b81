"""Darknet's command lines, rewritten as click takes them.

There a flag may stand anywhere, with any dashes and underscores, and whatever is not understood is passed over.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import click

from darknet_py.support.addresses import is_address, without_secrets
from darknet_py.support.errors import suggestion

GROUPS = ("detector", "classifier")
_SHARED = ("detect", "classify", "partial")  # commands of both programs. Their --options are ours, and so strict


class _Flag(NamedTuple):
    """One of AlexeyAB's or hank-ai's that is no option here."""

    takes_value: bool = False
    remark: str = "has no effect here, and is ignored."  # empty if it is always so
    refused_by: tuple[str, ...] = ()  # the commands in which Darknet obeys it
    remedy: str = ""
    idle_value: str | None = None  # with which it does nothing


_FLAGS = {
    **dict.fromkeys(("dontshow", "dontuseopencv", "checkmistakes", "nocolour", "nocolor"), _Flag(remark="")),
    **dict.fromkeys(("verbose", "showdetails", "trace", "colour", "color", "cudadebugsync"), _Flag()),
    **dict.fromkeys(("random", "heatmap", "heatmaps"), _Flag()),  # of hank-ai's other programs
    **dict.fromkeys(("show", "fullscreen"), _Flag(remark="is ignored: no window opens.")),
    "hier": _Flag(True),
    "avgframes": _Flag(True, "is ignored: each frame has its own boxes.", idle_value="1"),
    "chart": _Flag(True, "is ignored: a resumed run draws its chart from its log."),
    "s": _Flag(True, refused_by=("demo",), remedy="A live source drops frames by itself.", idle_value="0"),
    "httpposthost": _Flag(True, refused_by=("demo",), remedy="Pipe `--json-lines -` to a program that posts."),
    "saveweights": _Flag(True, refused_by=("train",), remedy="Write `saveweights = N` in the .data file."),
    "benchmarklayers": _Flag(refused_by=("train",), remedy="`detector test` takes it."),
}
_SYNONYMS = {"noshow": "dontshow", "threshold": "thresh"}


def _key(word: str) -> str:
    key = re.sub("[-_]", "", word).lower()
    return _SYNONYMS.get(key, key)


class _Known(NamedTuple):
    spelling: str
    takes_value: bool


def _options(commands: Iterable[click.Command]) -> dict[str, _Known]:
    options = [option for command in commands for option in command.params if isinstance(option, click.Option)]
    known = {_key(name): _Known(name, not o.is_flag) for o in options for name in (*o.secondary_opts, *o.opts)[::-1]}
    return known | dict.fromkeys(("h", "help"), _Known("--help", False))


class _Given(NamedTuple):
    word: str
    value: str | None
    takes_value: bool


def _looks_like_a_file(word: str) -> bool:
    return word == "-" or os.path.lexists(word) or is_address(word) or bool(re.search(r"\.[A-Za-z]|[/\\]", word))


def _split(
    words: Sequence[str], valued: dict[str, bool], names: set[str], dashless: bool
) -> tuple[list[str], list[_Given]]:
    """Into arguments and flags. `valued` says of each known flag whether it takes a value; `names` are commands."""
    arguments, flags, rest = list[str](), list[_Given](), list(words)
    while rest:
        if (word := rest.pop(0)) == "--":
            return arguments + rest, flags
        name, equals, value = word.partition("=")
        if name == "-h" and rest and rest[0].isdecimal():  # a camera's, in the original Darknet, and no call for help
            name = "-height"
        bare = dashless and len(arguments) >= 2 and len(name) > 2 and _key(name) in valued and not os.path.lexists(word)
        if not (bare or re.match(r"-+[^\W\d]", word)):
            arguments.append(word)
            continue
        # An unknown flag's value is whatever can be nothing else.
        follows = bool(rest) and not (rest[0][:1] == "-" or _key(rest[0]) in names or _looks_like_a_file(rest[0]))
        takes_value = bool(equals) or valued.get(_key(name), follows)
        flags.append(_Given(name, value if equals else rest.pop(0) if takes_value and rest else None, takes_value))
    return arguments, flags


def _flag_words(flag: _Given, command: click.Command, others: Iterable[str], remarks: list[str]) -> list[str]:
    key, own, value = _key(flag.word), _options([command]), [] if flag.value is None else [flag.value]
    if key in own:
        if flag.takes_value and not own[key].takes_value:
            raise click.UsageError(f"{flag.word} takes no value.")
        if flag.takes_value and not value:
            raise click.UsageError(f"{flag.word} needs a value.")
        return [own[key].spelling, *value]
    if command.name in _SHARED and flag.word.startswith("--") and key not in _FLAGS:
        return [flag.word, *value]  # for click to refuse
    if known := _FLAGS.get(key):
        if known.idle_value is not None and flag.value == known.idle_value:
            return []
        if command.name in known.refused_by:
            raise click.UsageError(f"{flag.word} is not implemented for `{command.name}`. {known.remedy}")
        remarks += [f"{flag.word} {known.remark}"] * bool(known.remark)
    elif key in others:
        remarks.append(f"{flag.word} has no effect on `{command.name}`, and is ignored.")
    else:
        hint = suggestion(flag.word, [option.spelling for option in own.values()])
        unknown = " ".join([flag.word, *map(without_secrets, value)])
        remarks.append(f"{unknown} is not known, and is ignored as in Darknet.{f' {hint}' * hint.startswith('Did')}")
    return []


def _without_spare(arguments: list[str], command: click.Command, remarks: list[str]) -> list[str]:
    """Darknet reads one image. Here more may follow, if they can be files."""
    places = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    takes_more = places[-1].nargs < 0 and command.name != "demo"
    kept = arguments[: len(places)]
    for word in arguments[len(places) :]:
        if takes_more and (command.name in _SHARED or _looks_like_a_file(word)):
            kept.append(word)
        else:
            remarks.append(f"The spare argument {without_secrets(word)!r} is ignored, as in Darknet.")
    return kept


def rewritten(program: click.Group, words: list[str]) -> tuple[list[str], list[str]]:
    """The words for click, and remarks on those that were left out. Our own commands are left as they are."""
    groups = {name: cast(click.Group, program.commands[name]) for name in GROUPS}
    commands = [*(c for group in groups.values() for c in group.commands.values()), *map(program.commands.get, _SHARED)]
    options = _options(filter(None, commands))
    valued = {key: flag.takes_value for key, flag in _FLAGS.items()} | {
        key: o.takes_value for key, o in options.items()
    }
    names = {_key(name) for parent in (program, *groups.values()) for name in parent.commands}
    arguments, flags = _split(words, valued, names, dashless=any(word in groups for word in words))
    if arguments in (["help"], ["version"]):
        return [f"--{arguments[0]}"], []
    if arguments[:1] and arguments[0] in _SHARED:
        path, command = arguments[:1], program.commands[arguments[0]]
    elif arguments[1:] and (group := groups.get(arguments[0])):
        if not (name := next((name for name in group.commands if _key(name) == _key(arguments[1])), None)):
            return arguments[:2], []  # for click to refuse
        path, command = [arguments[0], name], group.commands[name]
    else:
        count = 2 if words[:1] == ["-i"] else 1 if words[:1] == ["-nogpu"] else 0  # which may precede any command
        return words[count:] + words[:count], []
    remarks = list[str]()
    kept = [word for flag in flags for word in _flag_words(flag, command, options, remarks)]
    rest = _without_spare(arguments[len(path) :], command, remarks)
    return [*path, *kept, "--", *rest], [] if {"--quiet", "-q"} & {*kept} else remarks
