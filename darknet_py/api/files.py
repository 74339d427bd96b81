"""`classify`, `detect` and `flow` on files, with the files that they write."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.api.labelling import Labeller
from darknet_py.api.pictures import Gallery, Painter, is_earlier_picture
from darknet_py.formats.flo import write_flo
from darknet_py.formats.images import check_picture_name, images_under, write_picture
from darknet_py.formats.paths import FilePath
from darknet_py.formats.results import JsonList, claim_json
from darknet_py.formats.text import decode_lines, unquote
from darknet_py.formats.video import is_video
from darknet_py.support.errors import DarknetError, remark, report_error
from darknet_py.support.outputs import Outputs, is_signed
from darknet_py.tasks.classify.task import Classify, Prediction
from darknet_py.tasks.detect.results import Detection, as_json, by_box
from darknet_py.tasks.detect.selection import Selection
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.flow.pictures import flow_picture
from darknet_py.tasks.flow.task import Flow
from darknet_py.tasks.inference import Image, Inferred
from darknet_py.tasks.task import Task

__all__ = [
    "Detection",
    "FileResult",
    "Wishes",
    "by_box",
    "classify_files",
    "detect_files",
    "flow_files",
    "is_video",
    "paths_in",
]


@dataclass(frozen=True)
class FileResult[Result]:
    path: str
    size: tuple[int, int]  # width, height
    milliseconds: float
    results: list[Result]  # the best first


class Wishes(NamedTuple):
    """What `detect` is to write."""

    out: Path | None
    pictures: FilePath | bool
    labels: bool
    overwrite_labels: bool
    like_darknet: bool  # predictions.jpg and the labels are always those of the latest image


def paths_in(text: bytes | str) -> list[str]:
    """One on each line, perhaps in quotes."""
    lines = [text.strip()] if isinstance(text, str) else [line for _, line in decode_lines(text, "stdin")]
    return [unquote(line) for line in lines if line]


class _Images:
    """The images of one call. Of several, one that cannot be read is reported, and the others are still done.

    A list is checked whole before any work. An iterator, such as a pipe, is asked for a path once the last is done.
    """

    def __init__(self, given: Iterable[FilePath], is_output: Callable[[Path], bool] = lambda _: False) -> None:
        self._is_output, self._failures = is_output, 0
        self.on_unreadable: Callable[[], None] = lambda: None
        given = [given] if isinstance(given, str | PathLike) else given
        self.one_by_one = not isinstance(given, Sequence)
        paths = [] if self.one_by_one else [path for item in given for path in self._expand(item)]
        self.groups: Iterable[list[str]] = map(self._expand, given) if self.one_by_one else [paths]
        self.several = self.one_by_one or len(paths) > 1

    def _expand(self, item: FilePath) -> list[str]:
        if not os.path.isdir(item):
            return [os.fspath(item)]
        if not (found := images_under(Path(item))):
            raise DarknetError(f"{item}: holds no images.")
        return list(map(str, [path for path in found if not self._is_output(path)] or found))

    def infer(
        self, task: Task, paths: list[str], hold_pixels: bool = False, thresh: float | None = None
    ) -> Iterator[tuple[str, Inferred, float]]:
        """Each with the milliseconds that it took."""
        began = time.perf_counter()
        for inferred in task.infer(paths, hold_pixels, self._unreadable, thresh=thresh):
            yield str(inferred.source), inferred, 1e3 * (time.perf_counter() - began)
            began = time.perf_counter()

    def _unreadable(self, error: DarknetError) -> None:
        self.on_unreadable()
        if not self.several:
            raise error
        self.fail(error)

    def fail(self, error: DarknetError) -> None:
        report_error(f"Error: {error}")
        self._failures += 1

    def finish(self) -> None:
        if self._failures:
            raise DarknetError(f"{self._failures} of the images failed: see above.")


def _checked_groups(
    images: _Images, outputs: Outputs, out: Path | None, claim: Callable[[list[str]], None] = lambda _: None
) -> Iterator[list[str]]:
    """Each group of paths, once all that it will write has been checked."""
    for index, paths in enumerate(images.groups):
        outputs.protect(paths)
        claim_json(outputs, None if index else out)
        claim(paths)
        outputs.make_room()
        yield paths


def classify_files(
    task: Classify, outputs: Outputs, given: Iterable[FilePath], top: int, out: Path | None
) -> Iterator[FileResult[Prediction]]:
    if 0 < len(task.names) < task.model.classes:
        outputs_said = f"{task.model.cfg.path} has {task.model.classes} outputs"
        remark(f"{outputs_said}. Only the {len(task.names)} that have names are ranked.")
    images = _Images(given)
    with JsonList(out) as entries:
        for paths in _checked_groups(images, outputs, out):
            for path, inferred, milliseconds in images.infer(task, paths):
                predictions = task.likeliest(inferred, top)
                classes = [p._replace(probability=round(p.probability, 6))._asdict() for p in predictions]
                entries.append({"frame_id": entries.count + 1, "filename": path, "classes": classes})
                yield FileResult(path, inferred.size, milliseconds, predictions)
    images.finish()


def detect_files(
    task: Detect, outputs: Outputs, given: Iterable[FilePath], selection: Selection, wishes: Wishes
) -> Iterator[FileResult[Detection]]:
    place = None if isinstance(wishes.pictures, bool) else Path(wishes.pictures)
    images = _Images(given, lambda path: is_earlier_picture(path, place))
    latest_too = images.one_by_one or wishes.like_darknet
    gallery = Gallery(outputs, place, images.several, latest_too) if wishes.pictures else None
    labeller = Labeller(outputs, task.names, wishes.overwrite_labels, wishes.like_darknet) if wishes.labels else None
    writers: dict[str, Callable[[np.ndarray], None]] = {}

    def claim(paths: list[str]) -> None:
        writers.clear()
        for path in dict.fromkeys(paths):
            if gallery:
                writers[path] = gallery.claim(path)
            if labeller:
                labeller.claim(path)

    task.remark_on_names()
    if gallery and (images.one_by_one or not images.several):
        images.on_unreadable = gallery.forget_latest
    with JsonList(wishes.out) as entries, Painter() as painter:
        for paths in _checked_groups(images, outputs, wishes.out, claim):
            for path, inferred, milliseconds in images.infer(task, paths, bool(gallery), selection.thresh):
                found = task.shown(inferred, selection)
                if wishes.out:
                    entries.append({"frame_id": entries.count + 1, "filename": path, "objects": as_json(found)})
                try:
                    if labeller:
                        labeller.save(path, found)
                except DarknetError as error:
                    images.fail(error)
                if gallery:
                    painter.paint(inferred, found, writers[path])
                if images.one_by_one:  # whoever waits for this answer will look for its picture
                    painter.catch_up()
                yield FileResult(path, inferred.size, milliseconds, found)
    if gallery:
        gallery.announce()
    images.finish()


def flow_files(
    task: Flow, outputs: Outputs, pair: Sequence[Image], out: Path | None, picture: Path | None
) -> np.ndarray:
    outputs.protect(Path(image) for image in pair if isinstance(image, str | PathLike))
    if out and out.suffix.lower() != ".flo":
        raise DarknetError(f"{out}: the flow's name must end in .flo. Name the picture with --picture.")
    if out:  # a .flo file has no room for a signature, so its picture vouches for it
        outputs.claim(out, lambda _: picture is not None and picture.is_file() and is_signed(picture))
    if picture:
        check_picture_name(outputs.claim(picture, is_signed))
    vectors = task.predict(*pair)
    outputs.make_room()
    if picture:
        write_picture(picture, flow_picture(vectors))
    if out:
        write_flo(out, vectors)
    return vectors
