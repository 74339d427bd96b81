"""What a user asks of a run, besides its cfg."""

from dataclasses import dataclass
from pathlib import Path

from darknet_py.formats.cfg import Section
from darknet_py.support.errors import remark

VALIDATION_EPOCHS = 4  # Darknet's


@dataclass(frozen=True)
class RunOptions:
    """None means that of the run being resumed, or else the default."""

    data: Path | None = None
    backup: Path | None = None
    seed: int | None = None
    clear: bool = False
    validate: bool | None = None
    patience: int | None = None  # validations without a better score that end the run
    map_epochs: int | None = None
    thresh: float | None = None
    iou_thresh: float | None = None
    points: int | None = None
    charts: tuple[Path, ...] = ()  # more places to draw the chart


def fit_warm_up(net: Section) -> None:
    """A run that is cut to less than the cfg's burn_in would never reach its rate. It warms up for a tenth instead."""
    last, burn_in = net.integer("max_batches", 0), net.integer("burn_in", 0)
    if 0 < last <= burn_in and "max_batches" in net.overrides and "burn_in" not in net.overrides:
        net.override("burn_in", last // 10)
        remark(f"Shortened burn_in from {burn_in} to {last // 10}, for a run of {last} iterations.")
    elif 0 < last <= burn_in:
        net.remark("burn_in", f"the run ends at iteration {last}, before its rate has risen. Lower burn_in.")
