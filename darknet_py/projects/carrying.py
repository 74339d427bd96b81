"""What a user did inside a project goes on into the next one that is made from its weights."""

import os
from collections.abc import Sequence
from pathlib import Path

from darknet_py.formats.data import read_names
from darknet_py.formats.labels import boxes_text, find_labels, read_boxes
from darknet_py.formats.paths import Locator
from darknet_py.projects.account import Tally
from darknet_py.projects.filling import class_folders, link_image, read_lists
from darknet_py.projects.manifest import Entry, Manifest, read_entries, read_manifest
from darknet_py.support import storage


class Predecessor:
    def __init__(self, folder: Path) -> None:
        self._folder, self._spelled = folder, read_manifest(folder).names
        self._shown = read_names(folder / "net.names", len(self._spelled))

    def renamed(self, names: Sequence[str]) -> list[str]:
        """The sources' names, as the user has renamed them."""
        shown = dict(zip(self._spelled, self._shown, strict=False))
        return [name if shown.get(name, name) in names else shown[name] for name in names]

    def carry_edits(self, folder: Path, manifest: Manifest, entries: Sequence[Entry], notes: Tally) -> None:
        """Labels that were edited, and lines that were taken out of the lists or added to them."""
        old, before = [entry for entry in read_entries(self._folder) if entry.present], read_lists(self._folder)
        by_digest, listed = {entry.picture.digest: entry for entry in old}, {x for own in before.values() for x in own}
        pairs = [(twin, entry) for entry in entries if (twin := by_digest.get(entry.picture.digest))]
        if not pairs:  # the weights are only the start of other work
            return
        lists, names, locate = read_lists(folder), self.renamed(manifest.names), Locator(self._folder / "net.data")
        dropped = {entry.file for twin, entry in pairs if twin.file not in listed}
        notes.add(
            f"images were taken out of the lists of {self._folder}, and stay out",
            min(dropped, default=""),
            len(dropped),
        )
        for twin, entry in pairs if not manifest.by_class else ():
            labels = find_labels(str(self._folder / twin.file))
            if labels and storage.digest(Path(labels).read_bytes()) != twin.labels:
                self._copy_labels(labels, folder / entry.file, names, notes)
                notes.add(f"label files were edited in {self._folder}, and keep those edits", labels)
        ours = {entry.file for entry in old}
        for side, lines in before.items():
            lists[side] = [line for line in lists[side] if line not in dropped]
            for index, image in enumerate(locate(line) for line in lines if line not in ours):
                if line := self._place_for(image, f"own-{side}-{index}-", manifest, names):
                    (folder / line).parent.mkdir(exist_ok=True)
                    link_image(image, str(folder / line))
                    if not manifest.by_class:
                        self._copy_labels(find_labels(image), folder / line, names, notes)
                    lists[side].append(line)
                notes.add(
                    f"images that were added to {self._folder} by hand {'come along' if line else 'cannot be placed'}",
                    image,
                )
            if lists[side]:
                (folder / f"{side}.txt").write_text("".join(f"{line}\n" for line in lists[side]), "utf-8")

    def _place_for(self, image: str, prefix: str, manifest: Manifest, names: list[str]) -> str:
        if not os.path.isfile(image):
            return ""
        if not manifest.by_class:
            return f"images/{prefix}{os.path.basename(image)}"
        name = dict(zip(class_folders(self._spelled), self._shown, strict=False)).get(Path(image).parent.name)
        return (
            f"images/{class_folders(manifest.names)[names.index(name)]}/{prefix}{Path(image).name}"
            if name in names
            else ""
        )

    def _copy_labels(self, labels: str | None, image: Path, names: list[str], notes: Tally) -> None:
        rows = read_boxes(Path(labels), len(self._shown)).tolist() if labels else []
        kept = [(names.index(name), *box) for k, *box in rows if (name := self._shown[int(k)]) in names]
        notes.add(
            "boxes of your own are of classes that the sources lack, and are left out",
            labels or "",
            len(rows) - len(kept),
        )
        image.with_suffix(".txt").write_text(boxes_text(kept))
