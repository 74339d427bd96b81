"""Brings a project's images, labels and lists into line with its sources. What a user edited there is kept."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from darknet_py.formats.labels import boxes_text
from darknet_py.formats.text import read_lines, unquote
from darknet_py.projects.account import Account, Tally
from darknet_py.projects.gathering import Item
from darknet_py.projects.manifest import Entry, Manifest
from darknet_py.projects.sources.records import SPLIT_WORDS
from darknet_py.projects.splitting import choose_sides
from darknet_py.support import storage
from darknet_py.support.progress import with_bar

SIDES = ("train", "valid", "test")
JOURNAL = ".unrecorded-labels"


def class_folders(names: Sequence[str]) -> list[str]:
    """Each class's name, as far as every file system can hold it and tell it from the others."""
    folders, taken = [], set(SPLIT_WORDS)
    for index, name in enumerate(names):
        folder = re.sub(r'[\\/:*?"<>|]', "_", name[:60]).strip(". ")
        folders.append(f"{folder}_{index}" if not folder or folder.casefold() in taken else folder)
        taken.add(folders[-1].casefold())
    return folders


def _link_name(number: int, image: str) -> str:
    """One in which the original Darknet finds nothing to replace but the suffix."""
    stem, suffix = os.path.splitext(os.path.basename(image))
    stem = re.sub(r"[^\w-]", "_", stem[:60]).replace("raw", "Raw").replace("JPEGImages", "JPEGimages")
    return f"{number:06d}-{stem}{'.jpg' if suffix.lower() in ('.jpeg', '.jpe', '.jfif') else suffix.lower()}"


def link_image(image: str, link: str) -> None:
    """A hard link survives any move. It cannot cross file systems, and Windows grants few symbolic ones."""
    with suppress(FileNotFoundError):
        os.unlink(link)
    for make in (os.link, os.symlink):
        with suppress(OSError):
            return make(os.path.realpath(image), link)
    shutil.copyfile(image, link)
    return None


def read_lists(folder: Path) -> dict[str, list[str]]:
    files = {side: folder / f"{side}.txt" for side in SIDES}
    return {
        side: [unquote(line) for _, line in read_lines(file)] if file.exists() else [] for side, file in files.items()
    }


