"""A training run: its checks, its start or resumption, the loop, and when to save or stop."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from darknet_py.datasets.loader import Loader
from darknet_py.engine.learner import Learner, StepResult
from darknet_py.engine.updater import ema_span
from darknet_py.errors import DarknetError, remark
from darknet_py.training.checkpoints import RunState, read_state
from darknet_py.training.metrics import MapOptions, validation_score
from darknet_py.training.preflight import Job

PATIENCE = 10  # non-finite iterations in a row that end a run
ABSURD = 1e10  # no weight of a working network is this large


@dataclass
class RunOptions:
    seed: int | None = None
    validate: bool = False
    validation_epochs: int = 4
    scoring: MapOptions = MapOptions()  # noqa: RUF009  (immutable)


class Progress(NamedTuple):
    iteration: int
    loss: float
    average_loss: float
    rate: float
    seconds: float  # for this iteration, without the wait for its data
    waited: float
    reports: list[str]


class Observer(Protocol):
    def iteration(self, progress: Progress) -> None: ...

    def validated(self, line: str) -> None: ...

    def saved(self, path: Path) -> None: ...


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects the first Ctrl-C or SIGTERM, so that the run can save. A second one acts at once."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, handlers[number])

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, signal._HANDLER] = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Run:
    def __init__(self, job: Job, options: RunOptions) -> None:
        self.job, self.options, self.engine = job, options, job.network.engine
        engine, seed = self.engine, int.from_bytes(os.urandom(3)) if options.seed is None else options.seed
        covered, layers = engine.load(job.weights, needed=0, seed=seed), len(engine.layout.layers)
        if job.weights and covered < layers:
            remark(f"Loaded {covered} of {layers} layers from {job.weights}, as a backbone. The rest start at random.")
        engine.seen = engine.seen if job.resumes else 0
        saved = read_state(job.weights) if job.weights and engine.seen else None
        self.state = saved or RunState(os.urandom(8).hex(), seed)
        self.state.seed = self.state.seed if options.seed is None else seed
        self.learner = Learner(engine, self.state.seed)
        if saved:
            self._restore(saved)
        if engine.seen:
            how = "exactly as it stopped" if saved else "without its momentum, as no state file goes with the weights"
            remark(f"Resuming after iteration {self.learner.iteration}, {how}.")

    def _restore(self, state: RunState) -> None:
        layout = self.engine.layout
        if any(len(array) != sum(p.tensor.size for p in layout.parameters) for array in state.arrays.values()):
            raise DarknetError(f"{self.job.weights}: its state file is for another network. Pass -clear to ignore it.")
        for name in self.learner.state.keys() & state.arrays.keys():
            values, at = np.zeros(layout.words, np.float32), 0
            for parameter in layout.parameters:
                parameter.in_file_order(values)[...] = state.arrays[name][at:][: parameter.tensor.size].reshape(
                    parameter.file_shape
                )
                at += parameter.tensor.size
            if name == "pending":
                values *= np.float32(self.engine.settings.loss_scale / state.loss_scale)
            self.learner.state[name].write(0, values)
        self.learner.adam_steps = state.adam_steps if "means" in state.arrays else 0
        state.arrays = {}

    def train(self, observer: Observer) -> int | None:
        """Runs to max_batches, or until a signal, whose number it returns."""
        job, learner, last = self.job, self.learner, self.engine.settings.schedule.max_batches
        batches = Loader(self.engine, job.examples["train"], self.state.seed).batches(learner.iteration)
        with job.checkpoints, contextlib.closing(batches), _deferred_signals() as signals:
            job.checkpoints.adopt(self.state)
            while not (signals or 0 < last <= learner.iteration):
                began = time.perf_counter()
                batch = next(batches)
                loaded = time.perf_counter()
                result = learner.step(*batch)
                average = self.state.average_loss
                if math.isfinite(result.loss):
                    average = self.state.average_loss = (
                        result.loss if average is None else 0.9 * average + 0.1 * result.loss
                    )
                times = time.perf_counter() - loaded, loaded - began
                shown = math.nan if average is None else average
                observer.iteration(Progress(learner.iteration, result.loss, shown, result.rate, *times, result.reports))
                if result.healthy:
                    self._keep(observer)
                else:
                    self._complain(result)
            self._save("final" if learner.iteration == last > 0 else "last", observer)
        return signals[0] if signals else None

    def _complain(self, result: StepResult) -> None:
        repairs = f"{result.zeroed:,} non-finite update values were zeroed and {result.replaced:,} weights replaced"
        remark(
            f"Iteration {self.learner.iteration}: the loss is {result.loss:g}; {repairs}. {result.diagnosis}".strip()
        )
        if self.learner.unhealthy >= PATIENCE:
            raise self._diverged(f"values have been non-finite for {PATIENCE} iterations")

    def _diverged(self, sign: str) -> DarknetError:
        remedy = "Earlier checkpoints are untouched. Lower learning_rate in [net], or add burn_in."
        return DarknetError(f"Training diverged by iteration {self.learner.iteration}: {sign}. {remedy}")

    def _keep(self, observer: Observer) -> None:
        """Validates and saves, when either is due."""
        s, state, n, source = self.engine.settings, self.state, self.learner.iteration, self.job.source
        interval = max(100, self.options.validation_epochs * len(self.job.examples["train"]) // s.batch)
        due = n >= max(state.validated_at + interval, s.schedule.burn_in) or n == s.schedule.max_batches
        if self.options.validate and due:
            self._sound_values()
            score, line = validation_score(self.job.network, self.job.examples["valid"], self.options.scoring)
            self.engine.forget_plans()
            observer.validated(line)
            state.validated_at = n
            if state.best_score is None or score >= state.best_score:
                state.best_score = score
                self._save("best", observer)
        sparse = self.engine.layout.task == "detect" and s.schedule.max_batches >= 10000
        if n % source.integer("saveweights", 10000 if sparse else 1000) == 0 and not source.is_sample:
            self._save(n, observer)
        if n % source.integer("savelast", 100) == 0:
            self._save("last", observer)

    def _sound_values(self) -> np.ndarray:
        values = self.engine.read_values()
        for parameter in self.engine.layout.parameters:
            largest = max(values[parameter.span].max(), -values[parameter.span].min())
            if not largest < (math.inf if parameter.role == "statistic" else ABSURD):
                raise self._diverged(f"parameters have reached {largest:.1e}")
        if self.learner.unhealthy > 1:
            raise self._diverged("its last iterations were non-finite")
        return values

    def _save(self, tag: str | int, observer: Observer) -> None:
        engine, learner, checkpoints, values = self.engine, self.learner, self.job.checkpoints, self._sound_values()
        self.state.iteration, self.state.adam_steps = learner.iteration, learner.adam_steps
        self.state.loss_scale, arrays = engine.settings.loss_scale, {}
        for name, memory in learner.state.items():
            held = memory.read(0, engine.layout.words)
            arrays[name] = np.concatenate(
                [held[:0], *(p.in_file_order(held).ravel() for p in engine.layout.parameters)]
            )
        if self.job.source.names and not self.job.source.data:
            checkpoints.save_names(self.job.source.names)
        observer.saved(
            checkpoints.save(tag, engine.weights_file(values, engine.seen), replace(self.state, arrays=arrays))
        )
        if tag in ("last", "final") and "averages" in arrays and learner.iteration >= ema_span(engine.settings)[0]:
            observer.saved(
                checkpoints.save("ema", engine.weights_file(learner.averaged_values(), engine.seen), self.state)
            )
