"""Detections in the formats that the VOC and COCO tools read. They need no labels."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.datasets.source import Listing, Source
from darknet_py.formats.results import JsonList, claim_json
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import Outputs, starts_like
from darknet_py.support.progress import with_bar
from darknet_py.tasks.detect.task import Detect

THRESH, NMS_THRESH = 0.001, 0.6  # Darknet's
COCO_IDS = [k for k in range(1, 91) if k not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
HELD_LINES = 100_000  # of all classes, before they are added to their files
_is_voc = starts_like(rb"[^\n]+( -?\d+\.\d{6}){5}\r?\n")


class Boxes(NamedTuple):
    """One image's detections."""

    image: int | str
    size: tuple[int, int]
    classes: list[int]
    scores: list[float]
    corners: np.ndarray  # [detection][left, top, right, bottom] in pixels


def write(task: Detect, outputs: Outputs, source: Source, name: str | None) -> list[Path]:
    assert source.data
    folder, as_coco = (
        source.data.folder("results", "results"),
        source.data.choice("eval", "voc", ("voc", "coco")) == "coco",
    )
    paths = _images(source.listing("valid"))
    outputs.protect([*source.files, *paths])
    found = _detections(task, paths, image_ids(paths, as_coco))
    if as_coco:
        files = [folder / f"{name or 'coco_results'}.json"]
        claim_json(outputs, files[0], set_aside=not name)
        outputs.make_room()
        _write_coco(files[0], found, task.model.classes)
    else:
        names = [re.sub(r'[/\\:*?"<>|]', "_", task.name_of(k)) for k in range(task.model.classes)]
        times = Counter(map(str.casefold, names))
        names = [f"{own}_{k}" if times[own.casefold()] > 1 else own for k, own in enumerate(names)]
        files = [outputs.claim(folder / f"{name or 'comp4_det_test_'}{own}.txt", _is_voc, not name) for own in names]
        outputs.make_room()
        _write_voc(files, found)
    remark(f"Wrote the detections in {len(paths)} images to {folder}/.")
    return files


def _images(listing: Listing) -> list[str]:
    paths = dict[str, str]()
    for line, name in listing.entries:
        if not os.path.isfile(path := listing.locator(name)):
            raise DarknetError(f"{listing.place(line)}: {name}: no such file. Mend the path, or remove the line.")
        paths.setdefault(os.path.abspath(path), path)
    if repeats := len(listing.entries) - len(paths):
        remark(f"{listing.origin}: {repeats} lines repeat an image, which is done once.")
    return list(paths.values())


def image_ids(paths: Sequence[str], numbered: bool) -> Sequence[int | str]:
    """Darknet's, unless two images would share one. Then all get their names, or else their paths."""

    def number(stem: str) -> int | str:
        digits = re.findall(r"^\d+", stem) or re.findall(r"\d+", stem)  # else the last, as in COCO_val2014_000000000042
        return int(digits[-1]) if digits else stem

    stems, whole = [Path(path).stem for path in paths], list(map(os.path.abspath, paths))
    usual: Sequence[int | str] = list(map(number, stems)) if numbered else stems
    if len(set(usual)) == len(paths):
        return usual
    root, shared = os.path.commonpath(whole), Counter(usual).most_common(1)[0][0]
    below = [Path(path).relative_to(root).as_posix() for path in whole]
    ids = next(
        ids for ids in (stems, [os.path.splitext(path)[0] for path in below], below) if len(set(ids)) == len(ids)
    )
    remark(f"Several images would have the id {shared}, so all are named as text instead, such as {ids[0]!r}.")
    return ids


def _detections(task: Detect, paths: Sequence[str], ids: Sequence[int | str]) -> Iterator[Boxes]:
    for image, inferred in zip(ids, with_bar(task.infer(paths, thresh=THRESH), len(paths)), strict=True):
        rows = task.boxes(inferred, THRESH, NMS_THRESH, nms_in_pixels=True)
        row, classes = np.nonzero(rows[:, 5:])
        corners = np.hstack([(rows[row, :2] + side * rows[row, 2:4]) * inferred.size for side in (-0.5, 0.5)])
        yield Boxes(image, inferred.size, classes.tolist(), rows[row, 5 + classes].tolist(), corners)


def _write_coco(file: Path, found: Iterable[Boxes], classes: int) -> None:
    with JsonList(file, whole_or_nothing=True) as entries:
        for boxes in found:
            corners = boxes.corners.clip(0, boxes.size * 2)
            corners[:, 2:] -= corners[:, :2]
            for k, score, bbox in zip(boxes.classes, boxes.scores, corners.round(6).tolist(), strict=True):
                category = COCO_IDS[k] if classes == len(COCO_IDS) else k + 1
                entries.append(
                    {"image_id": boxes.image, "category_id": category, "bbox": bbox, "score": round(score, 6)}
                )


def _write_voc(files: Sequence[Path], found: Iterable[Boxes]) -> None:
    with ExitStack() as stack:
        drafts, lines, held = (
            [stack.enter_context(storage.replacing(file)) for file in files],
            dict[int, list[str]](),
            0,
        )

        def flush() -> None:  # there may be more classes than files can be open
            while lines:
                k, own = lines.popitem()
                with drafts[k].open("ab") as draft:
                    draft.write("".join(own).encode(errors="surrogateescape"))

        for boxes in found:
            corners = (boxes.corners + 1).clip(1, boxes.size * 2).tolist()
            for k, score, edges in zip(boxes.classes, boxes.scores, corners, strict=True):
                lines.setdefault(k, []).append(f"{boxes.image} {score:f} {' '.join(f'{edge:f}' for edge in edges)}\n")
            if (held := held + len(corners)) > HELD_LINES:
                flush()
                held = 0
        flush()