class Filler:
    def __init__(self, folder: Path, manifest: Manifest, entries: list[Entry], classes: Mapping[str, int]) -> None:
        """`classes` gives the number of each name that the sources use."""
        self._folder, self._manifest, self.entries, self._classes = folder, manifest, entries, classes
        self._class_folders = class_folders(manifest.names)
        self._lists = read_lists(folder)
        self._renamed, self._added = dict[str, str](), list[Entry]()  # lines of the lists; "" removes one
        self._made_folders, self._is_new = set[str](), not entries
        self.changes = Tally()
        # Labels that an update wrote before it was stopped. The entries do not know them, but they are no user's edit.
        self._unrecorded = set((folder / JOURNAL).read_text().split()) if (folder / JOURNAL).exists() else set()
        listed = {line: side for side in reversed(SIDES) for line in self._lists[side]}
        for entry in entries:  # the user may have moved it to another list
            entry.side = listed.get(entry.file, entry.side)

    def fill(self, items: Sequence[Item], earlier: Mapping[str, str], account: Account) -> list[str]:
        """`earlier` has sides from elsewhere, by digest. Returns each item's side."""
        keys = self._keys(items)
        matched = self._match(items, keys)
        ever = sorted(self.entries, key=lambda entry: entry.side == "train")
        earlier = {**earlier, **{entry.picture.digest: entry.side for entry in ever}}
        sides = choose_sides(items, [entry.side if entry else "" for entry in matched], earlier, account)
        kept = set(map(id, matched))
        for gone in [entry for entry in self.entries if entry.present and id(entry) not in kept]:
            self._remove(gone)
        for item, key, entry, side in with_bar(zip(items, keys, matched, sides, strict=True), len(items), "Linking"):
            self._update(entry or self._new_entry(item, side), item, key)
            account.images_used[side] += 1
            account.boxes_used += len(item.boxes)
        self._write_lists()
        return sides

    def _keys(self, items: Sequence[Item]) -> list[str]:
        bases, ways = [source.base for source in self._manifest.sources], dict[tuple[int, str], str]()
        for item in items:
            if (place := (item.source, os.path.dirname(item.image))) not in ways:
                ways[place] = storage.path_from(Path(bases[item.source]), Path(os.path.abspath(place[1])))
        return [f"{ways[item.source, os.path.dirname(item.image)]}/{os.path.basename(item.image)}" for item in items]

    def _match(self, items: Sequence[Item], keys: Sequence[str]) -> list[Entry | None]:
        """By path and bytes; else by bytes, since it was renamed; else by path, since it was retouched."""
        free, matched = {id(entry): entry for entry in self.entries}, list[Entry | None]([None] * len(items))
        for by_path, by_bytes in ((True, True), (False, True), (True, False)):
            waiting = defaultdict[object, list[Entry]](list)
            for entry in reversed(free.values()):
                waiting[by_path and (entry.source, entry.key), by_bytes and entry.picture.digest].append(entry)
            for index, (item, key) in enumerate(zip(items, keys, strict=True)) if waiting else ():
                own = waiting.get((by_path and (item.source, key), by_bytes and item.picture.digest))
                if own and not matched[index]:
                    matched[index] = free.pop(id(own.pop()))
        return matched

    def _new_entry(self, item: Item, side: str) -> Entry:
        name = _link_name(len(self.entries), item.image)
        self.entries.append(Entry(item.source, "", item.picture, side, f"images/{name}", present=False))
        return self.entries[-1]

    def _update(self, entry: Entry, item: Item, key: str) -> None:
        file, arrives = entry.file, not entry.present
        if self._manifest.by_class:
            file = f"images/{self._class_folders[self._classes[item.class_name]]}/{os.path.basename(file)}"
        link = os.path.join(self._folder, file)
        if arrives:
            self._added.append(entry)
            self.changes.add(f"images are new in {entry.side}", item.image)
        elif file != entry.file:
            self._renamed[entry.file] = file
            (self._folder / entry.file).unlink(missing_ok=True)
            self.changes.add("images have another class", item.image)
        elif item.picture.digest != entry.picture.digest:
            self.changes.add("images have changed", item.image)
        broken = not arrives and os.path.islink(link) and not os.path.exists(link)
        if arrives or broken or file != entry.file or item.picture.digest != entry.picture.digest:
            if (parent := os.path.dirname(link)) not in self._made_folders:
                os.makedirs(parent, exist_ok=True)
                self._made_folders.add(parent)
            link_image(item.image, link)
        entry.source, entry.key, entry.picture, entry.file, entry.present = item.source, key, item.picture, file, True
        if not self._manifest.by_class:
            self._update_labels(entry, item, arrives)

    def _update_labels(self, entry: Entry, item: Item, arrives: bool) -> None:
        rows = (
            (self._classes[name], (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0)
            for name, (x0, y0, x1, y1), _ in item.boxes
        )
        text, before = boxes_text(rows).encode(), entry.labels
        entry.labels = storage.digest(text)
        if entry.labels == before and not arrives and not self._unrecorded:
            return
        path = self._labels_of(entry)
        there = storage.digest(path.read_bytes()) if not self._is_new and path.exists() else None
        if there in (before, entry.labels) or f"{path.name}:{there}" in self._unrecorded or (arrives and there is None):
            if not self._is_new:
                with (self._folder / JOURNAL).open("a") as journal:
                    journal.write(f"{path.name}:{entry.labels}\n")
            if there is None:
                path.write_bytes(text)
            elif there != entry.labels:
                storage.write_atomically(path, [text])
            self.changes.add("label files have changed", item.origin, not arrives and there != entry.labels)
        elif entry.labels != before:
            self.changes.add(
                "label files have changed, but were edited in the project too: those edits are kept", str(path)
            )

    def _labels_of(self, entry: Entry) -> Path:
        return Path(self._folder, f"{os.path.splitext(entry.file)[0]}.txt")

    def _remove(self, entry: Entry) -> None:
        entry.present, self._renamed[entry.file], labels = False, "", self._labels_of(entry)
        (self._folder / entry.file).unlink(missing_ok=True)
        if labels.exists() and storage.digest(labels.read_bytes()) == entry.labels:  # an edited one stays
            labels.unlink()
        self.changes.add("images are gone", entry.key.removeprefix("./"))

    def _write_lists(self) -> None:
        listed = {line for lines in self._lists.values() for line in lines}
        for side, before in self._lists.items():
            lines = list(filter(None, (self._renamed.get(line, line) for line in before)))
            lines += [entry.file for entry in self._added if entry.side == side and entry.file not in listed]
            if lines != before:
                storage.write_atomically(self._folder / f"{side}.txt", [f"{line}\n".encode() for line in lines])
