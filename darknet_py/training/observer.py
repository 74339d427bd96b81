"""What a run tells whoever watches it."""

from pathlib import Path
from typing import NamedTuple


class Start(NamedTuple):
    iteration: int  # those already done
    last_iteration: int  # 0 for a run without an end
    batch: int
    images: int  # in the training set
    detects: bool
    learning_rate: float
    momentum: float
    decay: float
    device: str
    ranks: int
    seed: int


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

    wants_whole_reports = False  # of a detector's validations

    def built(self, layer_table: str) -> None:
        pass

    def started(self, start: Start) -> None:
        pass

    def iteration(self, progress: Progress) -> bool | None:
        """False stops the run."""
        return None

    def validated(self, lines: str) -> None:
        pass

    def charted(self, png: bytes) -> None:
        """On another thread."""

    def saved(self, path: Path) -> None:
        pass

    def ended(self) -> None:
        pass
