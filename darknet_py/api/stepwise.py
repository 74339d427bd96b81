"""A network taken apart into the steps that Darknet's own bindings and benchmarks have."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from darknet_py.api.network import Network
from darknet_py.formats.paths import FilePath
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.inference import Image, Inferred

if TYPE_CHECKING:
    from darknet_py.tasks.detect.recall import Recall


class Stepwise(Network):
    def infer(self, images: list[Image]) -> list[Inferred]:
        return list(self._as(Detect).infer(images))

    def candidates(self, inferred: Inferred, thresh: float) -> np.ndarray:
        """Rows of x, y, w, h in fractions of the image, objectness and class scores, before suppression."""
        return self._as(Detect).candidates(inferred, thresh)

    def layer_milliseconds(self) -> list[float]:
        from darknet_py.tasks.layer_times import layer_milliseconds

        return layer_milliseconds(self._task)

    def running_recall(self, data: FilePath) -> Iterator["Recall"]:
        """After each validation image."""
        from darknet_py.projects.refreshing import refresh
        from darknet_py.support.errors import raise_all
        from darknet_py.tasks.detect.recall import running_recall

        task, faults = self._as(Detect), list[str]()
        refresh(Path(data), for_training=False)
        found = task.open_examples(task.open_source(Path(data), task.names), {"valid": None}, False, faults)
        raise_all(faults)
        return running_recall(task, found["valid"])
