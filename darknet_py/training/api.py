"""Training from Python."""

from collections.abc import Callable, Mapping
from pathlib import Path

from darknet_py.devices import open_backend
from darknet_py.engine.core import Engine
from darknet_py.errors import DarknetError
from darknet_py.formats.cfg import read_cfg
from darknet_py.network import FilePath, Network
from darknet_py.resources import find_cfg
from darknet_py.team import launched_ranks
from darknet_py.training.preflight import prepare
from darknet_py.training.run import Observer, Progress, Run, RunOptions


def train(
    cfg: FilePath,
    weights: FilePath | None = None,
    *,
    data: FilePath | None = None,
    backup: FilePath | None = None,
    device: str = "auto",
    precision: str = "fp32",
    overrides: Mapping[str, object] | None = None,
    seed: int | None = None,
    clear: bool = False,
    validate: bool | None = None,
    patience: int | None = None,
    callback: Callable[[Progress], bool | None] | None = None,
) -> Network:
    """Does what `darknet-py train` does, and returns the network as training left it.

    `callback` is called after each iteration. If it returns False, the run saves `_last` and stops.
    """

    class Caller(Observer):
        def iteration(self, progress: Progress) -> bool | None:
            return callback(progress) if callback else None

    if launched_ranks() > 1:
        raise DarknetError("Each rank would train alone. Under an MPI launcher, use the command `darknet-py train`.")
    faults: list[str] = []
    engine = Engine(read_cfg(find_cfg(Path(cfg)), overrides), open_backend(device, precision), faults)
    data, weights, backup = (None if path is None else Path(path) for path in (data, weights, backup))
    job = prepare(engine, data, weights, backup, clear, validate, faults)
    if Run(job, RunOptions(seed, patience=patience)).train(Caller()):
        raise KeyboardInterrupt  # the signal was only put off until the run had saved
    return job.network
