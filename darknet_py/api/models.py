"""`models`, and the names that stand for a cfg with its weights."""

import os
from pathlib import Path

from darknet_py.formats.paths import FilePath
from darknet_py.published.catalogue import MODELS, Published, published_as

__all__ = ["Published", "files_of", "is_exported", "models", "named_model"]


def models() -> list[Published]:
    return list(MODELS)


def named_model(word: FilePath) -> Published | None:
    """A file of that name comes first."""
    return None if os.path.isfile(word) else published_as(os.fspath(word))


def is_exported(path: FilePath) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def files_of(cfg: FilePath, weights: Path | None) -> tuple[FilePath, Path | None]:
    """As they are given, unless `cfg` is a model's name. That is fetched, and has its own weights by default."""
    if not (model := named_model(cfg)):
        return cfg, weights
    from darknet_py.published.fetching import fetch

    cfg, own = fetch(model)
    return cfg, weights or own
