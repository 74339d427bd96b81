"""A run's log, in JSON lines, and its chart. Both carry on across a resumption."""

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from darknet_py import storage
from darknet_py.training.checkpoints import Checkpoints, RunState

CHART_SECONDS = 20  # between drawings
CHART_POINTS = 2000  # at most twice as many iterations are kept in memory


class Record:
    """Keeps nothing, as on ranks other than the leader."""

    def add(self, iteration: int, **figures: float) -> None:
        pass

    def draw(self) -> None:
        pass


class History(Record):
    def __init__(
        self, checkpoints: Checkpoints, state: RunState, iteration: int, last: int, charts: Sequence[Path]
    ) -> None:
        """Lines from after `iteration` are dropped: those iterations are about to be done again."""
        self._path = checkpoints.folder / f"{checkpoints.base}_log.jsonl"
        self._last = last
        self._title = checkpoints.base
        self._charts = [checkpoints.folder / "chart.png", *charts]
        self._records: list[dict[str, Any]] = []
        self._every, self._drawn_at = 1, time.monotonic()
        header, lines = json.dumps({"run": state.run}).encode() + b"\n", []
        earlier = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        if earlier[:1] != [header]:
            checkpoints.make_room(self._path, *filter(Path.exists, self._charts[:1]))
        for line in earlier[1:] if earlier[:1] == [header] else ():
            try:
                if (record := json.loads(line))["iteration"] <= iteration and line.endswith(b"\n"):
                    lines.append(line)
                    self._note(record)
            except (ValueError, LookupError, TypeError):  # cut short by a kill
                continue
        storage.write_atomically(self._path, [header, *lines])

    def add(self, iteration: int, **figures: float) -> None:
        record = {
            "iteration": iteration,
            **{key: float(f"{x:.6g}") if math.isfinite(x) else None for key, x in figures.items()},
        }
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        self._note(record)
        if time.monotonic() - self._drawn_at > CHART_SECONDS:
            self.draw()

    def _note(self, record: dict[str, Any]) -> None:
        def charted(record: dict[str, Any]) -> bool:
            return "loss" not in record or record["iteration"] % self._every == 0

        self._records += filter(charted, [record])
        if record["iteration"] > 2 * CHART_POINTS * self._every:
            self._every *= 2
            self._records = list(filter(charted, self._records))

    def draw(self) -> None:
        from darknet_py.training.charts import run_chart

        if self._records:
            picture = run_chart(self._title, self._records, self._last)
            for path in self._charts:
                storage.write_atomically(path, [picture])
        self._drawn_at = time.monotonic()
