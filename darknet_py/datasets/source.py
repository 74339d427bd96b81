"""What --data names: a .data file, a folder of class folders, or nothing, which means the embedded sample."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from darknet_py.formats.data import DataFile, class_name, read_list, read_names
from darknet_py.formats.images import images_under
from darknet_py.formats.labels import ROW_KINDS
from darknet_py.formats.paths import Locator, is_project, subfolders
from darknet_py.support.errors import DarknetError
from darknet_py.support.quoting import command_line
from darknet_py.support.resources import shipped

SPLIT_FOLDERS = {"train": ("train", "training"), "valid": ("valid", "val", "validation", "test", "testing")}
_VALID_WORDS = (*SPLIT_FOLDERS["valid"], "eval", "dev")


class Listing(NamedTuple):
    origin: Path  # a list or a folder
    entries: list[tuple[int, str]]  # with their line numbers; 0 for a folder's images
    locator: Locator

    def place(self, line: int) -> str:
        return f"{self.origin}:{line}" if line else str(self.origin)


@dataclass
class Source:
    labels: list[str]  # as they appear in paths
    names: list[str]  # as they are shown
    names_file: Path | None = None
    data: DataFile | None = None
    folders: dict[str, Path] = field(default_factory=dict)
    is_sample: bool = False

    def has(self, split: str) -> bool:
        return self.is_sample or split in (self.data or self.folders)

    def location(self, split: str) -> Path:
        if path := self.data.file(split) if self.data else self.folders.get(split):
            return path
        if self.data:
            raise self.data.fault(split, f"missing. Add a line such as {split} = {split}.txt.")
        raise DarknetError(f"{next(iter(self.folders.values())).parent}: has no {split}/ folder.")

    def listing(self, split: str) -> Listing:
        return read_listing(self.location(split), self.data.working_directory if self.data else "")

    def integer(self, key: str, default: int) -> int:
        return self.data.integer(key, default, low=1) if self.data else default

    @property
    def rows(self) -> str:
        """What the .data file says that long rows of labels are, or ""."""
        return self.data.choice("rows", "", ROW_KINDS) if self.data and "rows" in self.data else ""

    @property
    def files(self) -> list[Path | str]:
        """The .data file, and those that it names."""
        return [self.data.path, *(self.data.locator(o.value) for o in self.data.options.values())] if self.data else []


def read_listing(path: Path, working_directory: str = "") -> Listing:
    if not path.is_dir():
        return Listing(path, read_list(path), Locator(path, working_directory))
    if not (images := images_under(path)):
        raise DarknetError(f"{path}: holds no images.")
    return Listing(path, [(0, str(image)) for image in images], Locator(Path("any file")))


def data_file_of(path: Path) -> Path:
    """A project's folder stands for its .data file."""
    return path / "net.data" if is_project(path) else path


def open_source(path: Path | None, by_class: bool, trained_names: Sequence[str] = ()) -> Source:
    """`by_class` is for a classifier. `trained_names` are the classes of its weights, whose order must be kept."""
    if path is None:
        names = read_names(shipped("data") / "fashion.names")
        return Source(names, names, shipped("data") / "fashion.names", is_sample=True)
    path = data_file_of(path)
    if path.is_dir() and by_class:
        return _open_class_folders(path, list(trained_names))
    if path.is_dir() or path.suffix.lower() in (".yaml", ".yml", ".json", ".xml"):
        command = command_line(["darknet-py", "new", "PROJECT", "--data", path])
        raise DarknetError(f"{path} is not a .data file. To make one from labelled pictures, run: {command}")
    source = open_data_file(DataFile(path), by_class)
    if source.names != list(trained_names) and sorted(source.names) == sorted(trained_names):
        raise DarknetError(
            f"{source.names_file} has the classes of these weights in another order, so each would be taken for "
            "another. `darknet-py new --weights` makes a model for the new order."
        )
    return source


def open_data_file(data: DataFile, by_class: bool) -> Source:
    def names_in(file: Path | None) -> list[str]:
        return read_names(file, data.integer("classes", 0)) if file else []

    shown = data.file("names", "labels")
    names = names_in(shown)
    if not by_class or (matched := data.file("labels", "names")) == shown:
        return Source(names, names, shown, data)
    # Darknet looks for a label anywhere in a path, so /cat/ is how to name a folder to it.
    return Source([label.strip("/") or label for label in names_in(matched)], names, shown, data)


def _named_splits(path: Path) -> dict[str, Path | None]:
    """By their whole names; or by a word, as in training_set/ and test_set/, if they then have classes in common."""
    inner = subfolders(path)

    def find(names: tuple[str, ...], words_of: Callable[[str], list[str]]) -> Path | None:
        return next((folder for name in names for folder in inner if name in words_of(folder.name.lower())), None)

    exact = {split: find(names, lambda name: [name]) for split, names in SPLIT_FOLDERS.items()}
    train, valid = (find(names, re.compile("[a-z]+").findall) for names in (SPLIT_FOLDERS["train"], _VALID_WORDS))
    if all(exact.values()) or not (train and valid) or train == valid or len(inner) > 4:
        return exact
    classes, others = ({own.name for own in subfolders(_unwrapped(folder))} for folder in (train, valid))
    return {"train": train, "valid": valid} if len(classes & others) > 1 else exact


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often gives train/train/, or one folder around the splits."""
    inner, *others = subfolders(folder) or [folder]
    wraps = not others and subfolders(inner) and (inner.name == folder.name or all(_named_splits(inner).values()))
    return _unwrapped(inner) if wraps else folder


def _open_class_folders(path: Path, trained_names: list[str]) -> Source:
    path = _unwrapped(path)
    inner = subfolders(path)
    splits = {split: folder and _unwrapped(folder) for split, folder in _named_splits(path).items()}
    # A class may itself be called "train". A split holds folders, and a class holds images.
    folders = {split: folder for split, folder in splits.items() if folder and subfolders(folder)} or {"train": path}
    if not splits["valid"] and len(inner) > 1:
        folders = {"train": path}
    if folders == {"train": path} and all(splits.values()) and len(inner) <= 3:
        raise DarknetError(f"{path}: its train/ has no class folders. Make some, or list the images in a .data file.")
    top = next(iter(folders.values()))
    filled = (class_name(folder.name) for folder in subfolders(top) if any(folder.iterdir()))
    if not (names := trained_names or list(dict.fromkeys(filled))):
        raise DarknetError(f"{top}: holds no class folders. Put each class's images in a folder named after it.")
    if "" in names:
        raise DarknetError(f"{top}: the name of one of its folders is blank. Name it after its class.")
    return Source(names, names, folders=folders)
