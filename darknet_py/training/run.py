"""A training run: its checks, its start or resumption, the loop, and when to save or stop."""

import contextlib
import math
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darknet_py import storage
from darknet_py.datasets.loader import Loader
from darknet_py.engine.learner import Learner, StepResult
from darknet_py.engine.updater import ema_span
from darknet_py.errors import DarknetError, remark
from darknet_py.prefetch import OneAhead
from darknet_py.signals import deferred_signals
from darknet_py.training.checkpoints import RunState, read_state
from darknet_py.training.history import History, Record
from darknet_py.training.hunger import Hunger
from darknet_py.training.metrics import MapOptions, validate
from darknet_py.training.preflight import Job

MOST_UNHEALTHY = 10  # non-finite iterations in a row that end a run
ABSURD = 1e4  # a working network has no weight this large, unless it started near it


@dataclass
class RunOptions:
    seed: int | None = None
    validation_epochs: int = 4
    scoring: MapOptions = MapOptions()  # noqa: RUF009  (immutable)
    patience: int | None = None  # validations without a better score that end the run
    charts: tuple[Path, ...] = ()  # more places to draw the chart


class Progress(NamedTuple):
    iteration: int
    loss: float
    average_loss: float
    rate: float
    seconds: float  # for this iteration, without the wait for its data
    waited: float
    reports: list[str]  # from the detection heads
    validation: dict[str, float]  # the latest: validation_loss, and top1, map or end_point_error


class Observer:
    """Hears what a run does. This one does nothing about it."""

    def iteration(self, progress: Progress) -> bool | None:
        """False stops the run."""
        return None

    def validated(self, line: str) -> None:
        pass

    def saved(self, path: Path) -> None:
        pass


