"""What classify and detect share: their class names, and the images from arguments or stdin."""

import json
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np

from darknet_py import storage
from darknet_py.datasets.source import Source, open_source
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.data import read_names
from darknet_py.formats.images import images_under, read_image
from darknet_py.formats.text import decode_lines, unquote
from darknet_py.jit.pool import thread_count
from darknet_py.prefetch import prefetched
from darknet_py.training.checkpoints import names_beside

Result = TypeVar("Result")
PROMPT = "Enter Image Path: "


def find_names(cfg: Path, weights: Path, data: Path | None, names: Path | None, task: str) -> Source:
    """From --names, --data, the run that made the weights, or the .data file that Darknet assumes."""
    assumed, trained = Path("cfg", "coco.data" if task == "detect" else "imagenet1k.data"), names_beside(cfg, weights)
    if file := names or (None if data else trained):
        return Source(listed := read_names(file), listed, file)
    source = open_source(data or assumed, task, trained) if data or assumed.is_file() else Source([], [])
    if not source.names:
        remark("No class names were given, so classes are numbered. Name them with --names FILE.")
    return source


class Images:
    """The images of one command. One that cannot be read is reported, and the others are still done."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.failures, self._prompting = 0, not arguments
        # A person or a program that waits for each answer must get it before the next line is read.
        self._interactive = not arguments and not stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
        if not (arguments or self._interactive):
            arguments = [unquote(line) for _, line in decode_lines(sys.stdin.buffer.read(), "stdin")]
        self._paths = [path for argument in arguments for path in _expand(argument)]
        self.several = self._interactive or len(self._paths) > 1

    def results(self, run: Callable[[Iterable[np.ndarray]], Iterable[Result]]) -> Iterator[tuple[str, float, Result]]:
        """Each path, the milliseconds that it took, and what `run` made of its pixels."""
        for paths in self._typed() if self._interactive else [self._paths]:
            good, began = deque[str](), time.perf_counter()
            for result in run(self._decoded(paths, good)):
                if self._prompting and not self._interactive:
                    click.echo(PROMPT, nl=False)
                yield good.popleft(), 1e3 * (time.perf_counter() - began), result
                began = time.perf_counter()
        if self._prompting and not self._interactive:
            click.echo(PROMPT, nl=False)

    def finish(self) -> None:
        if self.failures:
            raise DarknetError(f"{self.failures} of the images failed: see above.")

    def _typed(self) -> Iterator[list[str]]:
        while True:
            click.echo(PROMPT, nl=False)
            if not (line := sys.stdin.buffer.readline()):
                return
            yield [path for _, text in decode_lines(line, "stdin") for path in _expand(unquote(text))]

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


def _expand(argument: str) -> list[str]:
    if not os.path.isdir(argument):
        return [argument]
    if not (found := images_under(Path(argument))):
        raise DarknetError(f"{argument}: holds no images.")
    return list(map(str, found))


def check_output(path: Path | None) -> None:
    """Before the work, not after it."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise DarknetError(f"{path}: cannot write a file there. Choose another place.")


def write_json(path: Path, entries: list[dict[str, Any]]) -> None:
    """An entry on each line."""
    text = "[\n" + ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries) + "\n]\n"
    storage.write_atomically(path, [text.encode(errors="backslashreplace")])
