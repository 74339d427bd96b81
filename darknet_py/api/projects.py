"""`new`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple

from darknet_py.api.ranges import require_ranges
from darknet_py.api.setup import Setup, as_path
from darknet_py.formats.data import read_names
from darknet_py.formats.labels import ROW_KINDS
from darknet_py.formats.paths import FilePath
from darknet_py.projects.account import Account
from darknet_py.projects.creation import Start, create_project
from darknet_py.projects.sources.discovery import FORMATS
from darknet_py.projects.sources.records import Choices
from darknet_py.support.errors import DarknetError, suggestion


class Project(NamedTuple):
    folder: Path
    cfg: Path
    data: Path
    weights: Path | None  # that training starts from
    names: list[str]
    account: Account  # of its images and boxes. As text, it is what the command prints


def _word(option: str, word: str | None, known: Sequence[str]) -> str:
    if word and word not in known:
        raise DarknetError(f"{option}={word!r} is not known. {suggestion(word, known)}")
    return word or ""


def new(
    folder: FilePath,
    *,
    like: FilePath,
    data: FilePath | Sequence[FilePath],
    weights: FilePath | None = None,
    weights_names: FilePath | None = None,
    max_batches: int | None = None,
    names: FilePath | Sequence[str] | None = None,
    format: Literal["yolo", "voc", "coco", "labelme", "cvat"] | None = None,
    rows: Literal["polygons", "keypoints", "boxes"] | None = None,
    exif: Literal["upright", "stored"] | None = None,
    sizes: Literal["declared", "actual"] | None = None,
    unlabelled: Literal["background", "skip"] | None = None,
    skip_missing: bool = False,
    device: str = "auto",
    precision: str = "auto",
    overrides: Mapping[str, object] | None = None,
) -> Project:
    """Does what `darknet-py new` does. `data` is one source of labelled pictures, or several."""
    require_ranges(max_batches=max_batches)
    folder, weights = Path(folder), as_path(weights)
    sources = list(dict.fromkeys(map(Path, [data] if isinstance(data, str | PathLike) else data)))
    choices = Choices(
        format=_word("format", format, FORMATS),
        names=tuple(read_names(Path(names)) if isinstance(names, str | PathLike) else names or ()),
        rows=_word("rows", rows, ROW_KINDS),
        exif=_word("exif", exif, ("upright", "stored")),
        sizes=_word("sizes", sizes, ("declared", "actual")),
        unlabelled=_word("unlabelled", unlabelled, ("background", "skip")),
        skip_missing=skip_missing,
    )
    if not sources or (weights_names and not weights):
        raise DarknetError("--weights-names goes with --weights." if sources else "Give a source of labelled pictures.")
    setup = Setup(device, precision, {**(overrides or {}), **({"max_batches": max_batches} if max_batches else {})})
    task = setup.task(setup.read(like))
    if task.has_class_folders and choices != Choices(skip_missing=skip_missing):
        raise DarknetError(f"{like} is a classifier, and the options for reading boxes mean nothing for it.")
    account = create_project(folder, Start(task, weights, as_path(weights_names)), sources, choices)
    start = folder / "start.weights" if weights else None
    return Project(folder, folder / "net.cfg", folder / "net.data", start, account.names, account)
