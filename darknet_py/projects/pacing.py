"""How many iterations this machine does in a given time."""

import contextlib
import statistics
import time

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Loader
from darknet_py.engine.learner import Learner
from darknet_py.support.workers import OneAhead
from darknet_py.tasks.task import Task

TRIAL_SECONDS, FEWEST_STEPS = 1.5, 3
START_SECONDS = 2  # of a run, with its end
BESIDES = 0.08  # the share of a run that validates and saves


def iterations_in(minutes: float, task: Task, examples: Examples) -> int:
    """By a short trial, after which the weights are as they were."""
    engine, times = task.engine, list[float]()
    values, learner = engine.read_values(), Learner(engine)
    with contextlib.closing(OneAhead(Loader(task, examples, 0).batches(0))) as batches:
        while len(times) <= FEWEST_STEPS or sum(times[1:]) < TRIAL_SECONDS:  # the first makes the plan
            began = time.perf_counter()
            learner.step(*next(batches), batches.peek)
            times.append(time.perf_counter() - began)
    engine.load_values(values, seen=0)
    return max(1, int((60 * minutes - START_SECONDS) * (1 - BESIDES) / statistics.mean(times[1:])))
