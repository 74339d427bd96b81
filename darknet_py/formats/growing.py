"""Outputs of a long run, which are of use even if the run is killed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Draft:
    path: Path
    is_whole: bool = False


@contextmanager
def growing_file(path: Path) -> Iterator[Draft]:
    """A file to write beside `path`, in plain sight. It takes that place once it is whole, even after a fault."""
    if path.exists() and not path.is_file():  # a pipe or a device
        yield Draft(path)
        return
    path = path.resolve() if path.is_symlink() else path
    draft = Draft(path.with_name(f"{path.stem[:100]}.partial-{os.urandom(3).hex()}{path.suffix}"))
    try:
        yield draft
    finally:
        if draft.is_whole:
            with draft.path.open("ab") as file:
                os.fsync(file.fileno())
            draft.path.replace(path)
        else:
            draft.path.unlink(missing_ok=True)
