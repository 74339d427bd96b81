"""`new`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple

from darknet_py.api.models import named_model
from darknet_py.api.ranges import require_ranges
from darknet_py.api.setup import Setup, as_path
from darknet_py.formats.data import read_names
from darknet_py.formats.labels import ROW_KINDS
from darknet_py.formats.paths import FilePath
from darknet_py.projects.account import Account
from darknet_py.projects.adapting import Start
from darknet_py.projects.creation import create_project
from darknet_py.projects.sources.discovery import FORMATS, has_boxes
from darknet_py.projects.sources.records import Choices
from darknet_py.published.fetching import UnreachableError, fetch
from darknet_py.support.errors import DarknetError, remark, suggestion

# By whether the data has boxes: what learns best in a minute or two on a CPU, and what to use without it.
DEFAULTS = {
    True: ("yolo-fastest", "cfg/detector-small.cfg"),
    False: ("timm/mobilenetv4_conv_small", "cfg/classifier-small.cfg"),
}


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


def _start(like: FilePath | None, weights: Path | None, source: Path) -> tuple[FilePath, Path | None, str]:
    """The cfg and the weights, and for a published model a line that says what it is."""
    if like is not None:
        if not (model := named_model(like)):
            return like, weights, ""
        cfg, own = fetch(model)
        return cfg, weights or own, f"Starts from {model.name} ({model.about}). Licence: {model.licence}."
    if weights:
        raise DarknetError(f"{weights} needs its cfg. Name that with --like.")
    name, shipped = DEFAULTS[has_boxes(source)]
    try:
        like, weights, origin = _start(name, None, source)
    except UnreachableError as error:
        remark(str(error))
        return shipped, None, f"Starts from random weights in {shipped}, since {name} could not be fetched."
    return like, weights, f"{origin} `darknet-py models` lists others for --like."


def new(
    folder: FilePath,
    *,
    like: FilePath | None = None,
    data: FilePath | Sequence[FilePath],
    weights: FilePath | None = None,
    weights_names: FilePath | None = None,
    max_batches: int | None = None,
    minutes: float | None = None,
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
    require_ranges(max_batches=max_batches, minutes=minutes)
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
    if minutes and "max_batches" in (setup.overrides or ()):
        raise DarknetError("--minutes and --max-batches both set the length of the run. Give one.")
    like, weights, origin = _start(like, weights, sources[0])
    task = setup.task(setup.read(like), training=True)
    if task.has_class_folders and choices != Choices(skip_missing=skip_missing):
        raise DarknetError(f"{like} is a classifier, and the options for reading boxes mean nothing for it.")
    account = create_project(folder, Start(task, weights, as_path(weights_names), origin, minutes), sources, choices)
    start = folder / "start.weights" if weights else None
    return Project(folder, folder / "net.cfg", folder / "net.data", start, account.names, account)
