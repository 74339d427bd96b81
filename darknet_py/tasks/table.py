"""Which task a network is for."""

from collections.abc import Sequence

from darknet_py.engine.core import Engine
from darknet_py.tasks.classify.task import Classify
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.flow.task import Flow
from darknet_py.tasks.task import Task


def task_for(engine: Engine, names: Sequence[str] = ()) -> Task:
    """By its last layers."""
    kind = Detect if engine.model.heads else Flow if engine.model.flow_losses else Classify
    return kind(engine, names)
