"""Reads runs' logs, to compare them."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.formats.text import read_lines
from darknet_py.support.errors import DarknetError

SCORE_SIGNS = {"top1": 1, "map": 1, "end_point_error": -1}  # 1 if higher is better
MOST_POINTS = 2000  # of a curve


class RunSummary(NamedTuple):
    log: Path
    iterations: int
    minutes: float  # of its iterations
    measure: str  # top1, map or end_point_error; "" if it never validated
    best: float | None
    best_at: int | None  # the iteration
    last: float | None


def find_log(place: Path) -> Path:
    """A log, or the one in a backup folder or a project."""
    if not place.is_dir():
        return place
    logs = sorted(place.glob("*_log.jsonl")) or sorted(place.glob("backup/*_log.jsonl"))
    if len(logs) != 1:
        found = f"has {len(logs)} logs, such as {logs[0].name}. Name one" if logs else "has no *_log.jsonl. Train first"
        raise DarknetError(f"{place}: {found}.")
    return logs[0]


def _records(log: Path) -> list[dict[str, float]]:
    lines, records = (
        [(number, line) for number, line in read_lines(log, most=4 << 30) if line],
        list[dict[str, float]](),
    )
    for number, line in lines:
        try:
            fields = json.loads(line).items()
        except (ValueError, AttributeError, RecursionError):
            if number == lines[-1][0] and records:  # cut short by a kill, or still being written
                break
            raise DarknetError(f"{log}:{number}: is not a line of a run's log. Name a *_log.jsonl file.") from None
        records.append({key: x for key, x in fields if isinstance(x, int | float) and math.isfinite(x)})
    if not (records := [record for record in records if "iteration" in record]):
        raise DarknetError(f"{log}: holds no iteration. Name the *_log.jsonl file of a run that has trained.")
    return records


def read_run(log: Path) -> tuple[RunSummary, dict[str, np.ndarray]]:
    """With rows of iteration, images seen and value, for each curve. Version 0.1 logged no images, so those are NaN."""
    records = _records(log)
    curves = {
        key: np.reshape([(r["iteration"], r.get("images", math.nan), r[key]) for r in records if key in r], (-1, 3))
        for key in ("average_loss", "rate", *SCORE_SIGNS)
    }
    seconds = sum(record.get("seconds", 0) + record.get("waited", 0) for record in records)
    summary = RunSummary(log, int(records[-1]["iteration"]), seconds / 60, "", None, None, None)
    if measure := next((key for key in SCORE_SIGNS if len(curves[key])), ""):
        at, _, best = curves[measure][(SCORE_SIGNS[measure] * curves[measure][:, 2]).argmax()].tolist()
        summary = summary._replace(measure=measure, best=best, best_at=int(at), last=float(curves[measure][-1, 2]))
    return summary, {key: rows[:: len(rows) // MOST_POINTS + 1] for key, rows in curves.items()}
