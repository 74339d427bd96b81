"""The train command: a progress bar for a terminal, and Darknet's lines for a pipe."""

import sys
from contextlib import closing
from pathlib import Path

import click
import numpy as np
from tqdm import tqdm

from darknet_py.cli.options import Setup
from darknet_py.cli.ranks import joined_team, start_ranks
from darknet_py.datasets.loader import Loader
from darknet_py.errors import remark
from darknet_py.formats.images import write_image
from darknet_py.team import launched_ranks
from darknet_py.training.checkpoints import base_name
from darknet_py.training.metrics import MapOptions
from darknet_py.training.preflight import Job, prepare
from darknet_py.training.run import Observer, Progress, Run, RunOptions

PREVIEW_FOLDER = Path("augmented")


class _Report(Observer):
    def __init__(self, job: Job, first: int) -> None:
        engine = job.network.engine
        self._batch, self._last = engine.settings.batch, engine.settings.schedule.max_batches
        self._count, self._detector = len(job.examples["train"]), bool(engine.layout.heads)
        self._pace: float | None = None  # seconds an iteration, smoothed
        layout = (
            "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left"
            if self._last
            else "{n_fmt}{postfix}"
        )
        self.bar = tqdm(
            initial=first,
            total=self._last or None,
            bar_format=layout,
            dynamic_ncols=True,
            disable=not sys.stdout.isatty(),
        )

    def iteration(self, p: Progress) -> None:
        hours = -1 if self._pace is None else max(0, self._last - p.iteration) * self._pace / 3600
        took, seen = p.seconds + p.waited, p.iteration * self._batch
        self._pace = took if self._pace is None or took < self._pace / 2 else 0.9 * self._pace + 0.1 * took
        if not self.bar.disable:
            self.bar.set_postfix_str(
                f"loss {p.average_loss:.4g}, rate {p.rate:.3g}, {self._batch / self._pace:.1f} images/s", False
            )
            self.bar.update()
            return
        for report in p.reports:
            click.echo(report, err=True)
        tail = f"{p.rate:f} rate, {p.seconds:f} seconds, {seen} images, {hours:f} hours left"
        if self._detector:
            click.echo(
                f"Loaded: {p.waited:f} seconds\n\n {p.iteration}: {p.loss:f}, {p.average_loss:f} avg loss, {tail}"
            )
        else:
            click.echo(
                f"Loaded: {p.waited:f} seconds\n{p.iteration}, {seen / self._count:.3f}: {p.loss:f}, "
                f"{p.average_loss:f} avg, {tail}"
            )

    def validated(self, line: str) -> None:
        tqdm.write(line)

    def saved(self, path: Path) -> None:
        if self.bar.disable or not path.stem.endswith("_last"):
            remark(f"Saving weights to {path}")


def train(
    setup: Setup, cfg: Path, weights: Path | None, data: Path | None, backup: Path | None,
    max_batches: int | None, batch: int | None, seed: int | None, clear: bool, validate: bool | None, epochs: int,
    patience: int | None, show_images: bool, thresh: float, iou_thresh: float, points: int,
) -> None:  # fmt: skip
    faults: list[str] = []
    charts = (Path("chart.png"), Path(f"chart_{base_name(cfg)}.png")) if setup.as_darknet else ()
    if setup.as_darknet and not patience:  # as in Darknet, it validates only when asked
        validate = bool(validate)
    if setup.gpus and launched_ranks() == 1:
        start_ranks(len(setup.gpus))
    with joined_team() as team:
        engine = setup.engine(cfg, faults, team, max_batches=max_batches, batch=batch)
        job = prepare(engine, data, weights, backup, clear, validate, faults, team)
        if job.source.is_sample:
            place = job.checkpoints.folder
            remark(f"No --data given: training on the embedded sample of Fashion-MNIST, and saving to {place}/.")
        if not show_images:
            _run(job, RunOptions(seed, epochs, MapOptions(thresh, iou_thresh, points), patience, charts))
        elif team.leads:
            _preview(job, seed or 0)


def _run(job: Job, options: RunOptions) -> None:
    run, s = Run(job, options), job.network.engine.settings
    backend = run.engine.backend
    precision = f" in {backend.precision}" * (backend.precision != "fp32")
    ranks = f" with {job.team.size} ranks" * (job.team.size > 1)
    remark(
        f"Training on {len(job.examples['train'])} images, on {backend.name}{precision}{ranks}, "
        f"with seed {run.state.seed}."
    )
    if job.team.leads:
        click.echo(f"Learning Rate: {s.schedule.learning_rate:g}, Momentum: {s.momentum:g}, Decay: {s.decay:g}")
        with (report := _Report(job, run.learner.iteration)).bar:
            signal = run.train(report)
    else:
        signal = run.train(Observer())
    if signal := max(job.team.gather(signal or 0)):  # which also waits until the leader has saved
        remark(f"Stopped after iteration {run.learner.iteration}. To go on, train from {job.checkpoints.path('last')}.")
        sys.exit(128 + signal)


def _preview(job: Job, seed: int) -> None:
    from darknet_py.drawing import draw_boxes, flow_picture

    network = job.network
    with closing(Loader(network.engine, job.examples["train"], seed).batches(0)) as batches:
        images, truths = next(batches)
    PREVIEW_FOLDER.mkdir(exist_ok=True)
    for index, (image, truth) in enumerate(zip(images, truths, strict=True)):
        if network.engine.layout.task == "flow":
            picture = np.hstack([*(draw_boxes(half, []) for half in np.split(image, 2, -1)), flow_picture(truth)])
        else:
            boxes = truth if truth.ndim == 2 else np.array([[truth.argmax(), 0.5, 0.5, 1, 1]])
            picture = draw_boxes(image, [(int(k), network.name_of(int(k)), box) for k, *box in boxes])
        write_image(PREVIEW_FOLDER / f"{index:03d}.jpg", picture)
    remark(f"Wrote {len(images)} augmented images to {PREVIEW_FOLDER}/. Nothing was trained.")
