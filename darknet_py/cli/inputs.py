"""What classify and detect share: their class names, and the images from arguments or stdin."""

import io
import itertools
import json
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import click
import numpy as np

from darknet_py import storage
from darknet_py.datasets.source import Source, open_source
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.data import names_beside, read_names
from darknet_py.formats.images import images_under, read_image
from darknet_py.formats.text import decode_lines, unquote
from darknet_py.jit.pool import thread_count
from darknet_py.prefetch import prefetched

Result = TypeVar("Result")
PROMPT = "Enter Image Path: "


def find_names(weights: Path, data: Path | None, names: Path | None, task: str) -> Source:
    """From --names, --data, the run that made the weights, or the .data file that Darknet assumes."""
    assumed = Path("cfg", "coco.data" if task == "detect" else "imagenet1k.data")
    trained = names_beside(weights)
    if file := names or (None if data else trained):
        return Source(listed := read_names(file), listed, file)
    source = open_source(data or assumed, task, trained) if data or assumed.is_file() else Source([], [])
    if not source.names:
        remark("No class names were given, so classes are numbered. Name them with --names FILE.")
    return source


class Images:
    """The images of one command. One that cannot be read is reported, and the others are still done."""

    def __init__(self, arguments: Sequence[str], own_output: Path | None = None) -> None:
        """A folder's images leave out `own_output`."""
        if not arguments and sys.stdin is None:
            raise DarknetError("No images were given, and stdin is closed. Name an image or a folder.")
        self.failures, self._prompting, self._own_output = 0, not arguments, own_output
        # A person or a program that waits for each answer must get it before the next line is read.
        self.interactive = not arguments and (sys.stdin.isatty() or not sys.stdin.seekable())
        if not (arguments or self.interactive):
            arguments = [unquote(line) for _, line in decode_lines(sys.stdin.buffer.read(), "stdin")]
        self.paths = [path for argument in arguments for path in self._expand(argument)]
        self.several = self.interactive or len(self.paths) > 1

    def _expand(self, argument: str) -> list[str]:
        if not os.path.isdir(argument):
            return [argument]
        found = images_under(Path(argument))
        own = self._own_output and Path(os.path.abspath(self._own_output))
        if own and own.exists() and not Path(os.path.abspath(argument)).is_relative_to(own):
            found = [path for path in found if not Path(os.path.abspath(path)).is_relative_to(own)]
        if not found:
            raise DarknetError(f"{argument}: holds no images.")
        return list(map(str, found))

    def results(self, run: Callable[[Iterable[np.ndarray]], Iterable[Result]]) -> Iterator[tuple[str, float, Result]]:
        """Each path, the milliseconds that it took, and what `run` made of its pixels."""
        for paths in self._typed() if self.interactive else [self.paths]:
            good, began = deque[str](), time.perf_counter()
            for result in run(self._decoded(paths, good)):
                if self._prompting and not self.interactive:
                    click.echo(PROMPT, nl=False)
                yield good.popleft(), 1e3 * (time.perf_counter() - began), result
                began = time.perf_counter()
        if self._prompting and not self.interactive:
            click.echo(PROMPT, nl=False)

    def finish(self) -> None:
        if self.failures:
            raise DarknetError(f"{self.failures} of the images failed: see above.")

    def _typed(self) -> Iterator[list[str]]:
        click.echo(PROMPT, nl=False)
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        for line in io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape"):
            yield self._expand(unquote(line.strip())) if line.strip() else []
            click.echo(PROMPT, nl=False)

    def _decoded(self, paths: list[str], good: deque[str]) -> Iterator[np.ndarray]:
        def decode(path: str) -> np.ndarray | DarknetError:
            try:
                return read_image(Path(path))
            except DarknetError as error:
                return error

        for path, pixels in zip(paths, prefetched(decode, paths, thread_count(), thread_count()), strict=True):
            if isinstance(pixels, np.ndarray):
                good.append(path)
                yield pixels
            elif self.several:
                remark(f"Error: {pixels}")
                self.failures += 1
            else:
                raise pixels


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None], spared: bool = True) -> None:
    """Before the work, not after it. Unless it is not to be `spared`, no file of a model or project is written over."""
    paths, inputs = [path for path in outputs if path], list(inputs)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise DarknetError(f"{paths[0]} is named for two outputs. Give each its own name.")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise DarknetError(f"{path}: cannot write a file there. Choose another place.")
        precious = spared and path.suffix in (".weights", ".cfg", ".data", ".names", ".state")
        if path.exists() and (
            precious or any(read and os.path.exists(read) and path.samefile(read) for read in inputs)
        ):
            raise DarknetError(
                f"{path} is an input or part of a model, and would be lost. Choose another name to write to."
            )


class JsonList:
    """A JSON list with an entry on each line, kept on disk as it grows.

    It is written to `path` at the end; after a fault or Ctrl-C too, if it holds anything. With no path it only counts.
    """

    def __init__(self, path: Path | None) -> None:
        self._path, self.count = path, 0

    def __enter__(self) -> Self:
        self._spool = tempfile.SpooledTemporaryFile(1 << 20)
        return self

    def append(self, entry: dict[str, Any]) -> None:
        if self._path:
            line = (",\n" if self.count else "") + json.dumps(entry, ensure_ascii=False)
            self._spool.write(line.encode(errors="backslashreplace"))
        self.count += 1

    def __exit__(self, fault: object, *_: object) -> None:
        with self._spool:
            if self._path and (self.count or not fault):
                self._spool.seek(0)
                storage.write_atomically(self._path, itertools.chain([b"[\n"], self._spool, [b"\n]\n"]))
