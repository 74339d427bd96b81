"""What a run was started with: recording it, carrying it into a resumption, and saying what has changed."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from darknet_py.datasets.examples import Examples
from darknet_py.formats.cfg import Section, section_text
from darknet_py.support import storage
from darknet_py.support.errors import remark
from darknet_py.support.team import Team
from darknet_py.support.threads import thread_count
from darknet_py.support.version import __version__
from darknet_py.tasks.task import Scoring, Task
from darknet_py.training.options import RunOptions

_KEPT_OPTIONS = ("validate", "patience", "map_epochs", "thresh", "iou_thresh", "points")


@dataclass(frozen=True)
class Conditions:
    """Of a run, as its state file holds them."""

    net: dict[str, str]  # the keys of [net], overrides included
    overridden: dict[str, str | None]  # what the cfg itself says under the keys that were overridden
    layers: str  # a digest of the other sections
    data: str | None  # from the folder of the weights
    chose_backup: bool
    options: dict[str, Any]
    examples: dict[str, str]  # a fingerprint of each split
    judge: str  # a digest of all that the validation score depends on, besides the weights
    machine: dict[str, Any]  # what rounding depends on

    @property
    def overrides(self) -> dict[str, str]:
        return {key: self.net[key] for key in self.overridden}


def conditions_of(
    task: Task, examples: Mapping[str, Examples], options: RunOptions, scoring: Scoring, folder: Path, team: Team
) -> Conditions:
    cfg, backend = task.model.cfg, task.engine.backend
    prints = {split: found.fingerprint() for split, found in examples.items()}
    layers = storage.digest(*map(section_text, cfg.layers))
    return Conditions(
        net={key: option.value for key, option in cfg.net.options.items()},
        overridden=dict(cfg.net.overrides),
        layers=layers,
        data=storage.path_from(folder, options.data) if options.data else None,
        chose_backup=options.backup is not None,
        options={name: getattr(options, name) for name in _KEPT_OPTIONS},
        examples=prints,
        judge=storage.digest(prints.get("valid"), task.size, task.fit, scoring.iou_thresh, scoring.points),
        machine={
            "device": backend.name,
            "precision": backend.precision,
            "threads": thread_count(),
            "ranks": team.size,
            "version": __version__,
        },
    )


def _own(net: Section, key: str) -> str | None:
    return net.options[key].value if key in net else None


def carry_overrides(earlier: Conditions, net: Section) -> None:
    """An override stays, unless the key is overridden anew or has since been edited in the cfg."""
    kept = [key for key, own in earlier.overridden.items() if key not in net.overrides and _own(net, key) == own]
    for key in kept:
        net.override(key, earlier.net[key])
    if kept:
        remark(f"Keeping the run's {', '.join(f'{key}={earlier.net[key]}' for key in kept)}.")


def carry_options(earlier: Conditions, options: RunOptions, weights: Path) -> RunOptions:
    kept = {name: value for name, value in earlier.options.items() if getattr(options, name) is None}
    if options.validate is False:
        kept = {}
    elif options.patience or options.map_epochs:
        kept.pop("validate", None)
    if earlier.data and not options.data:
        kept["data"] = Path(os.path.normpath(weights.parent.resolve() / earlier.data))
        remark(f"Keeping the run's data, {kept['data']}.")
    if earlier.chose_backup and not options.backup:
        kept["backup"] = weights.parent
    return replace(options, **kept)


def changes(earlier: Conditions, now: Conditions) -> Iterator[str]:
    """Those that make the weights, or the choice of the best, differ from an unbroken run's."""
    for old, new in ((earlier.net, now.net), (earlier.machine, now.machine)):
        for key in dict.fromkeys([*old, *new]):
            if old.get(key) != new.get(key):
                yield f"{key} from {old.get(key, 'the default')} to {new.get(key, 'the default')}"
    if earlier.layers != now.layers:
        yield "the cfg's layers"
    if earlier.examples["train"] != now.examples["train"]:
        yield "the training images or labels"
    if earlier.judge != now.judge:
        yield "the validation"
