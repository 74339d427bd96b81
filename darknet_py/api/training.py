"""`train`."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from darknet_py.api.network import Network
from darknet_py.api.ranges import require_ranges
from darknet_py.api.setup import Setup, as_path
from darknet_py.datasets.loader import Loader
from darknet_py.formats.images import write_picture
from darknet_py.formats.paths import FilePath
from darknet_py.layers.summary import layer_table
from darknet_py.projects.refreshing import refresh
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import Outputs, is_signed
from darknet_py.support.team import ALONE, Team, launched_ranks
from darknet_py.training import preflight, ranks
from darknet_py.training.checkpoints import base_name
from darknet_py.training.observer import Observer, Progress, Start
from darknet_py.training.options import RunOptions, fit_warm_up
from darknet_py.training.run import Run

__all__ = ["Observer", "Progress", "RunOptions", "Start", "base_name", "show_images", "train", "train_as_launched"]
PREVIEW_FOLDER = Path("augmented")


def train(
    cfg: FilePath,
    weights: FilePath | None = None,
    *,
    data: FilePath | None = None,
    backup: FilePath | None = None,
    device: str = "auto",
    precision: str = "auto",
    overrides: Mapping[str, object] | None = None,
    seed: int | None = None,
    clear: bool = False,
    validate: bool | None = None,
    patience: int | None = None,
    map_epochs: int | None = None,
    iou_thresh: float | None = None,
    points: int | None = None,
    callback: Callable[[Progress], bool | None] | None = None,
) -> Network:
    """Does what `darknet-py train` does, and returns the network as training left it.

    `callback` is called after each iteration. If it returns False, the run saves `_last` and stops.
    """

    class Caller(Observer):
        def iteration(self, progress: Progress) -> bool | None:
            return callback(progress) if callback else None

    require_ranges(seed=seed, patience=patience, map_epochs=map_epochs, iou_thresh=iou_thresh, points=points)
    if launched_ranks() > 1:
        raise DarknetError("Each rank would train alone. Under an MPI launcher, use the command `darknet-py train`.")
    options = RunOptions(
        data=as_path(data),
        backup=as_path(backup),
        seed=seed,
        clear=clear,
        validate=validate,
        patience=patience,
        map_epochs=map_epochs,
        iou_thresh=iou_thresh,
        points=points,
    )
    job = open_job(Setup(device, precision, overrides), cfg, as_path(weights), options)
    if Run(job).train(Caller()):
        raise KeyboardInterrupt  # the signal was only put off until the run had saved
    return Network(job.task, [job.task.model.cfg.path, job.weights, *job.source.files])


def train_as_launched(setup: Setup, cfg: Path, weights: Path | None, options: RunOptions, observer: Observer) -> int:
    """Alone, or as one rank of an MPI job. Returns the signal that stopped the run, or 0."""
    with ranks.joined_team() as team:
        observer = observer if team.leads else Observer()
        run = Run(job := open_job(setup, cfg, weights, options, observer, team))
        if signal := max(team.gather(run.train(observer) or 0)):  # which also waits until the leader has saved
            remark(
                f"Stopped after iteration {run.learner.iteration}. To go on, train from {job.checkpoints.path('last')}."
            )
        return signal


def open_job(
    setup: Setup,
    cfg: FilePath,
    weights: Path | None,
    options: RunOptions,
    observer: Observer | None = None,
    team: Team = ALONE,
) -> preflight.Job:
    parsed, faults = setup.read(cfg), list[str]()
    saved, options = preflight.earlier_run(parsed, weights, options)
    fit_warm_up(parsed.net)
    if team.size > 1:
        ranks.share_subdivisions(parsed.net, team)
    if saved and setup.precision == "auto":  # version 1 knew only fp32 as a default
        setup = replace(setup, precision=saved.conditions.machine["precision"] if saved.conditions else "fp32")
    task = setup.task(parsed, faults, team, training=True)
    if observer:
        observer.built(layer_table(task.model))
    if team.leads:
        refresh(options.data, for_training=True)
    return preflight.prepare(task, weights, saved, options, faults, team)


def show_images(
    cfg: FilePath,
    *,
    data: FilePath | None = None,
    folder: FilePath | None = None,
    overrides: Mapping[str, object] | None = None,
    seed: int = 0,
) -> list[Path]:
    """Draws one augmented batch with its labels, by default into augmented/, and returns the pictures."""
    job = open_job(Setup("cpu", overrides=overrides), cfg, None, RunOptions(data=as_path(data)))
    with closing(Loader(job.task, job.examples["train"], seed).batches(0)) as batches:
        images, truths = next(batches)
    outputs, place = Outputs(job.examples["train"].paths), Path(folder or PREVIEW_FOLDER)
    paths = [outputs.claim(place / f"{index:03d}.jpg", is_signed, set_aside=not folder) for index in range(len(images))]
    outputs.make_room()
    for path, image, truth in zip(paths, images, truths, strict=True):
        write_picture(path, job.task.picture(image, truth))
    remark(f"Wrote {len(images)} augmented images to {place}/. Nothing was trained.")
    return paths
