"""Reads every image and label of a list before they are needed, and remembers the files that were sound."""

import hashlib
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from darknet_py import __version__, storage
from darknet_py.datasets.classes import ClassFinder
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.source import Listing
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.flo import read_flo
from darknet_py.formats.images import read_image
from darknet_py.formats.labels import find_labels, label_places, read_boxes
from darknet_py.formats.text import resolve, unquote
from darknet_py.jit.pool import thread_count
from darknet_py.prefetch import prefetched

NO_BOXES = np.zeros((0, 5), np.float32)
CHUNK = 64  # entries that a thread takes at a time


class Needs(NamedTuple):
    """What a network asks of its data."""

    task: str
    channels: int
    classes: int


class Finding(NamedTuple):
    decoded_bytes: int  # 0 if it was not decoded
    boxes: np.ndarray


def read_pair(files: list[str], channels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first, second, flo = files
    arrays = read_image(Path(first), channels // 2), read_image(Path(second), channels // 2), read_flo(Path(flo))
    if len({array.shape[:2] for array in arrays}) > 1:
        sizes = ", ".join(f"{array.shape[1]}x{array.shape[0]}" for array in arrays)
        raise DarknetError(f"{first}, {second} and {flo} must have one size, not {sizes}.")
    return arrays


def survey(listing: Listing, needs: Needs, labels: list[str], decode: bool, faults: list[str]) -> Examples:
    """Adds what is wrong to `faults`. Without `decode`, images are only looked for."""
    entries = _locate(listing, needs, labels, faults)
    findings = _inspect_all(listing, entries, needs, decode, faults)
    paths = [entry.files[0] for entry in entries]
    truth: list[Any] = [entry.label if needs.task == "classify" else entry.files[1:] for entry in entries]
    if needs.task == "detect":
        truth = [finding.boxes for finding in findings]
        _count_unlabelled(listing, entries, faults)

    def load(index: int) -> Any:
        if needs.task == "flow":
            return read_pair([paths[index], *truth[index]], needs.channels)
        return read_image(Path(paths[index]), needs.channels)

    return Examples(paths, truth, load, sum(finding.decoded_bytes for finding in findings), on_disk=True)


class _Entry(NamedTuple):
    line: int
    files: list[str]  # the image; then its label file, or the second image and the flow
    stamp: int  # changes when any of them does
    label: int


def _locate(listing: Listing, needs: Needs, labels: list[str], faults: list[str]) -> list[_Entry]:
    entries, classes = [], {label: index for index, label in enumerate(labels)}
    find_class: Callable[[str], int] = ClassFinder(labels) if needs.task == "classify" else lambda _: 0
    for index, (line, text) in enumerate(listing.entries):
        try:
            names = _three_paths(text) if needs.task == "flow" else [text]
            files = [resolve(name, listing.origin) for name in names]
            if needs.task == "detect" and (label_file := find_labels(files[0])):
                files.append(label_file)
            states = [(file, (s := os.stat(file)).st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
            if listing.labels and listing.labels[index] not in classes:
                raise ValueError(f"{text} is not in the folder of a known class. Move or remove it.")
            label = classes[listing.labels[index]] if listing.labels else find_class(files[0])
        except OSError as error:
            faults.append(
                f"{listing.place(line)}: {error.filename}: {error.strerror}. Mend the path, or remove the line."
            )
        except ValueError as error:
            faults.append(f"{listing.place(line)}: {error}")
        else:
            stamp = int.from_bytes(hashlib.blake2b(repr(states).encode(), digest_size=7).digest())
            entries.append(_Entry(line, files, stamp, label))
    return entries


def _count_unlabelled(listing: Listing, entries: list[_Entry], faults: list[str]) -> None:
    if not (images := [entry.files[0] for entry in entries if len(entry.files) == 1]):
        return
    missing = f"label file, such as {next(label_places(images[0]))}"
    if len(images) == len(entries):
        faults.append(f"{listing.origin}: no image has a {missing}. Put them there, or in a labels/ tree.")
    else:
        remark(f"{listing.origin}: {len(images)} of {len(entries)} images have no {missing}. They count as empty.")


def _three_paths(line: str) -> list[str]:
    words = line.split("\t") if "\t" in line else re.findall(r""""[^"]*"|'[^']*'|\S+""", line)
    if len(words := [unquote(word.strip()) for word in words if word.strip()]) != 3:
        raise ValueError("expected three paths: first image, second image, flow. Quote any that has spaces.")
    return words


def _inspect(entry: _Entry, needs: Needs, decode: bool) -> Finding | list[str]:
    size, boxes, problems = 0, NO_BOXES, []
    try:
        if decode and needs.task == "flow":
            size = sum(array.nbytes for array in read_pair(entry.files, needs.channels))
        elif decode:
            size = read_image(Path(entry.files[0]), needs.channels).nbytes
    except DarknetError as error:
        problems.append(str(error))
    try:
        if needs.task == "detect" and entry.files[1:]:
            boxes = read_boxes(Path(entry.files[1]), needs.classes)
    except DarknetError as error:
        problems.append(str(error))
    return problems or Finding(size, boxes)


def _inspect_all(
    listing: Listing, entries: list[_Entry], needs: Needs, decode: bool, faults: list[str]
) -> list[Finding]:
    key = "survey_" + storage.digest(os.path.abspath(listing.origin), needs, __version__)
    known = _recall(key)
    new = [e for e in entries if e.stamp not in known or (decode and not known[e.stamp].decoded_bytes)]
    chunks = [new[at : at + CHUNK] for at in range(0, len(new), CHUNK)]
    results = prefetched(lambda chunk: [_inspect(e, needs, decode) for e in chunk], chunks, 64, thread_count())
    with tqdm(
        desc=f"Checking {listing.origin.name}", total=len(new), unit="image", leave=False, disable=None, delay=0.5
    ) as bar:
        for chunk, found in zip(chunks, results, strict=True):
            bar.update(len(chunk))
            for entry, result in zip(chunk, found, strict=True):
                if isinstance(result, Finding):
                    known[entry.stamp] = result
                else:
                    faults += [f"{problem} (listed at {listing.place(entry.line)})" for problem in result]
    if new:
        _remember(key, {entry.stamp: known[entry.stamp] for entry in entries if entry.stamp in known})
    return [known.get(entry.stamp) or Finding(0, NO_BOXES) for entry in entries]


def _recall(key: str) -> dict[int, Finding]:
    if not (content := storage.recall(key)):
        return {}
    saved = np.load(io.BytesIO(content))
    boxes = saved["boxes"]
    return {stamp: Finding(size, boxes[end - count : end]) for stamp, size, count, end in saved["table"].tolist()}


def _remember(key: str, known: dict[int, Finding]) -> None:
    table = np.array([(stamp, f.decoded_bytes, len(f.boxes)) for stamp, f in known.items()], np.int64).reshape(-1, 3)
    boxes = np.concatenate([NO_BOXES, *(finding.boxes for finding in known.values())])
    np.savez(content := io.BytesIO(), table=np.column_stack([table, table[:, 2].cumsum()]), boxes=boxes)
    storage.remember(key, content.getvalue())
