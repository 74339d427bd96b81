"""Everything that can be found wrong before the first iteration, found at once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from darknet_py.datasets.checks import open_examples
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import input_size
from darknet_py.datasets.source import Source
from darknet_py.engine.core import Engine
from darknet_py.engine.learner import check_trainable, training_words
from darknet_py.errors import DarknetError, raise_all, remark
from darknet_py.formats.weights import open_weights
from darknet_py.layers.loading import layers_covered
from darknet_py.network import Network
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
    resumes: bool  # the weights' count of images seen carries on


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
    one, room = training_memory(engine, 1), f"{engine.backend.name} has {capacity * 1e-9:.1f} GB"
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


def _resumes(engine: Engine, weights: Path, clear: bool) -> bool:
    file, s = open_weights(weights), engine.settings
    whole = layers_covered(file, engine.cfg.path, engine.layout.layers, needed=0) == len(engine.layout.layers)
    if whole and not clear and file.seen // s.batch >= s.schedule.max_batches > 0:
        raise DarknetError(
            f"{weights} has been trained for {file.seen // s.batch} iterations, "
            f"and max_batches is {s.schedule.max_batches} "
            f"in {engine.cfg.path}. Pass -clear to start a new run from these weights, or raise max_batches to go on."
        )
    return whole and not clear


def prepare(
    engine: Engine, source: Source, weights: Path | None, backup: Path | None, clear: bool, validate: bool
) -> Job:
    faults: list[str] = []
    resumes, checkpoints = False, Checkpoints(backup_folder(source, backup), engine.cfg.path)
    with collecting(faults):
        check_trainable(engine)
        check_memory(engine)
    if not engine.settings.schedule.max_batches and (engine.layout.heads or engine.settings.schedule.policy == "poly"):
        faults.append(engine.cfg.net.describe("max_batches", "must say how many iterations to train for."))
    with collecting(faults):
        resumes = weights is not None and _resumes(engine, weights, clear)
    with collecting(faults):
        source.integer("saveweights", 1), source.integer("savelast", 1)
    faults += filter(None, [checkpoints.obstacle()])
    splits = ["train", "valid"] if source.has("valid") else ["train"]
    examples = open_examples(
        engine, source, dict.fromkeys(splits), True, faults, optional=() if validate else ("valid",)
    )
    raise_all(faults)
    if validate and "valid" not in examples:
        remark("There is no validation list, so the training images are scored instead.")
        examples["valid"] = examples["train"]
    return Job(Network(engine, source.names), source, examples, checkpoints, weights, resumes)
