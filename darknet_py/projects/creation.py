"""Writes a project's folder."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from darknet_py.datasets.survey import survey
from darknet_py.engine.core import Engine
from darknet_py.formats.cfg import cfg_text
from darknet_py.formats.data import names_beside, names_text, read_names
from darknet_py.formats.paths import is_project
from darknet_py.projects import inheriting
from darknet_py.projects.account import Account
from darknet_py.projects.adapting import Start, make_network
from darknet_py.projects.carrying import Predecessor
from darknet_py.projects.contact_sheet import SHEET, draw_sheet
from darknet_py.projects.filling import SIDES, Filler
from darknet_py.projects.gathering import gather
from darknet_py.projects.manifest import Manifest, Origin
from darknet_py.projects.refreshing import labels_text, read_sources, remember
from darknet_py.projects.sources.records import Choices
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError
from darknet_py.tasks.flow.task import Flow
from darknet_py.tasks.table import task_for
from darknet_py.tasks.task import Task


def create_project(folder: Path, like: Start, data: Sequence[Path], choices: Choices) -> Account:
    """The folder appears whole, or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DarknetError(f"{folder} exists and is not an empty folder. Choose a new name.")
    if holder := next(
        (path for path in data if path.is_dir() and folder.resolve().is_relative_to(path.resolve())), None
    ):
        raise DarknetError(f"{folder} is inside {holder}, which must stay as it is. Choose a folder outside it.")
    if isinstance(like.task, Flow):
        raise DarknetError("`new` makes classifiers and detectors. An optical-flow cfg trains as it is, with --data.")
    like.task.require_pictures()
    covered = like.task.engine.load(like.weights, needed=0)
    earlier = like.weights and inheriting.project_of(like.weights)
    trained = _trained_names(like, earlier) if covered == len(like.task.model.layers) else []

    manifest, account = Manifest(list(map(_origin, data)), like.task.has_class_folders, [], choices), Account()
    sources = read_sources(manifest, data, choices)
    if (choices.names or choices.rows) and all(
        r.in_pixels for own in sources for x in own for r in x.records if r.origin
    ):
        raise DarknetError(f"--{'names' if choices.names else 'rows'} is for YOLO labels, and {data[0]} has none.")
    items, names = gather(sources, choices, account)
    predecessor = Predecessor(earlier) if earlier and is_project(earlier) else None
    manifest.names, account.names = names, predecessor.renamed(names) if predecessor else names
    account.sources = [
        f"{path} ({' and '.join(dict.fromkeys(r.kind for r in own))})" for path, own in zip(data, sources, strict=True)
    ]
    if manifest.by_class and len(names) < 2:
        raise DarknetError(f"{data[0]}: has only the class {''.join(names)}, and a classifier needs two or more.")
    if any(reading.numbered for own in sources for reading in own):
        account.outcome.append("No class names were found, so classes are numbered. Edit net.names to name them.")

    account.outcome += filter(None, [like.origin])
    classes = {name: index for index, name in enumerate(names)}
    with storage.new_folder(folder) as draft:
        filler = Filler(draft, manifest, [], classes)
        sides = filler.fill(items, inheriting.sides_in(earlier) if earlier else {}, account)
        training = [item for item, side in zip(items, sides, strict=True) if side == "train"]
        if not any(item.boxes or item.class_name for item in training):
            raise DarknetError("\n  ".join([f"{data[0]}: no training image has a label.", *account.left_out_lines()]))
        engine = make_network(
            like, covered, inheriting.known_classes(account.names, trained), training, classes, account
        )
        if predecessor:
            predecessor.carry_edits(draft, manifest, filler.entries, account.notes)
        _write_files(draft, engine, manifest, account.names, bool(like.weights))
        draw_sheet(draft, items, sides, classes)
        remember(draft, folder, manifest, filler)
    _read_through(task_for(engine), folder, account)
    s = engine.settings
    schedule = f"{s.schedule.max_batches} iterations of {s.batch} images at a rate of {s.schedule.learning_rate:g}"
    account.outcome.append(f"Wrote {folder}/, for {schedule}. See in {folder / SHEET} that the labels are right.")
    return account


def _read_through(task: Task, folder: Path, account: Account) -> None:
    """As `train` does. What is sound is remembered, so that the first run starts as quickly as the next."""
    source, faults = task.open_source(folder), list[str]()
    for split in filter(source.has, ("train", "valid")):
        survey(task.reader(source.listing(split), source), True, faults)
    if faults:
        account.outcome.append(f"`train` will not start until {len(faults)} faults are mended. The first: {faults[0]}")


def _origin(path: Path) -> Origin:
    origin = Origin("", str(path.resolve()), "")
    origin.working_directory = storage.path_from(Path(origin.base), Path.cwd())
    return origin


def _trained_names(like: Start, project: Path | None) -> list[str]:
    if not (file := like.names or names_beside(like.weights) or (project and project / "net.names")):
        return []
    model = like.task.model
    names = read_names(file, model.classes)
    if len(names) == model.classes or (len(names) < model.classes and not model.heads):
        return names
    if like.names:
        raise DarknetError(f"{file} has {len(names)} names, but {model.cfg.path} has {model.classes} classes.")
    return []


def _write_files(folder: Path, engine: Engine, manifest: Manifest, shown: list[str], pretrained: bool) -> None:
    """Paths start from the project's folder, which is where Darknet itself must be run."""
    (folder / "net.cfg").write_text(cfg_text(engine.model.cfg), "utf-8")
    (folder / "net.names").write_bytes(names_text(shown))
    (folder / "backup").mkdir()
    keys: dict[str, object] = {"classes": len(manifest.names)}
    keys |= {side: f"{side}.txt" for side in SIDES if (folder / f"{side}.txt").exists()} | {"names": "net.names"}
    if manifest.by_class:
        (folder / "net.labels").write_bytes(labels_text(manifest.names))
        keys |= {"labels": "net.labels", "top": min(5, max(1, len(manifest.names) // 2))}
    else:
        with suppress(OSError):  # the original Darknet looks for labels there, and AlexeyAB's beside the images
            os.symlink("images", folder / "labels", target_is_directory=True)
    if pretrained:
        engine.save(folder / "start.weights")
        (folder / "start.names").write_bytes(names_text(shown))
        keys["start"] = "start.weights"
    keys["backup"] = "backup"
    (folder / "net.data").write_text("".join(f"{key} = {value}\n" for key, value in keys.items()), "utf-8")
