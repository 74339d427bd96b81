"""A training run: its start or resumption, the loop, and when to save or stop."""

import contextlib
import math
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.datasets.loader import Loader
from darknet_py.datasets.shelf import Shelf
from darknet_py.engine.learner import Learner, StepResult
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.signals import deferred_signals
from darknet_py.support.team import ALONE, Team
from darknet_py.support.version import __version__
from darknet_py.support.workers import OneAhead
from darknet_py.tasks.task import Evaluation, Task
from darknet_py.training.checkpoints import RunState
from darknet_py.training.data_wait import DataWaitMonitor
from darknet_py.training.history import History, Record, Resumption
from darknet_py.training.observer import Observer, Progress, Start
from darknet_py.training.options import VALIDATION_EPOCHS
from darknet_py.training.preflight import Job
from darknet_py.training.resuming import changes, conditions_of
from darknet_py.training.saver import Saver, diverged

MOST_UNHEALTHY = 10  # non-finite iterations in a row that end a run


def validate(task: Task, job: Job, team: Team) -> Evaluation:
    examples = job.examples["valid"]
    own = list(task.measure(examples.part(team.shard(len(examples))), job.scoring))
    return task.summarize([measure for part in team.gather(own) for measure in part], examples, job.scoring)


class Run:
    def __init__(self, job: Job) -> None:
        self.job, self.options, self.engine = job, job.options, job.task.engine
        engine, options = self.engine, self.options
        seed = int.from_bytes(os.urandom(3)) if options.seed is None else options.seed
        seed = job.team.gather(seed)[0]
        covered = engine.load(job.weights, needed=0, seed=seed)
        layers = len(engine.model.layers)
        if job.weights and covered < layers:
            remark(f"Loaded {covered} of {layers} layers from {job.weights}, as a backbone. The rest start at random.")
        engine.seen = engine.seen if job.resumes else 0
        saved = job.saved if engine.seen else None
        self.state = replace(saved, arrays={}) if saved else RunState(os.urandom(8).hex(), seed)
        own = conditions_of(job.task, job.examples, options, job.scoring, job.checkpoints.folder, job.team)
        self._conditions = self.state.conditions = job.team.gather(own)[0]  # only the leader has decoded the images
        self.state.seed = self.state.seed if options.seed is None else seed
        self.learner = Learner(engine, self.state.seed, job.team)
        self._first_iteration = self.learner.iteration
        self._out_of_patience = False
        self._figures = dict[str, float]()
        self._data_wait = DataWaitMonitor()
        self._saver = Saver(job, self.learner)
        if job.validates:
            job.examples["valid"].shelf = Shelf()
        if saved:
            self._restore(saved)
        if job.team.size > 1:
            self._require_agreement()
        self._resumption = self._announce(saved) if engine.seen else None

    def _announce(self, saved: RunState | None) -> Resumption:
        differences = ["no momentum"]
        how = "without its momentum, as no state file goes with the weights"
        if saved:
            differences = list(changes(saved.conditions, self._conditions)) if saved.conditions else []
            if not saved.conditions and saved.iteration != self.learner.iteration:
                differences.append("batch")
            if saved.seed != self.state.seed:
                differences.append(f"seed from {saved.seed} to {self.state.seed}")
            how = "exactly as it stopped"
            if differences:
                how = f"with its momentum, but these have changed: {'; '.join(differences)}"
            elif not saved.conditions:
                how += ", if it is given the same cfg, data and options: its state file does not record them"
        remark(f"Resuming after iteration {self.learner.iteration}, {how}.")
        return Resumption(saved.iteration if saved else self.learner.iteration, self.engine.seen, differences)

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
        model = self.engine.model
        if any(len(array) != sum(p.tensor.size for p in model.parameters) for array in state.arrays.values()):
            raise DarknetError(f"{self.job.weights}: its state file is for another network. Pass -clear to ignore it.")
        self.learner.scale = self.learner.scale.resumed(state.loss_scale)
        for name in self.learner.state.keys() & state.arrays.keys():
            values, at = np.zeros(model.floats, np.float32), 0
            for parameter in model.parameters:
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
        job, learner = self.job, self.learner
        loader = Loader(job.task, job.examples["train"], self.state.seed)
        with (
            job.checkpoints if job.team.leads else contextlib.nullcontext(),
            contextlib.closing(OneAhead(loader.batches(learner.iteration, learner.places))) as batches,
            deferred_signals() as signals,
        ):
            history, going = self._take_over_files(observer) if job.team.leads else Record(), True
            self.state = job.team.gather(self.state)[0]
            self._report_start(observer)
            self._saver.announce = observer.saved
            try:
                while all(job.team.gather(going and not signals)) and not self._finished():
                    going = self._iterate(batches, observer, history)
                self._saver.finish()
                self._save("final" if self._finished() else "last")
            finally:
                try:
                    self._saver.finish()
                finally:
                    observer.ended()
                    history.end()
        return signals[0] if signals else None

    def _take_over_files(self, observer: Observer) -> History:
        job, state, checkpoints = self.job, self.state, self.job.checkpoints
        if (last := checkpoints.unfinished()) and (
            not job.saved or (last.run == state.run and last.iteration > state.iteration)
        ):
            remark(
                f"{checkpoints.path('last')} is from a run that stopped after iteration {last.iteration}, and this one "
                f"starts from iteration {self.learner.iteration}. To go on instead, press Ctrl-C and train from that "
                "file."
            )
        self._take_over_best(checkpoints.adopt(state))
        state.validated_at = min(state.validated_at, self.learner.iteration)  # a larger batch lowers the count
        header = {
            "run": state.run,
            "seed": state.seed,
            "cfg": str(job.task.model.cfg.path),
            "overrides": self._conditions.overrides,
            "data": job.options.data and str(job.options.data),
            "weights": job.weights and str(job.weights),
            "version": __version__,
        }
        history = History(checkpoints, self.engine.settings, job.options.charts, observer.charted)
        history.begin(header, self._resumption)
        return history

    def _take_over_best(self, best: RunState | None) -> None:
        """A resumed run must beat its own best, but only a score from the same validation can be compared."""
        job, state, judge = self.job, self.state, self._conditions.judge
        if job.saved and job.saved.conditions and job.saved.conditions.judge != judge:
            state.best_score, state.stale_validations = None, 0
        if not best or not job.validates:
            return
        if best.conditions and best.conditions.judge != judge:
            state.best_score = None
            remark(f"{job.checkpoints.path('best')} was chosen by another validation. The next one starts afresh.")
            return
        state.best_score = best.best_score if best.conditions else self._score_of(job.checkpoints.path("best"))
        job.checkpoints.may_replace("best")

    def _score_of(self, weights: Path) -> float:
        values, seen = self.engine.read_values(), self.engine.seen
        self.engine.load(weights)
        score = validate(self.job.task, self.job, ALONE).score
        self.engine.load_values(values, seen)
        return score

    def _report_start(self, observer: Observer) -> None:
        job, s, backend = self.job, self.engine.settings, self.engine.backend
        if job.source.is_sample:
            place = job.checkpoints.folder
            remark(f"No --data given: training on the embedded sample of Fashion-MNIST, and saving to {place}/.")
        observer.started(
            Start(
                iteration=self.learner.iteration,
                last_iteration=s.schedule.max_batches,
                batch=s.batch,
                images=len(job.examples["train"]),
                detects=bool(job.task.model.heads),
                learning_rate=s.schedule.learning_rate,
                momentum=s.momentum,
                decay=s.decay,
                device=backend.name + f" in {backend.precision}" * (backend.precision != "fp32"),
                ranks=job.team.size,
                seed=self.state.seed,
            )
        )

    def _finished(self) -> bool:
        return self._out_of_patience or 0 < self.engine.settings.schedule.max_batches <= self.learner.iteration

    def _iterate(self, batches: OneAhead[tuple[np.ndarray, list[Any]]], observer: Observer, history: Record) -> bool:
        """Returns whether the observer wants more."""
        self._saver.poll()
        began, state = time.perf_counter(), self.state
        with self._saving_on_fault():
            batch = next(batches)
        loaded = time.perf_counter()
        result, n = self.learner.step(*batch, batches.peek), self.learner.iteration
        seconds, average = time.perf_counter() - loaded, state.average_loss
        if math.isfinite(result.loss):
            average = state.average_loss = result.loss if average is None else 0.9 * average + 0.1 * result.loss
        average = math.nan if average is None else average
        progress = Progress(
            iteration=n,
            loss=result.loss,
            average_loss=average,
            rate=result.rate,
            seconds=seconds,
            waited=loaded - began,
            reports=result.reports,
            validation=self._figures,
        )
        history.add(n, loss=result.loss, average_loss=average, rate=result.rate, seconds=seconds, waited=loaded - began)
        with self._saving_on_fault():
            answer = observer.iteration(progress)
        self._data_wait.note(seconds, loaded - began)
        if result.skipped:
            remark(f"Iteration {n} overflowed fp16 and is skipped. The loss scale is now {self.learner.scale.value:g}.")
        if result.healthy:
            self._validate_if_due(observer, history)
            self._save_if_due()
        else:
            self._complain(result)
        return answer is None or bool(answer)

    @contextlib.contextmanager
    def _saving_on_fault(self) -> Iterator[None]:
        """A lost image, a closed stdout or a failing callback is no reason to lose the work so far."""
        try:
            yield
        except Exception:
            if self.learner.iteration > self._first_iteration:
                self._save("last")
            raise

    def _complain(self, result: StepResult) -> None:
        repairs = f"{result.zeroed:,} non-finite update values were zeroed and {result.replaced:,} weights replaced"
        remark(
            f"Iteration {self.learner.iteration}: the loss is {result.loss:g}; {repairs}. {result.diagnosis}".strip()
        )
        if self.learner.unhealthy >= MOST_UNHEALTHY:
            raise diverged(self.learner.iteration, f"values have been non-finite for {MOST_UNHEALTHY} iterations")

    def _validate_if_due(self, observer: Observer, history: Record) -> None:
        s, state, n = self.engine.settings, self.state, self.learner.iteration
        interval = max(100, (self.options.map_epochs or VALIDATION_EPOCHS) * len(self.job.examples["train"]) // s.batch)
        due = n >= max(state.validated_at + interval, s.schedule.burn_in) or n == s.schedule.max_batches
        if not (self.job.validates and due):
            return
        self._saver.require_sound(self.engine.read_values(), n, self.learner.unhealthy)
        with self._saving_on_fault():
            evaluation = validate(self.job.task, self.job, self.job.team)
            score, self._figures = evaluation.score, evaluation.log_figures()
            self.engine.forget_plans()
            lines = evaluation.training_line()
            if observer.wants_whole_reports and self.engine.model.heads:  # which has all but the last line
                lines = f"{evaluation.report()}\n\n{lines.splitlines()[-1]}"
            observer.validated(lines)
        history.add(n, **self._figures)
        best = -math.inf if state.best_score is None else state.best_score
        state.validated_at = n
        state.stale_validations = 0 if score > best else state.stale_validations + 1
        if score >= best:
            state.best_score = score
            self._save("best")
        if self.options.patience and state.stale_validations >= self.options.patience:
            self._out_of_patience, kept = True, self.job.checkpoints.path("best")
            remark(f"Stopping: {state.stale_validations} validations brought no better score. The best is {kept}.")

    def _save_if_due(self) -> None:
        s, n, source = self.engine.settings, self.learner.iteration, self.job.source
        sparse = self.engine.model.heads and s.schedule.max_batches >= 10000
        if n % source.integer("saveweights", 10000 if sparse else 1000) == 0 and not source.is_sample:
            self._save(n)
        if n % source.integer("savelast", 100) == 0:
            self._save("last")

    def _save(self, tag: str | int) -> None:
        if self.job.team.leads:
            self._saver.begin(tag, self.state)
