"""Everything that can be found wrong before the first iteration, found at once."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.source import Source
from darknet_py.engine.learner import training_bytes
from darknet_py.formats.cfg import Cfg
from darknet_py.formats.data import names_beside, read_names
from darknet_py.formats.weights import open_weights
from darknet_py.layers.layer import Mode
from darknet_py.layers.loading import layers_covered, split_weights
from darknet_py.layers.model import Model
from darknet_py.support.errors import DarknetError, collecting, raise_all, remark
from darknet_py.support.team import ALONE, Team
from darknet_py.tasks.task import Scoring, Task
from darknet_py.training.checkpoints import Checkpoints, RunState, read_state
from darknet_py.training.options import RunOptions
from darknet_py.training.resuming import carry_options, carry_overrides

SAMPLE_FOLDER = "embedded-sample"


@dataclass
class Job:
    """A run that has passed its checks."""

    task: Task
    options: RunOptions
    scoring: Scoring
    source: Source
    examples: dict[str, Examples]
    checkpoints: Checkpoints
    weights: Path | None
    validates: bool
    resumes: bool  # the weights' count of images seen carries on
    saved: RunState | None  # with those weights
    team: Team


def earlier_run(cfg: Cfg, weights: Path | None, options: RunOptions) -> tuple[RunState | None, RunOptions]:
    """The state that will be resumed, if any. What that run was given is added to the cfg and the options."""
    if not weights or options.clear or not (saved := read_state(weights)):
        return None, options
    if not saved.conditions:
        return saved, options
    with contextlib.suppress(DarknetError):  # which is reported later, with the other faults
        model = Model(cfg, faults=[])
        if layers_covered(open_weights(weights), cfg.path, model.layers, needed=0) < len(model.layers):
            return None, options  # as a backbone, the weights start a new run
    carry_overrides(saved.conditions, cfg.net)
    return saved, carry_options(saved.conditions, options, weights)


def backup_folder(source: Source, chosen: Path | None) -> Path:
    """A .data file's folder is taken from the working directory, as in Darknet, unless it exists beside the file."""
    if source.is_sample:
        return chosen if chosen and chosen.name == SAMPLE_FOLDER else (chosen or Path("backup")) / SAMPLE_FOLDER
    return chosen or (source.data.folder("backup", "backup") if source.data else Path("backup"))


