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
from typing import Any, NamedTuple, Protocol

import numpy as np

from darknet_py.datasets.loader import Loader
from darknet_py.engine.learner import Learner, StepResult
from darknet_py.engine.updater import ema_span
from darknet_py.errors import DarknetError, remark
from darknet_py.training.checkpoints import RunState, read_state
from darknet_py.training.metrics import MapOptions, validation_score
from darknet_py.training.preflight import Job

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
PATIENCE = 10  # non-finite iterations in a row that end a run
ABSURD = 1e4  # a working network has no weight this large, unless it started near it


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
    """Collects the first Ctrl-C, SIGTERM or hang-up, so that the run can save. A second one acts at once."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, handlers[number])

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # not under nohup
    handlers: dict[int, signal._HANDLER] = {number: signal.signal(number, catch) for number in heeded}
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
        saved_seed, self.state.seed = self.state.seed, self.state.seed if options.seed is None else seed
        self.learner = Learner(engine, self.state.seed)
        self._first_iteration = self.learner.iteration
        self._absurd = max(
            ABSURD, 100 * self._largest_trained(np.nan_to_num(engine.read_values(), copy=False, posinf=0, neginf=0))
        )
        if saved:
            self._restore(saved)
        if engine.seen:
            how = "without its momentum, as no state file goes with the weights"
            if saved:
                same = saved.iteration == self.learner.iteration and options.seed in (None, saved_seed)
                how = "exactly as it stopped" if same else "with its momentum, but with another batch or seed"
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
                self._iterate(batches, observer)
            self._save("final" if learner.iteration == last > 0 else "last", observer)
        return signals[0] if signals else None

    def _iterate(self, batches: Iterator[tuple[np.ndarray, list[Any]]], observer: Observer) -> None:
        began, state = time.perf_counter(), self.state
        with self._saving_on_fault(observer):
            batch = next(batches)
        loaded = time.perf_counter()
        result = self.learner.step(*batch)
        if math.isfinite(result.loss):
            state.average_loss = (
                result.loss if state.average_loss is None else 0.9 * state.average_loss + 0.1 * result.loss
            )
        average, times = (
            math.nan if state.average_loss is None else state.average_loss,
            (time.perf_counter() - loaded, loaded - began),
        )
        with self._saving_on_fault(observer):
            observer.iteration(
                Progress(self.learner.iteration, result.loss, average, result.rate, *times, result.reports)
            )
        if result.healthy:
            self._keep(observer)
        else:
            self._complain(result)

    @contextlib.contextmanager
    def _saving_on_fault(self, observer: Observer) -> Iterator[None]:
        """An image that has gone, or a reader of stdout that has, is no reason to lose the work so far."""
        try:
            yield
        except (DarknetError, OSError):
            if self.learner.iteration > self._first_iteration:
                self._save("last", observer)
            raise

    def _complain(self, result: StepResult) -> None:
        repairs = f"{result.zeroed:,} non-finite update values were zeroed and {result.replaced:,} weights replaced"
        remark(
            f"Iteration {self.learner.iteration}: the loss is {result.loss:g}; {repairs}. {result.diagnosis}".strip()
        )
        if self.learner.unhealthy >= PATIENCE:
            raise self._diverged(f"values have been non-finite for {PATIENCE} iterations")

    def _diverged(self, sign: str) -> DarknetError:
        remedy = "Nothing more is saved. Lower learning_rate in [net], or add burn_in."
        return DarknetError(f"Training diverged by iteration {self.learner.iteration}: {sign}. {remedy}")

    def _keep(self, observer: Observer) -> None:
        """Validates and saves, when either is due."""
        s, state, n, source = self.engine.settings, self.state, self.learner.iteration, self.job.source
        interval = max(100, self.options.validation_epochs * len(self.job.examples["train"]) // s.batch)
        due = n >= max(state.validated_at + interval, s.schedule.burn_in) or n == s.schedule.max_batches
        if self.options.validate and due:
            self._sound_values()
            with self._saving_on_fault(observer):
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

    def _largest_trained(self, values: np.ndarray) -> float:
        spans = (parameter.span for parameter in self.engine.layout.parameters if parameter.role != "statistic")
        return float(np.max([0, *(np.abs(values[span]).max() for span in spans)]))

    def _sound_values(self) -> np.ndarray:
        values = self.engine.read_values()
        if not ((largest := self._largest_trained(values)) < self._absurd and np.isfinite(values).all()):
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
        source = self.job.source
        names = source.names if source.names == source.labels else []
        state = replace(self.state, arrays=arrays)
        observer.saved(checkpoints.save(tag, engine.weights_file(values, engine.seen), state, names))
        if tag in ("last", "final") and "averages" in arrays and learner.iteration >= ema_span(engine.settings)[0]:
            observer.saved(
                checkpoints.save("ema", engine.weights_file(learner.averaged_values(), engine.seen), self.state, names)
            )
