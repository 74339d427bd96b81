"""The one way from a cfg's path and the common options to an engine with its task."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from darknet_py.engine.core import Engine
from darknet_py.engine.devices import open_backend
from darknet_py.formats.cfg import Cfg, read_cfg
from darknet_py.formats.paths import FilePath
from darknet_py.layers.model import Model
from darknet_py.support.resources import find_cfg
from darknet_py.support.team import ALONE, Team
from darknet_py.tasks.table import task_for
from darknet_py.tasks.task import Task


@dataclass(frozen=True)
class Setup:
    device: str = "auto"
    precision: str = "auto"
    overrides: Mapping[str, object] | None = None  # keys of [net]
    gpus: tuple[int, ...] = ()  # that the ranks of a host take in turn, instead of `device`

    def read(self, cfg: FilePath) -> Cfg:
        return read_cfg(find_cfg(Path(cfg)), self.overrides)

    def task(self, cfg: Cfg, faults: list[str] | None = None, team: Team = ALONE, training: bool = False) -> Task:
        """Its engine has no weights yet. Faults that the layers can be read past go to `faults`, if that is given."""
        device = f"cuda:{self.gpus[team.local_rank % len(self.gpus)]}" if self.gpus else self.device
        backend = open_backend(device, self.precision, team.local_rank, training)
        engine = Engine(Model(cfg, faults=faults), backend)
        if (self.precision, backend.precision, training) == ("auto", "fp16", False):
            engine.wider = lambda: open_backend(device, "fp32")
        return task_for(engine)


@overload
def as_path(path: FilePath) -> Path: ...
@overload
def as_path(path: FilePath | None) -> Path | None: ...
def as_path(path: FilePath | None) -> Path | None:
    return None if path is None else Path(path)
