"""The one place where records from any reader are checked against the real images, and merged."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.formats.data import class_name
from darknet_py.formats.images import Header, read_header, read_image, upright_points
from darknet_py.formats.text import read_bytes
from darknet_py.projects.account import Account
from darknet_py.projects.frames import Frame, frames_of
from darknet_py.projects.sources.records import MISSING, SIDE_PRECEDENCE, UNNAMED, Box, Choices, Reading, Record
from darknet_py.support.errors import DarknetError, raise_all
from darknet_py.support.progress import with_bar
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import prefetched

_BACKGROUND_FOLDER = re.compile(r"(?<![a-z])(backgrounds?|negatives?|neg|bg|empty)(?![a-z])", re.IGNORECASE)
CHUNK = 64  # images that a thread takes at a time


class Picture(NamedTuple):
    """What an image file is."""

    stamp: tuple[int, int]  # its size and time, while which the rest holds
    digest: str  # of its bytes
    header: Header


@dataclass
class Item:
    """An image that a project uses."""

    image: str
    picture: Picture
    source: int
    origin: str
    boxes: list[Box]  # with left, top, right and bottom in fractions of the upright image
    class_name: str
    split: str  # as the source says, or ""
    split_from: str


class Gathered(NamedTuple):
    items: list[Item]
    names: list[str]


def picture_of(image: str, known: Picture | None = None) -> Picture:
    status = os.stat(image)
    if known and known.stamp == (status.st_size, status.st_mtime_ns):
        return known
    if not (header := read_header(content := read_bytes(Path(image)))):
        height, width = read_image(Path(image)).shape[:2]  # which says what is wrong, unless only OpenCV reads it
        header = Header(width, height, 1)
    return Picture((status.st_size, status.st_mtime_ns), hashlib.sha256(content).hexdigest()[:24], header)


def _pictures(images: list[str], known: Mapping[str, Picture]) -> dict[str, Picture]:
    def look(image: str) -> Picture | str:
        try:
            return picture_of(image, known.get(os.path.abspath(image)))
        except DarknetError as error:
            return str(error)

    chunks = batched(images, CHUNK)
    results = chain.from_iterable(prefetched(lambda chunk: list(map(look, chunk)), chunks, 16, thread_count()))
    found = dict(zip(images, with_bar(results, len(images), "Reading images"), strict=True))
    raise_all([fault for fault in found.values() if isinstance(fault, str)])
    return {image: picture for image, picture in found.items() if isinstance(picture, Picture)}


def _judge_unlabelled(reading: Reading, choice: str, backgrounds: set[str] | None, account: Account) -> None:
    """An image without labels is either a background or not labelled yet. Only the first may be trained on."""
    records = [record for record in reading.records if not record.left_out]

    def group(record: Record) -> str:
        return record.split if reading.lists_all else os.path.dirname(record.image)

    labelled, present = Counter(group(r) for r in records if r.origin), Counter(map(group, records))
    by_yolo_rule = not any(record.in_pixels for record in records)  # by which no file means no objects
    for record in (record for record in records if not record.origin):
        among_labelled = labelled[group(record)] >= (1 if reading.lists_all else present[group(record)] / 2)
        usual = (
            by_yolo_rule and among_labelled and (backgrounds is None or os.path.abspath(record.image) in backgrounds)
        )
        usual = usual or bool(_BACKGROUND_FOLDER.search(os.path.basename(os.path.dirname(record.image))))
        if choice == "background" or (usual and not choice):
            account.notes.add(
                "images have no labels, and count as empty; --unlabelled skip leaves them out", record.image
            )
        else:
            record.left_out = "have no labels: an empty label file, or --unlabelled background, makes one a background"


def _fractions(record: Record, frame: Frame, account: Account) -> tuple[list[Box], int]:
    """Its boxes as an Item holds them, and how many of them lay mostly outside the image."""
    boxes, outside = [], 0
    for box in record.boxes:
        if box.left_out:
            account.boxes_left_out.add(box.left_out, record.origin)
            continue
        if not (name := box.name if box.name == UNNAMED else class_name(box.name)):
            raise DarknetError(f"{record.origin}: a box has a class without a name. Name the class, and export again.")
        x0, y0, x1, y1 = (value / frame.size[index % 2] for index, value in enumerate(box.corners))
        if x0 > x1 or y0 > y1:
            account.notes.add("boxes had their corners swapped, and are put right", record.origin)
        if frame.orientation > 1:
            x0, y0, x1, y1 = upright_points(np.array([[x0, y0], [x1, y1]]), frame.orientation).ravel().tolist()
        left, top, right, bottom = max(min(x0, x1), 0), max(min(y0, y1), 0), min(max(x0, x1), 1), min(max(y0, y1), 1)
        area, inside = abs((x1 - x0) * (y1 - y0)), max(right - left, 0) * max(bottom - top, 0)
        outside += inside < area / 2
        if min(right - left, bottom - top) < 1e-6:
            account.boxes_left_out.add("lie outside their image" if area else "have no area", record.origin)
            continue
        if inside < 0.95 * area:
            account.notes.add("boxes reach outside their image, and are cut to it", record.origin)
        boxes.append(Box(name, (left, top, right, bottom)))
    return boxes, outside


def _items(
    reading: Reading, source: int, pictures: Mapping[str, Picture], choices: Choices, account: Account
) -> list[Item]:
    seen = [(record, pictures[record.image].header) for record in reading.records if not record.left_out]
    items, astray, total = [], Counter[str](), sum(len(record.boxes) for record, _ in seen)
    for (record, _), frame in zip(seen, frames_of(seen, choices, account.notes), strict=True):
        boxes, astray[record.image] = _fractions(record, frame, account)
        picture, name = pictures[record.image], class_name(record.class_name)
        items.append(
            Item(
                image=record.image,
                picture=picture,
                source=source,
                origin=record.origin,
                boxes=boxes,
                class_name=name,
                split=record.split,
                split_from=reading.split_from,
            )
        )
    if astray.total() > max(2, total / 4):
        [(worst, _)] = astray.most_common(1)
        raise DarknetError(
            f"{astray.total()} of the {total} boxes lie mostly outside their images, such as {worst}. "
            f"These are not {reading.kind} of these images: check that they have the right corners, sizes and units."
        )
    return items


def _same_box(a: Box, b: Box, header: Header) -> bool:
    sides = header.upright_size * 2  # formats count pixels from 0 or from 1, and round
    return all(abs(p - q) * side <= 1.6 for p, q, side in zip(a.corners, b.corners, sides, strict=True))


def _repeats(item: Item, other: Item) -> bool:
    rest = list(item.boxes)
    for box in other.boxes:
        alike = (own for own in rest if box.name in (own.name, UNNAMED) and _same_box(own, box, item.picture.header))
        if not (twin := next(alike, None)):
            return False
        rest.remove(twin)
    return not rest


def _merged(item: Item, other: Item, account: Account) -> Item:
    """Two records of one image. If it is named for two splits, it trains."""
    strongest = max(item, other, key=lambda own: SIDE_PRECEDENCE.index(own.split))
    merged = replace(item, split=strongest.split, split_from=strongest.split_from)
    if item.class_name == other.class_name and _repeats(item, other):
        account.boxes_left_out.add("repeat the boxes of another file or list", other.origin, len(other.boxes))
        return merged
    if (
        item.class_name == other.class_name
        and not (item.boxes and other.boxes)
        and all(b.name != UNNAMED for b in other.boxes)
    ):
        return item if item.boxes else other  # some tools list every image in the file of every split
    classes, others = ({box.name for box in own.boxes} for own in (item, other))
    coincide = any(_same_box(a, b, item.picture.header) for a in item.boxes for b in other.boxes)
    one_kind = Path(item.origin).suffix == Path(other.origin).suffix
    if classes & others or coincide or not one_kind or item.class_name != other.class_name:
        raise DarknetError(
            f"{item.origin} and {other.origin} give {item.image} different labels. Choose one kind with --format, "
            "give --data the one file to use, or remove the other."
        )
    account.notes.add("images have their classes in two label files, and get both", other.origin)
    return replace(merged, boxes=item.boxes + other.boxes)


def gather(
    sources: Sequence[Sequence[Reading]],
    choices: Choices,
    account: Account,
    known: Mapping[str, Picture] | None = None,
    backgrounds: set[str] | None = None,
) -> Gathered:
    """`known` has the pictures of an earlier look, by absolute path. `backgrounds` are the only ones to assume so."""
    readings = [(index, reading) for index, own in enumerate(sources) for reading in own]
    if any(reading.numbered for _, reading in readings) and not all(reading.numbered for _, reading in readings):
        raise DarknetError("One source has no class names, so its classes cannot be matched. Give them with --names.")
    for _, reading in readings:
        _judge_unlabelled(reading, choices.unlabelled, backgrounds, account)
        for what, files in (
            ("label files have no image", reading.stray_labels),
            ("files are no images that can be read", reading.strange_files),
        ):
            account.notes.add(what, "".join(files[:1]), len(files))
    records = [record for _, reading in readings for record in reading.records]
    if not choices.skip_missing:
        remedy = "Put it there, or give --skip-missing."
        raise_all([f"{r.origin}: its image {r.image} is not there. {remedy}" for r in records if r.left_out == MISSING])
    pictures = _pictures(list(dict.fromkeys(record.image for record in records if not record.left_out)), known or {})

    # Fractions are of the upright image. --exif is about them only where it can be about nothing else.
    plain = replace(choices, exif="") if any(record.in_pixels for record in records) else choices
    items: dict[str, Item] = {}
    for index, reading in readings:
        in_pixels = any(record.in_pixels for record in reading.records)
        for item in _items(reading, index, pictures, choices if in_pixels else plain, account):
            key = os.path.abspath(item.image)
            items[key] = _merged(items[key], item, account) if key in items else item
    _count(records, items, account)
    used = (name for item in items.values() for name in (item.class_name, *(box.name for box in item.boxes)))
    declared = (class_name(name) for _, reading in readings for name in reading.names)
    names = list(filter(None, dict.fromkeys(chain(declared, used))))
    _note_look_alikes(names, account)
    return Gathered(list(items.values()), names)


def _count(records: Sequence[Record], items: Mapping[str, Item], account: Account) -> None:
    found = set[str]()
    for record in records:
        key = f"{record.origin}/{record.image}" if record.left_out == MISSING else os.path.abspath(record.image)
        if record.left_out and key not in items and key not in found:
            account.images_left_out.add(record.left_out, record.image)
        found.add(key)
        account.boxes_found += len(record.boxes)
        account.boxes_left_out.add(
            "are on images that are left out", record.origin, len(record.boxes) * bool(record.left_out)
        )
    account.images_found = len(found)


def _note_look_alikes(names: Sequence[str], account: Account) -> None:
    spellings = defaultdict[str, list[str]](list)
    for name in names:
        spellings[name.casefold()].append(name)
    for alike in (own for own in spellings.values() if own[1:]):
        account.notes.add("classes differ only in case, and stay apart", " and ".join(alike), len(alike))
