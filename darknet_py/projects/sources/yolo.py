"""Images with YOLO label files, and the names that their numbers stand for."""

import filecmp
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from darknet_py.formats.data import class_name, read_names
from darknet_py.formats.labels import RowJudge, find_labels, label_places, read_boxes
from darknet_py.formats.paths import Locator
from darknet_py.formats.text import read_lines
from darknet_py.layers.heads import MOST_CLASSES
from darknet_py.projects.sources.records import MISSING, Box, Choices, Reading, Record
from darknet_py.support.errors import DarknetError, collecting, raise_all
from darknet_py.support.progress import with_bar

NamesFor = Callable[[Record], Sequence[str]]
_LABEL_FOLDERS = {"labels", "label", "annotations", "annotation", "yolo"}
_IMAGE_FOLDERS = {"images", "image", "img", "imgs", "photos", "pictures", "jpegimages"}


class MovedLocator(Locator):
    """For lists that were written somewhere else: it also tries the ends of a path, from the list's folder."""

    def places(self, name: str) -> Iterator[str]:
        yield from super().places(name)
        parts = name.replace("\\", "/").split("/")
        if parts[0] == "data":  # CVAT's, for Darknet's own folder
            yield self.folder + "/".join(parts[1:])
        yield from (self.folder + "/".join(parts[start:]) for start in range(1, len(parts) - 1))


def listed_records(entries: Iterable[tuple[int, str]], locator: Locator, origin: Path, split: str) -> list[Record]:
    records = []
    for line, name in entries:
        if os.path.isfile(image := locator(name)):
            records.append(Record(image, find_labels(image) or "", split=split))
        else:
            records.append(Record(name, f"{origin}:{line}", left_out=MISSING))
    return records


def read_labels(reading: Reading, names_for: NamesFor, rows: str) -> Reading:
    """Gives each record its boxes, and the reading its names."""
    labelled = [record for record in reading.records if record.origin and not record.left_out]
    judge, faults, lists, highest = RowJudge([record.origin for record in labelled], rows), list[str](), {}, -1
    for record in with_bar(labelled, len(labelled), "Reading labels"):
        names = names_for(record)
        lists[id(names)] = names
        with collecting(faults):
            _require_one_file(record)
            for label, x, y, w, h in read_boxes(Path(record.origin), len(names) or MOST_CLASSES, judge).tolist():
                record.boxes.append(
                    Box(names[int(label)] if names else str(int(label)), (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
                )
                highest = highest if names else max(highest, int(label))
    raise_all(faults)
    reading.numbered = not any(lists.values())
    reading.names = [name for names in lists.values() for name in names] + [str(k) for k in range(highest + 1)]
    return reading


def _require_one_file(record: Record) -> None:
    for other in (place for place in label_places(record.image) if place != record.origin and os.path.isfile(place)):
        if not filecmp.cmp(record.origin, other, shallow=False):
            raise DarknetError(f"{record.origin} and {other} give {record.image} different labels. Remove one.")


def require_same_order(reading: Reading, names: Sequence[str], named_in: Path) -> None:
    """A names file beside the labels was left by the tool that wrote them, which may have counted differently."""
    places = {name: index for index, name in enumerate(names)}
    for folder in sorted({os.path.dirname(r.origin) or "." for r in reading.records if r.origin and not r.left_out}):
        for file in (
            os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.lower() == "classes.txt"
        ):
            if any(places.get(name, index) != index for index, name in enumerate(read_names(Path(file)))):
                raise DarknetError(
                    f"{file} and {named_in} have the classes in different orders, so the labels beside the first may "
                    f"be misread. If {named_in.name} is right for all of them, remove {file}."
                )


def _is_names_file(name: str) -> bool:
    return name.lower().endswith(".names") or name.lower() in ("classes.txt", "_darknet.labels", "labels.txt")


def _names_in(file: str) -> tuple[str, ...]:
    """A blank line between names would shift the numbers, so it is refused, unless every line is followed by one."""
    lines = [line for line, _ in read_lines(Path(file), 64 << 20)]
    if len({later - line for line, later in itertools.pairwise(lines)}) > 1:
        raise DarknetError(f"{file}: a blank line between names may or may not be a class. Name it, or remove it.")
    return tuple(read_names(Path(file)))


class NearestNames:
    """LabelImg writes a classes.txt in each folder, in the order that its classes were first used there."""

    def __init__(self, root: str, files: Iterable[str]) -> None:
        self._root, self._under_root = (
            os.path.abspath(root),
            [file for file in files if _is_names_file(os.path.basename(file))],
        )
        self.used = list[str]()
        self._of_folders = functools.cache(self._search)

    def __call__(self, record: Record) -> Sequence[str]:
        return self._of_folders(os.path.dirname(record.origin), os.path.dirname(record.image))

    def _search(self, *folders: str) -> Sequence[str]:
        for start in (Path(os.path.abspath(folder)) for folder in folders):
            for folder in (start, *start.parents):
                if own := [str(folder / name) for name in sorted(os.listdir(folder)) if _is_names_file(name)]:
                    return self._agreed(own)
                if Path(self._root).is_relative_to(folder):
                    break
        return self._agreed(self._under_root)

    def _agreed(self, files: list[str]) -> Sequence[str]:
        self.used += files
        lists = sorted(((_names_in(file), file) for file in files), key=lambda own: -len(own[0]))
        if other := next((file for names, file in lists if names != lists[0][0][: len(names)]), None):
            raise DarknetError(f"{lists[0][1]} and {other} name different classes. Give the right one with --names.")
        return lists[0][0] if lists else ()


def _in_label_folder(root: str, file: str) -> bool:
    return not _LABEL_FOLDERS.isdisjoint(file.removeprefix(root).lower().split(os.sep)[:-1])


def _outside_kind_folders(root: str, file: str) -> tuple[str, ...]:
    """What images/a/1.jpg has in common with Annotations/a/1.txt, where LabelImg may have been told to save."""
    *folders, stem = os.path.splitext(file.removeprefix(root))[0].split(os.sep)
    return (*(name for name in folders if name.lower() not in _LABEL_FOLDERS | _IMAGE_FOLDERS), stem)


def read_folder(
    root: str, images: Sequence[str], files: Sequence[str], choices: Choices, split_of: Callable[[str], str]
) -> Reading:
    elsewhere = {
        _outside_kind_folders(root, file): file
        for file in files
        if file.endswith(".txt") and _in_label_folder(root, file)
    }
    records = [
        Record(image, labels, split=split_of(image))
        for image in images
        if (labels := find_labels(image) or elsewhere.get(_outside_kind_folders(root, image)))
    ]
    nearest = NearestNames(root, files)
    given = [class_name(name) for name in choices.names]
    reading = read_labels(Reading("YOLO labels", [], records), (lambda _: given) if given else nearest, choices.rows)
    used = {os.path.abspath(record.origin) for record in records}
    folders = set(map(os.path.dirname, used))
    for file in (file for file in files if file.endswith(".txt") and os.path.abspath(file) not in used):
        if os.path.dirname(os.path.abspath(file)) in folders and _holds_boxes(file):
            reading.stray_labels.append(file)
    reading.files = nearest.used
    return reading


def _holds_boxes(file: str) -> bool:
    try:
        return len(read_boxes(Path(file), MOST_CLASSES)) > 0
    except DarknetError:
        return False
