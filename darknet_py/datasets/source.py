"""What --data names: a .data file, a folder of class folders, or nothing, which means the embedded sample."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from darknet_py.errors import DarknetError
from darknet_py.formats.data import DataFile, read_list, read_names
from darknet_py.formats.images import images_under
from darknet_py.resources import shipped

SPLIT_FOLDERS = {"train": ("train", "training"), "valid": ("valid", "val", "validation", "test", "testing")}


class Listing(NamedTuple):
    origin: Path  # a list or a folder
    entries: list[tuple[int, str]]  # with their line numbers; 0 for a folder's images
    labels: list[str] | None = None  # for class folders: each image's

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

    def integer(self, key: str, default: int) -> int:
        return self.data.integer(key, default, low=1) if self.data else default


def read_listing(path: Path, by_class_folder: bool) -> Listing:
    if not path.is_dir():
        return Listing(path, read_list(path))
    if not (images := images_under(path)):
        raise DarknetError(f"{path}: holds no images.")
    labels = [image.relative_to(path).parts[0] for image in images] if by_class_folder else None
    return Listing(path, [(0, str(image)) for image in images], labels)


def _subfolders(folder: Path) -> dict[str, Path]:
    return {p.name: p for p in sorted(folder.iterdir()) if p.is_dir() and not p.name.startswith((".", "__MACOSX"))}


def open_source(path: Path | None, task: str, trained_names: Path | None = None) -> Source:
    """`trained_names` has the classes of an earlier run from class folders, whose order must be kept."""
    if path is None:
        names = read_names(shipped("data") / "fashion.names")
        return Source(names, names, shipped("data") / "fashion.names", is_sample=True)
    if not path.is_dir():
        data = DataFile(path)
        shown = data.file("names", "labels")
        matched = data.file("labels", "names") if task == "classify" else shown
        return Source(read_names(matched) if matched else [], read_names(shown) if shown else [], shown, data)
    if task != "classify":
        raise DarknetError(f"{path}: a folder of class folders is for classifiers. Give this network a .data file.")
    inner = {name.lower(): folder for name, folder in _subfolders(path).items()}
    splits = {split: next((inner[n] for n in names if n in inner), None) for split, names in SPLIT_FOLDERS.items()}
    # A class may itself be called "train". A split holds folders, and a class holds images.
    folders = {split: folder for split, folder in splits.items() if folder and _subfolders(folder)} or {"train": path}
    if not splits["valid"] and len(inner) > 1:
        folders = {"train": path}
    if folders == {"train": path} and all(splits.values()) and len(inner) <= 3:
        raise DarknetError(f"{path}: its train/ has no class folders. Make some, or list the images in a .data file.")
    if trained_names:
        return Source(names := read_names(trained_names), names, trained_names, folders=folders)
    top = next(iter(folders.values()))
    if not (names := [name for name, folder in _subfolders(top).items() if any(folder.iterdir())]):
        raise DarknetError(f"{top}: holds no class folders. Put each class's images in a folder named after it.")
    return Source(names, names, folders=folders)
