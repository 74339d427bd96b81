"""Saves a run while it goes on. Only the copy of its arrays holds it up, or a save that is still being written."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.engine.learner import Learner
from darknet_py.engine.updater import ema_span
from darknet_py.formats.paths import is_project
from darknet_py.support import workers
from darknet_py.support.errors import DarknetError
from darknet_py.training.checkpoints import RunState
from darknet_py.training.preflight import Job

ABSURD = 1e4  # a working network has no weight this large, unless it started near it


def diverged(iteration: int, sign: str) -> DarknetError:
    remedy = "Nothing more is saved. Lower learning_rate in [net], or add burn_in."
    return DarknetError(f"Training diverged by iteration {iteration}: {sign}. {remedy}")


class _Snapshot(NamedTuple):
    tag: str | int
    values: np.ndarray
    averaged: np.ndarray | None
    seen: int
    unhealthy: int
    state: RunState  # whose arrays are still laid out like the values


class Saver:
    def __init__(self, job: Job, learner: Learner) -> None:
        self._job, self._learner, self._engine = job, learner, learner.engine
        start = np.nan_to_num(self._engine.read_values(), copy=False, posinf=0, neginf=0)
        self._absurd = max(ABSURD, 100 * self._largest_trained(start))
        self._thread = workers.Workers(1)
        self._under_way: list[workers.Job[list[Path]]] = []
        self.announce: Callable[[Path], None] = lambda path: None  # on the run's own thread, once a file is whole

    def _largest_trained(self, values: np.ndarray) -> float:
        spans = (parameter.span for parameter in self._engine.model.parameters if parameter.role != "statistic")
        return float(np.max([0, *(np.abs(values[span]).max() for span in spans)]))

    def require_sound(self, values: np.ndarray, iteration: int, unhealthy: int) -> None:
        if not ((largest := self._largest_trained(values)) < self._absurd and np.isfinite(values).all()):
            raise diverged(iteration, f"parameters have reached {largest:.1e}")
        if unhealthy > 1:
            raise diverged(iteration, "its last iterations were non-finite")

    def begin(self, tag: str | int, state: RunState) -> None:
        """The saves of one iteration may wait in line. Those of an earlier one are finished first."""
        learner, engine = self._learner, self._engine
        if state.iteration != learner.iteration:
            self._wait()  # and say nothing yet, since this save may be for a closed stdout
        state.iteration, state.adam_steps, state.loss_scale = learner.iteration, learner.adam_steps, learner.scale.value
        arrays = {name: memory.read(0, engine.model.floats) for name, memory in learner.state.items()}
        averages = (
            tag in ("last", "final") and "averages" in arrays and learner.iteration >= ema_span(engine.settings)[0]
        )
        averaged = learner.averaged_values() if averages else None
        snapshot = _Snapshot(
            tag, engine.read_values(), averaged, engine.seen, learner.unhealthy, replace(state, arrays=arrays)
        )
        self._under_way.append(self._thread.submit(self._write, snapshot))

    def poll(self) -> None:
        """Announces the saves that have ended, or raises their fault."""
        while self._under_way and self._under_way[0].done:
            for path in self._under_way.pop(0).result():
                self.announce(path)

    def finish(self) -> None:
        """After a fault too, nothing is left writing."""
        self._wait()
        self.poll()

    def _wait(self) -> None:
        for job in self._under_way:
            job.wait()

    def _write(self, snapshot: _Snapshot) -> list[Path]:
        (tag, values, averaged, seen, unhealthy, state), engine, source = snapshot, self._engine, self._job.source
        self.require_sound(values, state.iteration, unhealthy)
        for name, held in state.arrays.items():
            parts = (parameter.in_file_order(held).ravel() for parameter in engine.model.parameters)
            state.arrays[name] = np.concatenate([held[:0], *parts])
        in_project = source.data and is_project(source.data.path.parent)  # whose labels are only the names' folders
        names, save = source.names if source.names == source.labels or in_project else [], self._job.checkpoints.save
        paths = [save(tag, engine.weights_file(values, seen), state, names)]
        if averaged is not None:
            paths.append(save("ema", engine.weights_file(averaged, seen), replace(state, arrays={}), names))
        return paths
