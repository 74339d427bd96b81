"""The train command: a progress bar for a terminal, and Darknet's lines for a pipe."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from darknet_py.api import training
from darknet_py.api.ports import PicturePort
from darknet_py.api.setup import Setup
from darknet_py.api.training import Observer, Progress, RunOptions, Start
from darknet_py.cli.options import Common
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.signals import deferred_signals
from darknet_py.support.team import launched_ranks

_ON_WINDOWS = os.name == "nt"


class _Quiet(Observer):
    """Only shows the chart, if a port was asked for."""

    open_port: Callable[[], PicturePort] | None = None
    _port: PicturePort | None = None

    def built(self, layer_table: str) -> None:
        """Of several ranks, only the leader comes here."""
        self._port = self.open_port() if self.open_port else None

    def charted(self, png: bytes) -> None:
        if self._port:
            self._port.send_file(png)


class _Report(_Quiet):
    def __init__(self, as_darknet: bool) -> None:
        self._as_darknet = self.wants_whole_reports = as_darknet

    def built(self, layer_table: str) -> None:
        super().built(layer_table)
        if self._as_darknet:
            remark(layer_table)

    def started(self, start: Start) -> None:
        ranks = f" with {start.ranks} ranks" * (start.ranks > 1)
        remark(f"Training on {start.images} images, on {start.device}{ranks}, with seed {start.seed}.")
        click.echo(f"Learning Rate: {start.learning_rate:g}, Momentum: {start.momentum:g}, Decay: {start.decay:g}")
        self._batch, self._last, self._count, self._detector = (
            start.batch,
            start.last_iteration,
            start.images,
            start.detects,
        )
        self._pace: float | None = None  # seconds an iteration, smoothed
        layout = (
            "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left"
            if self._last
            else "{n_fmt}{postfix}"
        )
        self.bar = tqdm(
            initial=start.iteration,
            total=self._last or None,
            bar_format=layout,
            dynamic_ncols=True,
            disable=not (sys.stdout.isatty() and sys.stderr.isatty()),  # Open MPI always makes stdout a terminal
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

    def validated(self, lines: str) -> None:
        tqdm.write(lines)

    def saved(self, path: Path) -> None:
        if self.bar.disable or not path.stem.endswith("_last"):
            remark(f"Saving weights to {path}")

    def ended(self) -> None:
        self.bar.close()


def _start_ranks(count: int) -> None:
    """Replaces this process by a job of the same command. Darknet's -gpus 0,1 asks for that."""
    places = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ.get('PATH', '')}"
    if not (launcher := shutil.which("mpiexec", path=places)):
        example = "Microsoft MPI" if _ON_WINDOWS else "`pip install mpich`"
        raise DarknetError(f"Several GPUs need mpiexec. Install the `mpi` extra, and an MPI such as {example}.")
    command = [launcher, "-n", str(count), sys.executable, "-m", "darknet_py", *sys.argv[1:]]
    if _ON_WINDOWS:  # whose execv returns to the shell at once, and splits arguments at their spaces
        with deferred_signals():  # the job has the console's Ctrl-C too
            sys.exit(subprocess.call(command))
    os.execv(launcher, command)


def train(
    common: Common,
    cfg: Path,
    weights: Path | None,
    show_images: bool,
    mjpeg_port: int | None,
    listen: str,
    **given: Any,
) -> None:
    options = RunOptions(**given)
    if show_images:
        training.show_images(cfg, data=options.data, overrides=common.overrides, seed=options.seed or 0)
        return
    if common.as_darknet:  # which validates only when asked, and draws its chart in the working directory
        validate = options.validate if options.patience else bool(options.validate)
        options = replace(
            options, validate=validate, charts=(Path("chart.png"), Path(f"chart_{training.base_name(cfg)}.png"))
        )
    if common.gpus and launched_ranks() == 1:
        _start_ranks(len(common.gpus))
    setup = Setup(common.device, common.precision, common.overrides, common.gpus)
    with ExitStack() as stack:
        report = _Quiet() if common.quiet else _Report(common.as_darknet)
        report.open_port = (lambda: stack.enter_context(PicturePort(listen, mjpeg_port))) if mjpeg_port else None
        signal = training.train_as_launched(setup, cfg, weights, options, report)
    if signal:
        sys.exit(128 + signal)
