"""Writes a project's folder."""

import contextlib
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from darknet_py.datasets.classes import ClassFinder
from darknet_py.engine.core import Engine
from darknet_py.errors import DarknetError
from darknet_py.formats.cfg import cfg_text
from darknet_py.formats.labels import boxes_text
from darknet_py.projects import recipe
from darknet_py.projects.collection import Collection, Item, each_once, with_splits
from darknet_py.projects.importing import read_collection


class Summary(NamedTuple):
    collection: Collection
    images: Counter[str]  # by split
    engine: Engine
    kept_layers: int  # with pretrained parameters


def create_project(folder: Path, like: Engine, weights: Path | None, data: Path, max_batches: int | None) -> Summary:
    """The folder appears whole, or not at all."""
    folder, task = Path(os.path.abspath(folder)), like.layout.task
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DarknetError(f"{folder} exists and is not an empty folder. Choose a new name.")
    if data.is_dir() and folder.resolve().is_relative_to(data.resolve()):
        raise DarknetError(f"{folder} is inside {data}, which must stay as it is. Choose a folder outside it.")
    if task == "flow":
        raise DarknetError("`new` makes classifiers and detectors. An optical-flow cfg trains as it is, with --data.")
    like.layout.require_pictures()
    covered = like.load(weights, needed=0)
    collection = read_collection(data, task)
    items = with_splits(each_once(collection.items))
    training = [item for item in items if item.split == "train"]
    if task == "detect" and not any(len(item.truth) for item in training):
        raise DarknetError(f"{data}: the training images have no boxes.")

    if task == "classify" and len(collection.names) < 2:
        raise DarknetError(f"{data}: has only the class {collection.names[0]}, and a classifier needs two or more.")

    fresh = recipe.set_outputs(like, len(collection.names), training)
    recipe.set_schedule(like.cfg, task, like.settings.width, len(training), bool(weights), max_batches)
    recipe.set_subdivisions(engine := Engine(like.cfg, like.backend))
    engine.load(None)
    kept = [
        old
        for old in like.layout.layers[:covered]
        if old.parameters and old.index not in fresh and _copy(like, engine, old.index)
    ]

    if weights:
        recipe.temper_new_layers(engine, fresh, training)

    draft = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.partial")
    draft.mkdir(parents=True)
    try:
        (draft / "net.cfg").write_text(cfg_text(engine.cfg), "utf-8")
        if weights:
            engine.save(draft / "start.weights")
        _write_data(draft, folder, collection.names, items, task, bool(weights))
        if folder.exists():  # perhaps as the working directory, which must not be replaced
            for path in draft.iterdir():
                path.rename(folder / path.name)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Summary(collection, Counter(item.split for item in items), engine, len(kept))


def _copy(old: Engine, new: Engine, index: int) -> bool:
    """A layer's parameters, if they still fit."""
    pairs = list(zip(old.layout.layers[index].parameters, new.layout.layers[index].parameters, strict=True))
    fits = all(source.file_shape == target.file_shape for source, target in pairs)
    for source, target in pairs if fits else ():
        new.values.write(target.span.start, old.values.read(source.span.start, source.tensor.size))
    return fits


def _write_data(draft: Path, folder: Path, names: list[str], items: list[Item], task: str, pretrained: bool) -> None:
    """Paths are absolute, so that Darknet too can be started from anywhere."""
    lists: dict[str, list[str]] = {}
    find_class = ClassFinder(names)

    def names_its_class(path: Path, label: int) -> bool:
        with contextlib.suppress(ValueError):
            return find_class(str(path)) == label
        return False

    for index, item in enumerate(items):
        path = Path(os.path.abspath(item.image))
        # Labels go beside an image, and a class is read from its path. Where that would not do, it gets a link here.
        if task == "detect" or not names_its_class(path, item.truth):
            link = draft / "images" / f"{index:06d}-{path.name}"
            link = link if task == "detect" else link.parent / names[item.truth] / f"{index:06d}{path.suffix}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path) if os.name == "posix" else shutil.copy(path, link)
            if task == "detect":
                link.with_suffix(".txt").write_text(boxes_text(item.truth))
            path = folder / link.relative_to(draft)
        lists.setdefault(item.split, []).append(str(path))
    keys = {
        "classes": len(names),
        **{split: folder / f"{split}.txt" for split in sorted(lists)},
        "names": folder / "net.names",
    }
    if task == "classify":
        keys |= {"labels": folder / "net.names", "top": min(5, max(1, len(names) // 2))}
    if pretrained:
        keys["start"] = folder / "start.weights"
    files = {f"{split}.txt": paths for split, paths in lists.items()} | {"net.names": names}
    files["net.data"] = [f"{key} = {value}" for key, value in (keys | {"backup": folder / "backup"}).items()]
    (draft / "backup").mkdir()
    for name, lines in files.items():
        (draft / name).write_text("".join(f"{line}\n" for line in lines), "utf-8", "surrogateescape")
