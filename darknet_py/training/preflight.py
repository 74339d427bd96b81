"""Everything that can be found wrong before the first iteration, found at once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from darknet_py.datasets.checks import open_examples
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import input_size, possible_sizes
from darknet_py.datasets.source import Source, open_source
from darknet_py.engine.core import Engine
from darknet_py.engine.learner import check_trainable, training_words
from darknet_py.errors import DarknetError, raise_all, remark
from darknet_py.formats.data import names_beside
from darknet_py.formats.weights import open_weights
from darknet_py.layers.loading import layers_covered, split_weights
from darknet_py.layers.site import Mode
from darknet_py.network import Network
from darknet_py.team import ALONE, Team
from darknet_py.training.checkpoints import Checkpoints

SAMPLE_FOLDER = "embedded-sample"


@dataclass
class Job:
    """A run that has passed its checks."""

    network: Network
    source: Source
    examples: dict[str, Examples]
    checkpoints: Checkpoints
    weights: Path | None
    validates: bool
    resumes: bool  # the weights' count of images seen carries on
    team: Team


@contextlib.contextmanager
def collecting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except DarknetError as error:
        faults.append(str(error))


def backup_folder(source: Source, chosen: Path | None) -> Path:
    """A .data file's folder is taken from the working directory, as in Darknet, unless it exists beside the file."""
    if source.is_sample:
        return (chosen or Path("backup")) / SAMPLE_FOLDER
    return chosen or (source.data.folder("backup", "backup") if source.data else Path("backup"))


def training_memory(engine: Engine, mini: int | None = None) -> int:
    """In bytes, at the largest input size."""
    s, (width, height) = engine.settings, input_size(engine, 0, 0)
    return 4 * training_words(engine, mini or s.batch // s.subdivisions, height, width)


def check_memory(engine: Engine) -> None:
    s, capacity = engine.settings, engine.backend.capacity()

    def fits(subdivisions: int) -> bool:
        with contextlib.suppress(DarknetError):  # an array past the limit
            return training_memory(engine, s.batch // subdivisions) <= capacity
        return False

    if fits(s.subdivisions):
        return
    one = training_memory(engine, 1)
    room = f"{engine.backend.name} has {capacity * 1e-9:.1f} GB"
    if one > capacity:
        raise engine.cfg.net.fault(
            "width", f"training takes {one * 1e-9:.1f} GB for one image, and {room}. Lower width and height."
        )
    fitting = next(count for count in range(s.subdivisions + 1, s.batch + 1) if s.batch % count == 0 and fits(count))
    needed = one + (training_memory(engine, s.batch // fitting) - one) / max(s.batch // fitting - 1, 1) * (
        s.batch // s.subdivisions - 1
    )
    with contextlib.suppress(DarknetError):
        needed = training_memory(engine)
    raise engine.cfg.net.fault(
        "subdivisions", f"training takes {needed * 1e-9:.1f} GB, and {room}. Use subdivisions={fitting}."
    )


def check_network(engine: Engine, faults: list[str], memory_faults: list[str]) -> None:
    known = len(faults)
    with collecting(faults):
        check_trainable(engine)
    if engine.layout.faults or len(faults) > known:
        return
    for width, height in possible_sizes(engine):
        try:
            engine.blueprint(Mode(1, height, width))
        except DarknetError as error:
            remedy = (
                f"`random` in the last head also trains at {width}x{height}: raise resize_step in [net], "
                "or set random=0."
            )
            faults.append(f"{str(error).partition(' In [net], use')[0]} {remedy}")
            return
    with collecting(memory_faults):
        check_memory(engine)


def check_weights(engine: Engine, weights: Path) -> int:
    """Returns the layers that the file covers. The updater can repair weights, but not biases or statistics."""
    file, layers = open_weights(weights), engine.layout.layers
    covered = layers_covered(file, engine.cfg.path, layers, needed=0)
    arrays = split_weights(file, layers[:covered]).items() if not engine.settings.try_fix_nan else ()
    if not all(np.isfinite(array).all() for parameter, array in arrays if parameter.role != "weights"):
        raise DarknetError(f"{weights} holds NaN or infinity: it is from a run that diverged. Use an earlier file.")
    return covered


def _resumes(engine: Engine, weights: Path, clear: bool) -> bool:
    s, last = engine.settings, engine.settings.schedule.max_batches
    resumes = check_weights(engine, weights) == len(engine.layout.layers) and not clear
    done = open_weights(weights).seen // s.batch
    if resumes and done >= last > 0:
        raise DarknetError(
            f"{weights} has been trained for {done} iterations, and max_batches is {last} in {engine.cfg.path}. "
            "Pass -clear to start a new run from these weights, or raise max_batches to go on."
        )
    return resumes


def _project_start(engine: Engine, source: Source) -> Path | None:
    """A project's pretrained weights. A cfg from another folder may borrow its data, and they are not for that."""
    data = source.data
    if not data or engine.layout.faults or not data.path.parent.samefile(engine.cfg.path.parent):
        return None
    if start := data.file("start"):
        data.remark("start", "training starts from these. For random weights, remove this line.")
        check_weights(engine, start)
    return start


def prepare(
    engine: Engine, data: Path | None, weights: Path | None, backup: Path | None, clear: bool, validate: bool | None,
    faults: list[str], team: Team = ALONE,
) -> Job:  # fmt: skip
    """`faults` are those found so far, in the cfg. `validate` is by default whether there is a validation list."""
    s, resumes = engine.settings, False
    if not team.leads:
        team.gather(None)  # the leader checks the images, once, and the others find that remembered
    check_network(engine, faults, faults)
    if not s.schedule.max_batches and (engine.layout.heads or s.schedule.policy == "poly"):
        faults.append(engine.cfg.net.describe("max_batches", "must say how many iterations to train for."))
    if s.batch == 1:
        engine.cfg.net.remark("batch", "trains on one image at a time. Is the cfg still set for testing?")
    with collecting(faults):
        resumes = weights is not None and not engine.layout.faults and _resumes(engine, weights, clear)
    with collecting(faults):
        source = open_source(data, engine.layout.task, names_beside(weights) if resumes else None)
        checkpoints = Checkpoints(backup_folder(source, backup), engine.cfg.path)
        faults += filter(None, [checkpoints.obstacle() if team.leads else None])
        validate = source.has("valid") if validate is None else validate
        splits = dict.fromkeys(["train", "valid"] if source.has("valid") else ["train"])
        examples = open_examples(engine, source, splits, team.leads, faults, optional=() if validate else ("valid",))
        source.integer("saveweights", 1), source.integer("savelast", 1)
        weights = weights or _project_start(engine, source)
    raise_all(faults)
    if team.leads:
        team.gather(None)
    if validate and "valid" not in examples:
        remark("There is no validation list, so the training images are scored instead.")
        examples["valid"] = examples["train"]
    return Job(Network(engine, source.names), source, examples, checkpoints, weights, bool(validate), resumes, team)
