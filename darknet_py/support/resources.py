"""Where the shipped kernels, cfgs and sample are: inside an installed package, else beside it."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def shipped(folder: str) -> Path:
    return _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder


def find_cfg(path: str | Path) -> Path:
    """A cfg/NAME.cfg that does not exist here means the shipped one."""
    path = Path(path)
    fallback = shipped("cfg") / path.name
    return fallback if path.parent == Path("cfg") and not path.exists() and fallback.is_file() else path