def training_memory(task: Task, mini: int | None = None) -> int:
    """In bytes, at the largest input size."""
    s, (width, height) = task.settings, task.input_size(0, 0)
    return training_bytes(task.engine, mini or s.batch // s.subdivisions, height, width)


def check_memory(task: Task) -> None:
    s, capacity = task.settings, task.engine.backend.capacity()

    def fits(subdivisions: int) -> bool:
        with contextlib.suppress(DarknetError):  # an array past the limit
            return training_memory(task, s.batch // subdivisions) <= capacity
        return False

    if fits(s.subdivisions):
        return
    one = training_memory(task, 1)
    room = f"{task.engine.backend.name} has {capacity * 1e-9:.1f} GB"
    if one > capacity:
        raise task.model.cfg.net.fault(
            "width", f"training takes {one * 1e-9:.1f} GB for one image, and {room}. Lower width and height."
        )
    fitting = next(count for count in range(s.subdivisions + 1, s.batch + 1) if s.batch % count == 0 and fits(count))
    needed = one + (training_memory(task, s.batch // fitting) - one) / max(s.batch // fitting - 1, 1) * (
        s.batch // s.subdivisions - 1
    )
    with contextlib.suppress(DarknetError):
        needed = training_memory(task)
    raise task.model.cfg.net.fault(
        "subdivisions", f"training takes {needed * 1e-9:.1f} GB, and {room}. Use subdivisions={fitting}."
    )


def check_network(task: Task, faults: list[str], memory_faults: list[str]) -> None:
    known = len(faults)
    with collecting(faults):
        task.model.check_trainable()
    if task.model.faults or len(faults) > known:
        return
    for width, height in task.other_sizes():
        try:
            task.model.for_mode(Mode(1, height, width))
        except DarknetError as error:
            remedy = (
                f"`random` in the last head also trains at {width}x{height}: raise resize_step in [net], "
                "or set random=0."
            )
            faults.append(f"{str(error).partition(' In [net], use')[0]} {remedy}")
            return
    with collecting(memory_faults):
        check_memory(task)


def check_weights(model: Model, weights: Path) -> int:
    """Returns the layers that the file covers. The updater can repair weights, but not biases or statistics."""
    file = open_weights(weights)
    covered = layers_covered(file, model.cfg.path, model.layers, needed=0)
    arrays = split_weights(file, model.layers[:covered]).items() if not model.settings.try_fix_nan else ()
    if not all(np.isfinite(array).all() for parameter, array in arrays if parameter.role != "weights"):
        raise DarknetError(f"{weights} holds NaN or infinity: it is from a run that diverged. Use an earlier file.")
    return covered


def _resumes(model: Model, weights: Path, clear: bool) -> bool:
    resumes = check_weights(model, weights) == len(model.layers) and not clear
    done, last = open_weights(weights).seen // model.settings.batch, model.settings.schedule.max_batches
    if resumes and done >= last > 0:
        where = "for this run" if "max_batches" in model.cfg.net.overrides else f"in {model.cfg.path}"
        raise DarknetError(
            f"{weights} has been trained for {done} iterations, and max_batches is {last} {where}. "
            "Pass -clear to start a new run from these weights, or a larger --max-batches to go on."
        )
    return resumes


def _project_start(model: Model, source: Source) -> Path | None:
    """A project's pretrained weights. A cfg from another folder may borrow its data, and they are not for that."""
    data = source.data
    if not data or model.faults or not data.path.parent.samefile(model.cfg.path.parent):
        return None
    if start := data.file("start"):
        data.remark("start", "training starts from these. For random weights, remove this line.")
        check_weights(model, start)
    return start


def _scoring(task: Task, options: RunOptions, validates: bool) -> Scoring:
    asked = {"thresh": options.thresh, "iou_thresh": options.iou_thresh, "points": options.points}
    if options.patience and not validates:
        raise DarknetError("Patience needs validation. Give the data a validation list.")
    idle = [name for name, value in (asked | {"map_epochs": options.map_epochs}).items() if value is not None]
    if idle and not validates:
        remark(f"--{idle[0].replace('_', '-')} has no effect, since this run does not validate. --map would.")
    return task.scoring(asked)._replace(with_loss=True)


def inspect(
    task: Task, weights: Path | None, saved: RunState | None, options: RunOptions, faults: list[str], team: Team = ALONE
) -> Job | None:
    """Adds all that is wrong to `faults`. There is no job if the data cannot be opened."""
    model, s, resumes = task.model, task.settings, False
    check_network(task, faults, faults)
    if not s.schedule.max_batches and (model.heads or s.schedule.policy == "poly"):
        faults.append(model.cfg.net.describe("max_batches", "must say how many iterations to train for."))
    if s.batch == 1:
        model.cfg.net.remark("batch", "trains on one image at a time. Is the cfg still set for testing?")
    with collecting(faults):
        resumes = weights is not None and not model.faults and _resumes(model, weights, options.clear)
    with collecting(faults):
        names_file = names_beside(weights) if resumes else None
        source = task.open_source(options.data, read_names(names_file) if names_file else ())
        task.names = source.names
        checkpoints = Checkpoints(backup_folder(source, options.backup), model.cfg.path)
        faults += filter(None, [checkpoints.obstacle() if team.leads else None])
        validates = source.has("valid") if options.validate is None else options.validate
        splits = dict.fromkeys(["train", "valid"] if source.has("valid") else ["train"])
        examples = task.open_examples(source, splits, team.leads, faults, optional=() if validates else ("valid",))
        source.integer("saveweights", 1), source.integer("savelast", 1)
        return Job(
            task=task,
            options=options,
            scoring=_scoring(task, options, validates),
            source=source,
            examples=examples,
            checkpoints=checkpoints,
            weights=weights or _project_start(model, source),
            validates=validates,
            resumes=resumes,
            saved=saved if resumes else None,
            team=team,
        )
    return None


def prepare(
    task: Task, weights: Path | None, saved: RunState | None, options: RunOptions, faults: list[str], team: Team = ALONE
) -> Job:
    """`faults` are those found so far, in the cfg."""
    if not team.leads:
        team.gather(None)  # the leader checks the images, once, and the others find that remembered
    job = inspect(task, weights, saved, options, faults, team)
    raise_all(faults)
    assert job
    if team.leads:
        team.gather(None)
    if job.validates and "valid" not in job.examples:
        remark("There is no validation list, so the training images are scored instead.")
        job.examples["valid"] = job.examples["train"]
    return job
