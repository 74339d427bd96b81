"""From a command's arguments to a network, and to the paths of its images."""

import io
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import click

from darknet_py.api.files import paths_in
from darknet_py.api.models import is_exported, named_model
from darknet_py.api.stepwise import Stepwise
from darknet_py.cli.options import Common
from darknet_py.support.errors import DarknetError, remark

PROMPT = "Enter Image Path: "
STDOUT = Path("-")


def weights_and_rest(cfg: Path, second: str | Path | None, rest: Sequence[str] = ()) -> tuple[Path | None, list[str]]:
    """A model's name or an exported file has its own weights, and the argument after it may be the next one."""
    if (is_exported(cfg) or named_model(cfg)) and not str(second).endswith(".weights"):
        return None, [*map(str, filter(None, [second])), *rest]
    if second is None or re.match(r"[A-Za-z]{3,}:[/\\]", str(second)):  # an address, of which a Path keeps one slash
        raise click.UsageError("Missing argument 'WEIGHTS'. `darknet-py models` lists the names that need none.")
    return Path(second), list(rest)


def load(
    common: Common, cfg: Path, weights: Path | None, names: Path | None = None, data: Path | None = None
) -> Stepwise:
    network = Stepwise.load(
        cfg,
        weights,
        common.device,
        precision=common.precision,
        names=names or (),
        data=data,
        overrides=common.overrides,
    )
    if common.fit not in (None, network.fit):
        raise click.UsageError(
            f"--{str(common.fit).replace('_', '-')} is not for a network whose task is `{network.task}`."
        )
    if common.overrides.get("tiles") == "1" and not network.tiles:
        raise click.UsageError(f"--tiles is not for a network whose task is `{network.task}`.")
    if network.tiles and common.fit:
        common.refuse("is for whole images, and needs --no-tiles.", **{common.fit.replace("box", "_box"): True})
    if common.as_darknet:
        remark(network.summary())
        remark(f"Loading weights from {weights}...Done! Loaded {len(network.layers)} layers from weights-file ")
    return network


def load_with_names(common: Common, cfg: Path, weights: Path | None, names: Path | None, data: Path | None) -> Stepwise:
    """Without any, they come from the .data file that Darknet assumes."""
    network = load(common, cfg, weights, names, data)
    assumed = {"detect": Path("cfg/coco.data"), "classify": Path("cfg/imagenet1k.data")}.get(network.task)
    if assumed and assumed.is_file() and not (network.names or data):
        network.use_names_of(assumed)
    if assumed and not network.names:
        remark("No class names were given, so classes are numbered. Name them with --names FILE.")
    return network


def _stdin_is_a_file() -> bool:
    """On Windows a pipe claims to be seekable too."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    except io.UnsupportedOperation:  # held in memory
        return True


class Paths:
    """The images that are named as arguments, or else on stdin, with Darknet's prompts unless it is to be `silent`."""

    def __init__(self, arguments: Sequence[str], silent: bool) -> None:
        if not arguments and sys.stdin is None:
            raise DarknetError("No images were given, and stdin is closed. Name an image or a folder.")
        self._silent = silent
        # A person or a program that waits for each answer must get it before the next line is read.
        waited_for = not arguments and not _stdin_is_a_file()
        self._from_file = not (arguments or waited_for)
        self.images: Iterable[str] = self._typed() if waited_for else arguments or paths_in(sys.stdin.buffer.read())

    def _prompt(self) -> None:
        if not self._silent:
            click.echo(PROMPT, nl=False)

    def _typed(self) -> Iterator[str]:
        self._prompt()
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        for line in io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape"):
            yield from paths_in(line)
            self._prompt()

    def to_print[Result](self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            if self._from_file:
                self._prompt()
            if not self._silent:
                yield result
        if self._from_file:
            self._prompt()
