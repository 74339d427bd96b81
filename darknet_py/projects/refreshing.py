"""Keeps a project up with its sources. If nothing has changed, that takes one look at each file's times."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from darknet_py.datasets.source import data_file_of
from darknet_py.formats.data import DataFile, names_text, read_names
from darknet_py.formats.paths import PROJECT_FILE, is_project
from darknet_py.projects.account import Account
from darknet_py.projects.contact_sheet import draw_sheet
from darknet_py.projects.filling import JOURNAL, Filler, class_folders
from darknet_py.projects.gathering import gather
from darknet_py.projects.manifest import Manifest, Origin, read_entries, read_manifest, save_entries
from darknet_py.projects.sources.discovery import read_source
from darknet_py.projects.sources.records import Choices, Reading, split_named_in
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import unwritable
from darknet_py.support.quoting import command_line


class NewClassesError(DarknetError):
    """The sources have classes that the project's network cannot learn."""


def read_sources(manifest: Manifest, paths: Sequence[Path], choices: Choices) -> list[list[Reading]]:
    """Also notes in the manifest what to watch."""
    sources = []
    for origin, path in zip(manifest.sources, paths, strict=True):
        began, working = time.time_ns(), os.path.normpath(os.path.join(origin.base, origin.working_directory))
        readings = read_source(path, "" if working == os.getcwd() else working, manifest.by_class, choices)
        origin.watch(readings, began)
        if len(paths) > 1 and (split := split_named_in(Path(origin.absolute).stem)):  # as in --data train --data valid
            for record in (record for reading in readings for record in reading.records):
                record.split = record.split or split
        sources.append(readings)
    return sources


def remember(folder: Path, final: Path, manifest: Manifest, filler: Filler) -> None:
    """Writes into `folder`, which will be called `final`."""
    for index, origin in enumerate(manifest.sources):
        keys = [entry.key for entry in filler.entries if entry.source == index and entry.present]
        origin.path, origin.examples = storage.path_from(final, Path(origin.absolute)), keys[:: len(keys) // 5 + 1]
    save_entries(folder, filler.entries)
    manifest.save(folder)
    (folder / JOURNAL).unlink(missing_ok=True)


def _find(folder: Path, origin: Origin) -> Origin | None:
    """The project may have been moved or copied, with its source or without."""
    beside = os.path.normpath(folder.resolve() / origin.path)
    places = [
        replace(origin, absolute=place) for place in dict.fromkeys([beside, origin.absolute]) if os.path.exists(place)
    ]
    familiar = (own for own in places if any(os.path.exists(os.path.join(own.base, key)) for key in origin.examples))
    return next(familiar, None) or next((own for own in places if own.absolute == origin.absolute), None)


def refresh(data: Path | None, for_training: bool) -> None:
    """Does nothing unless `data` is a project, or a .data file in one."""
    if data is None or not is_project(folder := data_file_of(data).parent):
        return
    manifest = read_manifest(folder)
    found = [_find(folder, origin) for origin in manifest.sources]
    if lost := [origin.absolute for origin, now in zip(manifest.sources, found, strict=True) if not now]:
        remedy = f"If it has moved, mend `path` in {PROJECT_FILE}."
        remark(f"The source {lost[0]} is not there, so {folder} is used as it is. {remedy}")
        return
    sources = [origin for origin in found if origin]
    if sources == manifest.sources and all(
        origin.stamp is not None and origin.stamp == origin.stamp_now() for origin in sources
    ):
        return
    if unwritable(folder):
        remark(f"{folder} cannot be written, so it is used as it is, though its source may have changed.")
        return
    try:
        with FileLock(folder / ".refresh.lock"):
            _update(folder, replace(manifest, sources=sources))
    except NewClassesError as error:
        if for_training:
            raise
        remark(f"{error} Until then the project is used as it was.")


def _update(folder: Path, manifest: Manifest) -> None:
    entries, account, bases = read_entries(folder), Account(), [origin.base for origin in manifest.sources]
    known = {os.path.normpath(os.path.join(bases[e.source], e.key)): e for e in entries if e.source < len(bases)}
    choices = replace(manifest.choices, skip_missing=True)
    sources = read_sources(manifest, [Path(origin.absolute) for origin in manifest.sources], choices)
    # A picture that is added without labels has most likely not been labelled yet.
    backgrounds = {path for path, entry in known.items() if entry.present and entry.labels == storage.digest(b"")}
    items, _ = gather(sources, choices, account, {path: entry.picture for path, entry in known.items()}, backgrounds)
    if not items:
        raise DarknetError(f"{manifest.sources[0].absolute}: none of its labelled images is left. Put them back.")

    data = DataFile(folder / "net.data")
    shown = read_names(data.file("names") or folder / "net.names", len(manifest.names))
    manifest.names += shown[len(manifest.names) :]
    classes = {name: index for names in (shown, manifest.names) for index, name in enumerate(names)}
    used = dict.fromkeys(
        name for item in items for name in (item.class_name, *(box.name for box in item.boxes)) if name
    )
    if unknown := [name for name in used if name not in classes]:
        raise NewClassesError(_about_new_classes(folder, manifest, unknown))

    filler = Filler(folder, manifest, entries, classes)
    sides = filler.fill(items, {}, account)
    if manifest.by_class:
        storage.write_atomically(folder / "net.labels", [labels_text(manifest.names)])
    if "valid" in sides and "valid" not in data and any("in valid" in change for change in filler.changes.counts):
        storage.write_atomically(data.path, [data.path.read_bytes(), b"\nvalid = valid.txt\n"])
    if filler.changes.counts:
        draw_sheet(folder, items, sides, classes)
    remember(folder, folder, manifest, filler)
    changed = [f"In the source, {line}." for line in filler.changes.lines()]
    notes = [f"{line}." for line in account.notes.lines()] if changed else []
    if lines := changed + [f"Left out: {line}" for line in account.left_out_lines()] + notes:
        remark("\n  ".join([f"{folder} is up to date with its source:", *lines]))


def labels_text(names: Sequence[str]) -> bytes:
    """Darknet looks for each label anywhere in a path. Between slashes, it finds only the class's folder."""
    return names_text(f"/{name}/" for name in class_folders(names))


def _about_new_classes(folder: Path, manifest: Manifest, unknown: list[str]) -> str:
    trained = [path for tag in ("best", "final", "last") if (path := folder / f"backup/net_{tag}.weights").exists()]
    weights = [*trained, *folder.glob("start.weights")][:1]
    words = [
        "darknet-py",
        "new",
        f"{folder.resolve()}-2",
        "--like",
        folder / "net.cfg",
        *(["--weights", *weights] * len(weights)),
    ]
    words += [word for origin in manifest.sources for word in ("--data", origin.absolute)]
    return (
        f"The source of {folder} has classes that its network lacks: {', '.join(unknown[:8])}. If one is a new name "
        f"for an old class, write it in {folder / 'net.names'}. To add them, and keep what has been learned and the "
        f"split, run: {command_line(words)}"
    )
