"""One iteration: a forward and backward pass for each subdivision, then the update."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.engine.diagnosis import find_non_finite
from darknet_py.engine.scaling import LossScale
from darknet_py.engine.schedule import Freezer, learning_rate
from darknet_py.engine.sharing import GradientSums, RollingStatistics
from darknet_py.engine.step_plan import StepPlan, StepShape
from darknet_py.engine.updater import ema_span, state_arrays
from darknet_py.plan.executable import Executable
from darknet_py.plan.graph import Pass
from darknet_py.support.errors import GpuFullError
from darknet_py.support.team import ALONE, Team

USUAL_BOXES = 64  # for each image, that a plan has room for at first
Truth = Sequence[Any] | np.ndarray
Batch = tuple[np.ndarray, Truth]


class StepResult(NamedTuple):
    loss: float  # per image
    rate: float
    zeroed: int  # non-finite values in the update buffer
    replaced: int  # non-finite weights
    skipped: bool  # the gradients overflowed fp16, and the weights are as they were
    diagnosis: str  # where non-finite values arose, if the iteration before was healthy
    reports: list[str]  # from the detection heads

    @property
    def healthy(self) -> bool:
        return math.isfinite(self.loss) and not (self.zeroed or self.replaced)


def training_bytes(engine: Engine, batch: int, height: int, width: int) -> int:
    """The memory that training takes with `batch` images in a pass, found without allocating it."""
    freeze = Freezer(engine.model.training()).at(2**31)
    plan = StepPlan(engine, StepShape(batch, height, width, True, freeze, LossScale.first(engine)))
    return 4 * _total_floats(engine, Executable(engine.backend, plan.stages, plan.kept))


def _total_floats(engine: Engine, executable: Executable) -> int:
    return executable.floats + engine.model.floats * (1 + len(state_arrays(engine.settings)))


class Learner:
    def __init__(self, engine: Engine, seed: int = 0, team: Team = ALONE) -> None:
        engine.model.check_trainable()
        self.engine, self.seed, self.team = engine, seed, team
        self.iteration = engine.seen // engine.settings.batch  # those completed
        self.adam_steps = 0
        self.scale = LossScale.first(engine)
        self.unhealthy = 0  # iterations in a row
        self.state = {name: engine.backend.allocate(engine.model.floats) for name in state_arrays(engine.settings)}
        if "averages" in self.state:
            self.state["averages"].write(0, engine.read_values())
        self._freezer = Freezer(engine.model.training())
        self._sums = GradientSums(team, self.state["pending"])
        self._bound: tuple[StepPlan, Executable] | None = None
        self._most_boxes = USUAL_BOXES * engine.settings.batch // engine.settings.subdivisions
        self._already_fed: np.ndarray | None = None  # a batch whose first pass has its images

    @property
    def places(self) -> range:
        """Those of a batch that this rank trains on."""
        s = self.engine.settings
        own, mini = self.team.shard(s.subdivisions), s.batch // s.subdivisions
        return range(own.start * mini, own.stop * mini)

    def step(self, images: np.ndarray, truth: Truth, upcoming: Callable[[], Batch | None] = lambda: None) -> StepResult:
        """`images` is this rank's share of a batch, as NHWC bytes or float32, and `truth` has an entry for each.

        `upcoming` gives the next batch if that is ready, to be uploaded while the device works on this one.
        """
        engine, s, n = self.engine, self.engine.settings, self.iteration + 1
        mini = s.batch // s.subdivisions
        height, width = images.shape[1:3]
        for at in range(0, len(truth) if engine.model.heads else 0, mini):
            if (boxes := sum(map(len, truth[at : at + mini]))) > self._most_boxes:
                self._most_boxes = 2 * boxes  # with some to spare, since the plan is made anew
        shape = StepShape(
            mini, height, width, images.dtype == np.uint8, self._freezer.at(n), self.scale, self._most_boxes
        )
        plan, executable = self._plan(shape)

        def feed_ahead() -> None:
            following = upcoming() if self._already_fed is None else None
            if following and (following[0].shape, following[0].dtype) == (images.shape, images.dtype):
                plan.feed_images(executable, following[0][:mini])
                self._already_fed = following[0]

        total, reports = self._add_gradients(plan, executable, images, truth, feed_ahead)
        diagnosis = "" if math.isfinite(total) else self._diagnose(plan, images, truth)

        rate, op = learning_rate(s.schedule, n), plan.updater.op
        executable.send(op.rules, plan.updater.rules(rate, n, self.adam_steps + 1, self.team.leads))
        if op.overflow:  # a non-finite loss is no fault of the scale
            executable.send(op.overflow, np.array([self.scale.can_fall and math.isfinite(total), 0], np.float32))
        executable.stages[-1]()
        repairs, overflow = executable.receive(op.repairs), op.overflow and executable.receive(op.overflow)
        feed_ahead()

        zeroed, replaced = repairs().sum(0, dtype=np.float64).astype(int).tolist()
        skipped = bool(overflow and overflow()[1])
        if zeroed and not diagnosis:
            diagnosis = self._diagnose(plan, images, truth)
        self._rescale(self.scale.after(n, skipped))
        if s.ema_alpha and n == ema_span(s)[1]:
            engine.values.write(0, self.averaged_values())
        engine.weights_changed()
        self.iteration, self.adam_steps, engine.seen = n, self.adam_steps + (not skipped), n * s.batch
        result = StepResult(
            loss=total / s.batch,
            rate=rate,
            zeroed=zeroed,
            replaced=replaced,
            skipped=skipped,
            diagnosis=diagnosis,
            reports=reports,
        )
        self.unhealthy = 0 if result.healthy else self.unhealthy + 1
        return result

    def _add_gradients(
        self, plan: StepPlan, executable: Executable, images: np.ndarray, truth: Truth, meanwhile: Callable[[], None]
    ) -> tuple[float, list[str]]:
        """Returns the batch's cost and the heads' reports. The last backward pass may still be running."""
        s, (forward, *backward, _), places = self.engine.settings, executable.stages, self.places
        total, reports, statistics = 0.0, [], self._statistics.read()
        for index, (part, now) in enumerate(self._passes(images, truth), 1):
            done = places.start + index * len(part)  # of the whole batch
            if self._already_fed is not images:
                plan.feed_images(executable, part)
            self._already_fed = None
            plan.feed_rest(executable, now)
            forward()
            arrivals = [executable.receive(costs) for costs in plan.costs]
            head_losses = plan.head_losses(executable, now, self.iteration * s.batch + done)
            for stage, bucket in zip(backward, plan.buckets, strict=True):
                stage()
                if done == places.stop:
                    self._sums.begin(bucket)
            if done == places.stop:
                meanwhile()
            heads = head_losses()
            costs = [head.cost for head in heads] + [float(wait().sum(dtype=np.float64)) for wait in arrivals]
            # Darknet prints the mean of its heads' costs, and FlowNet the sum over its scales.
            total += sum(costs) / (1 if plan.model.flow_losses else max(len(costs), 1))
            reports += [head.report for head in heads]
        self._sums.finish()
        self._statistics.merge(statistics, s.subdivisions)
        return sum(self.team.gather(total)), reports

    def _rescale(self, scale: LossScale) -> None:
        """The momentum follows. The scale is part of the plan, which the next step makes anew."""
        if scale != self.scale:
            pending = self.state["pending"]
            pending.write(0, pending.read(0, self.engine.model.floats) * np.float32(scale.value / self.scale.value))
            self.scale = scale

    def averaged_values(self) -> np.ndarray:
        """The EMA of the weights, with the live rolling statistics."""
        values = self.engine.read_values()
        averages = self.state["averages"].read(0, self.engine.model.floats)
        for parameter in self.engine.model.parameters:
            if parameter.role != "statistic":
                values[parameter.span] = averages[parameter.span]
        return values

    def _passes(self, images: np.ndarray, truth: Truth) -> Iterator[tuple[np.ndarray, Pass]]:
        s = self.engine.settings
        assert len(images) == len(truth) == len(self.places)
        for at in range(0, len(images), mini := s.batch // s.subdivisions):
            random = np.random.default_rng([self.seed, self.iteration, self.places[at]])
            yield images[at : at + mini], Pass(truth[at : at + mini], random, self.iteration)

    def _diagnose(self, plan: StepPlan, images: np.ndarray, truth: Truth) -> str:
        passes = () if self.unhealthy else self._passes(images, truth)
        try:
            own = next(filter(None, (find_non_finite(self.engine, plan, part, now) for part, now in passes)), "")
        except (GpuFullError, MemoryError):  # it takes as much again as training, and is not worth losing the run for
            own = "There is not enough memory to find the layer where this began."
        return next(filter(None, self.team.gather(own)), "")

    def _plan(self, shape: StepShape) -> tuple[StepPlan, Executable]:
        if self._bound is None or self._bound[0].shape != shape:
            self._bound = self._already_fed = None  # frees the old plan's memory first
            plan = StepPlan(self.engine, shape, shared=self.team.size > 1)
            executable = Executable(self.engine.backend, plan.stages, plan.kept)
            self.engine.require_memory(_total_floats(self.engine, executable), "Raise subdivisions in [net].")
            self.engine.start(executable, plan.model, self.state)
            executable.write(plan.updater.op.chunks, plan.updater.chunk_table)
            if backup := plan.updater.op.backup:
                executable.write(backup, self.state["pending"].read(0, backup.size))
            executable.prepare()
            self._statistics = RollingStatistics(self.team, self.engine.values, plan.forward)
            self._bound = plan, executable
        return self._bound
