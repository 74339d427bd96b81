"""Finds the images that a label file names, which is seldom by the paths that they now have."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from darknet_py.projects.sources.records import MISSING, Record, split_named_in
from darknet_py.support.errors import DarknetError


def _parts(path: str) -> list[str]:
    plain = unicodedata.normalize("NFC", path).casefold()
    return [part for part in re.split(r"[/\\]", plain) if part not in ("", ".", "..")]


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    """How many parts they start with alike."""
    return next((index for index, (p, q) in enumerate(zip(a, b, strict=False)) if p != q), min(len(a), len(b)))


class ImageFinder:
    def __init__(self, images: Sequence[str], root: str) -> None:
        self._root = root
        self._images = {os.path.abspath(image): image for image in images}
        self._parts = {image: self.parts_of(image) for image in images}
        self._by_stem = defaultdict[str, list[str]](list)
        self._splits = {self.split_of(os.path.join(folder, "image")) for folder in set(map(os.path.dirname, images))}
        for image, parts in self._parts.items():
            if not {"segmentationclass", "segmentationobject"} & set(parts):  # VOC's masks
                self._by_stem[os.path.splitext(parts[-1])[0]].append(image)

    def parts_of(self, path: str) -> list[str]:
        """From the root."""
        return _parts(path.removeprefix(self._root))

    def has_stem(self, stem: str) -> bool:
        return "/".join(_parts(stem)) in self._by_stem

    def split_of(self, path: str) -> str:
        return split_named_in(*self.parts_of(path)[:-1])

    def place(self, records: Sequence[Record]) -> None:
        """Turns each record's image from a name into a path, or marks it missing. They are from one file or folder."""
        given = [_parts(record.image) or [""] for record in records]
        found = [self._match(record, parts) for record, parts in zip(records, given, strict=True)]
        # A bare name must not fall to a namesake further from the labels than its companions are.
        nearness = [
            _shared(self._parts[x], self.parts_of(r.origin)[:-1]) if x else 0
            for x, r in zip(found, records, strict=True)
        ]
        nearest = max(nearness, default=0)
        found = [
            x if len(parts) > 1 or near == nearest else ""
            for x, parts, near in zip(found, given, nearness, strict=True)
        ]
        # Folders may have been renamed since, but two of them cannot have become one.
        owners = {os.path.dirname(x): parts[:-1] for x, parts in zip(found, given, strict=True) if x}
        for record, parts, image in zip(records, given, found, strict=True):
            if not image and len(parts) > 1 and (other := self._best(record, parts, self._namesakes(record, parts))):
                image = other if owners.setdefault(os.path.dirname(other), parts[:-1]) == parts[:-1] else ""
            if image:
                record.image, record.split = image, record.split or self.split_of(image)
            else:
                record.left_out = MISSING

    def _namesakes(self, record: Record, given: list[str]) -> list[str]:
        """Those with its suffix if there are any, and none in the folder of another split."""
        stems = self._by_stem.get(os.path.splitext(given[-1])[0]) or self._by_stem.get(given[-1], [])
        if record.split and any(self.split_of(image) not in ("", record.split) for image in stems):
            stems = [image for image in stems if self.split_of(image) in ("", record.split)] or (
                [] if record.split in self._splits else stems  # unless the split has no folder of its own
            )
        return [image for image in stems if self._parts[image][-1] == given[-1]] or stems

    def _match(self, record: Record, given: list[str]) -> str:
        beside = os.path.abspath(os.path.join(os.path.dirname(record.origin), record.image.replace("\\", "/")))
        if image := self._images.get(beside):
            return image

        def ends_alike(image: str) -> bool:
            folders = self._parts[image][-2::-1]
            return _shared(folders, given[-2::-1]) == min(len(folders), len(given) - 1)

        return self._best(record, given, list(filter(ends_alike, self._namesakes(record, given))))

    def _best(self, record: Record, given: list[str], candidates: list[str]) -> str:
        if len(candidates) < 2:
            return "".join(candidates)
        labels = self.parts_of(record.origin)
        label_words = {*labels[:-1], os.path.splitext(labels[-1])[0]}

        def likeness(image: str) -> tuple[int, ...]:
            folders = self._parts[image][:-1]
            return (
                _shared(folders[::-1], given[-2::-1]),
                _shared(folders, labels[:-1]),
                "jpegimages" in folders,
                self.split_of(image) == record.split,
                len(label_words & set(folders)),
                -len(set(folders) - label_words),
            )

        first, second, *_ = sorted(candidates, key=likeness, reverse=True)
        if likeness(first) == likeness(second):
            raise DarknetError(
                f"{record.origin}: its image {record.image} could be {first} or {second}. "
                "Give --data a folder that holds only the right one, with the labels."
            )
        return first