class Run:
    def __init__(self, job: Job, options: RunOptions) -> None:
        self.job, self.options, self.engine = job, options, job.network.engine
        if options.patience and not job.validates:
            raise DarknetError("Patience needs validation. Give the data a validation list.")
        engine = self.engine
        seed = int.from_bytes(os.urandom(3)) if options.seed is None else options.seed
        seed = job.team.gather(seed)[0]
        covered = engine.load(job.weights, needed=0, seed=seed)
        layers = len(engine.layout.layers)
        if job.weights and covered < layers:
            remark(f"Loaded {covered} of {layers} layers from {job.weights}, as a backbone. The rest start at random.")
        engine.seen = engine.seen if job.resumes else 0
        saved = read_state(job.weights) if job.weights and engine.seen else None
        self.state = saved or RunState(os.urandom(8).hex(), seed)
        saved_seed = self.state.seed
        self.state.seed = self.state.seed if options.seed is None else seed
        self.learner = Learner(engine, self.state.seed, job.team)
        self._first_iteration = self.learner.iteration
        self._out_of_patience = False
        self._figures = dict[str, float]()
        self._hunger = Hunger()
        self._absurd = max(
            ABSURD, 100 * self._largest_trained(np.nan_to_num(engine.read_values(), copy=False, posinf=0, neginf=0))
        )
        if saved:
            self._restore(saved)
        if job.team.size > 1:
            self._require_agreement()
        if engine.seen:
            how = "without its momentum, as no state file goes with the weights"
            if saved:
                same = saved.iteration == self.learner.iteration and options.seed in (None, saved_seed)
                how = "exactly as it stopped" if same else "with its momentum, but with another batch or seed"
            remark(f"Resuming after iteration {self.learner.iteration}, {how}.")

    def _require_agreement(self) -> None:
        if len(precisions := set(self.job.team.gather(self.engine.backend.precision))) > 1:
            raise DarknetError(
                f"The ranks compute in {' and '.join(sorted(precisions))}. One may have no usable GPU: "
                "--device cuda would say why."
            )
        weights = zlib.crc32(self.engine.read_values().data)
        counts = [len(found) for found in self.job.examples.values()]
        learner = self.learner
        facts = (
            weights,
            counts,
            self.engine.settings,
            self.state.seed,
            learner.iteration,
            learner.adam_steps,
            learner.scale,
        )
        if len(set(self.job.team.gather(storage.digest(facts)))) > 1:
            raise DarknetError("The ranks have read different cfgs, weights or lists. Give every host the same files.")

    def _restore(self, state: RunState) -> None:
        layout = self.engine.layout
        if any(len(array) != sum(p.tensor.size for p in layout.parameters) for array in state.arrays.values()):
            raise DarknetError(f"{self.job.weights}: its state file is for another network. Pass -clear to ignore it.")
        self.learner.scale = self.learner.scale.resumed(state.loss_scale)
        for name in self.learner.state.keys() & state.arrays.keys():
            values, at = np.zeros(layout.words, np.float32), 0
            for parameter in layout.parameters:
                parameter.in_file_order(values)[...] = state.arrays[name][at:][: parameter.tensor.size].reshape(
                    parameter.file_shape
                )
                at += parameter.tensor.size
            if name == "pending":
                values *= np.float32(self.learner.scale.value / state.loss_scale * self.job.team.leads)
            self.learner.state[name].write(0, values)
        self.learner.adam_steps = state.adam_steps if "means" in state.arrays else 0
        state.arrays = {}

    def train(self, observer: Observer) -> int | None:
        """Runs to max_batches, or until a signal, whose number it returns."""
        job, learner, last = self.job, self.learner, self.engine.settings.schedule.max_batches
        loader = Loader(self.engine, job.examples["train"], self.state.seed)
        with (
            job.checkpoints if job.team.leads else contextlib.nullcontext(),
            contextlib.closing(OneAhead(loader.batches(learner.iteration, learner.places))) as batches,
            deferred_signals() as signals,
        ):
            history, going = Record(), True
            if job.team.leads:
                job.checkpoints.adopt(self.state)
                history = History(job.checkpoints, self.state, learner.iteration, last, self.options.charts)
            self.state.best_score = job.team.gather(self.state.best_score)[0]
            try:
                while all(job.team.gather(going and not signals)) and not self._finished():
                    going = self._iterate(batches, observer, history)
                self._save("final" if self._finished() else "last", observer)
            finally:
                with contextlib.suppress(OSError):  # which may be what stopped the run
                    history.draw()
        return signals[0] if signals else None

    def _finished(self) -> bool:
        return self._out_of_patience or 0 < self.engine.settings.schedule.max_batches <= self.learner.iteration

    def _iterate(self, batches: OneAhead[tuple[np.ndarray, list[Any]]], observer: Observer, history: Record) -> bool:
        """Returns whether the observer wants more."""
        began, state = time.perf_counter(), self.state
        with self._saving_on_fault(observer):
            batch = next(batches)
        loaded = time.perf_counter()
        result, n = self.learner.step(*batch, batches.peek), self.learner.iteration
        seconds, average = time.perf_counter() - loaded, state.average_loss
        if math.isfinite(result.loss):
            average = state.average_loss = result.loss if average is None else 0.9 * average + 0.1 * result.loss
        average = math.nan if average is None else average
        progress = Progress(
            n, result.loss, average, result.rate, seconds, loaded - began, result.reports, self._figures
        )
        history.add(n, loss=result.loss, average_loss=average, rate=result.rate, seconds=seconds, waited=loaded - began)
        with self._saving_on_fault(observer):
            answer = observer.iteration(progress)
        self._hunger.note(seconds, loaded - began)
        if result.skipped:
            remark(f"Iteration {n} overflowed fp16 and is skipped. The loss scale is now {self.learner.scale.value:g}.")
        if result.healthy:
            self._validate_if_due(observer, history)
            self._save_if_due(observer)
        else:
            self._complain(result)
        return answer is None or bool(answer)

    @contextlib.contextmanager
    def _saving_on_fault(self, observer: Observer) -> Iterator[None]:
        """A lost image, a closed stdout or a failing callback is no reason to lose the work so far."""
        try:
            yield
        except Exception:
            if self.learner.iteration > self._first_iteration:
                self._save("last", observer)
            raise

    def _complain(self, result: StepResult) -> None:
        repairs = f"{result.zeroed:,} non-finite update values were zeroed and {result.replaced:,} weights replaced"
        remark(
            f"Iteration {self.learner.iteration}: the loss is {result.loss:g}; {repairs}. {result.diagnosis}".strip()
        )
        if self.learner.unhealthy >= MOST_UNHEALTHY:
            raise self._diverged(f"values have been non-finite for {MOST_UNHEALTHY} iterations")

    def _diverged(self, sign: str) -> DarknetError:
        remedy = "Nothing more is saved. Lower learning_rate in [net], or add burn_in."
        return DarknetError(f"Training diverged by iteration {self.learner.iteration}: {sign}. {remedy}")

    def _validate_if_due(self, observer: Observer, history: Record) -> None:
        s, state, n = self.engine.settings, self.state, self.learner.iteration
        interval = max(100, self.options.validation_epochs * len(self.job.examples["train"]) // s.batch)
        due = n >= max(state.validated_at + interval, s.schedule.burn_in) or n == s.schedule.max_batches
        if not (self.job.validates and due):
            return
        values = self._sound_values()
        with self._saving_on_fault(observer):
            score, line, self._figures = validate(
                self.job.network, self.job.examples["valid"], self.options.scoring, self.job.team
            )
            self.engine.forget_plans()
            observer.validated(line)
        history.add(n, **self._figures)
        best = -math.inf if state.best_score is None else state.best_score
        state.validated_at = n
        state.stale_validations = 0 if score > best else state.stale_validations + 1
        if score >= best:
            state.best_score = score
            self._save("best", observer, values)
        if self.options.patience and state.stale_validations >= self.options.patience:
            self._out_of_patience, kept = True, self.job.checkpoints.path("best")
            remark(f"Stopping: {state.stale_validations} validations brought no better score. The best is {kept}.")

    def _save_if_due(self, observer: Observer) -> None:
        s, n, source = self.engine.settings, self.learner.iteration, self.job.source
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

    def _save(self, tag: str | int, observer: Observer, values: np.ndarray | None = None) -> None:
        if not self.job.team.leads:
            return
        engine = self.engine
        learner = self.learner
        checkpoints = self.job.checkpoints
        values = self._sound_values() if values is None else values
        self.state.iteration, self.state.adam_steps = learner.iteration, learner.adam_steps
        self.state.loss_scale, arrays = learner.scale.value, {}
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
