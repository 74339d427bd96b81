"""A run's log, in JSON lines, and its chart. Both carry on across a resumption, and neither can end a run."""

import contextlib
import json
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from darknet_py.layers.settings import Settings
from darknet_py.support import storage
from darknet_py.support.errors import remark
from darknet_py.support.outputs import is_signed
from darknet_py.support.workers import Workers
from darknet_py.training.checkpoints import Checkpoints

CHART_SECONDS = 20  # between drawings
CHART_POINTS = 2000  # at most twice as many iterations are kept in memory


class Resumption(NamedTuple):
    iteration: int  # as the run counted it then
    images: int
    changes: list[str]


class Record:
    """Keeps nothing, as on ranks other than the leader."""

    def add(self, iteration: int, **figures: float) -> None:
        pass

    def end(self) -> None:
        pass


def _parsed(line: bytes) -> dict[str, Any]:
    """Empty for a line that a kill cut short."""
    with contextlib.suppress(ValueError):
        if line.endswith(b"\n") and isinstance(record := json.loads(line), dict):
            return record
    return {}


class History(Record):
    def __init__(
        self, checkpoints: Checkpoints, settings: Settings, charts: Sequence[Path], on_chart: Callable[[bytes], None]
    ) -> None:
        self._on_chart = on_chart
        self._checkpoints, self._batch, self._last = checkpoints, settings.batch, settings.schedule.max_batches
        self._path = checkpoints.folder / f"{checkpoints.base}_log.jsonl"
        self._charts = [checkpoints.folder / "chart.png", *charts]
        self._records: list[dict[str, Any]] = []
        self._every, self._drawn_at, self._painter = 1, time.monotonic(), Workers(1)
        self._failed, self._log_is_ours = set[Path](), False

    def begin(self, header: dict[str, Any], resumption: Resumption | None) -> None:
        with self._side_output(self._path):
            earlier = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
            first, lines = _parsed(earlier[0]) if earlier else {}, []
            if resumption and first.get("run") == header["run"]:
                header, lines = header | first, self._lines_before(resumption, earlier[1:])
            else:
                self._checkpoints.make_room(self._path, *filter(Path.is_file, self._charts[:1]))
            if resumption:
                header["resumed"] = [*header.get("resumed", []), resumption._asdict()]
            storage.write_atomically(self._path, [json.dumps(header).encode() + b"\n", *lines])
            self._log_is_ours = True

    def _lines_before(self, resumption: Resumption, lines: list[bytes]) -> list[bytes]:
        """The later iterations are about to be done again. If that will be differently, the whole log is kept too."""
        records = [record for record in map(_parsed, lines) if isinstance(record.get("iteration"), int)]
        for record in records:  # version 0.1 logged no images
            record.setdefault("images", record["iteration"] * resumption.images // max(resumption.iteration, 1))
        kept = [record for record in records if record["images"] <= resumption.images]
        if len(kept) < len(records) and resumption.changes:
            copy = shutil.copy(self._path, self._checkpoints.attic.beside(self._path))
            remark(f"The log went on past these weights. All of it is kept in {copy}.")
        for record in kept:
            self._note(record)
        return [json.dumps(record).encode() + b"\n" for record in kept]

    def add(self, iteration: int, **figures: float) -> None:
        rounded = {key: float(f"{x:.6g}") if math.isfinite(x) else None for key, x in figures.items()}
        record = {"iteration": iteration, "images": iteration * self._batch, **rounded}
        if self._log_is_ours:
            with self._side_output(self._path), self._path.open("a") as file:
                file.write(json.dumps(record) + "\n")
        self._note(record)
        if time.monotonic() - self._drawn_at > CHART_SECONDS:
            self._drawn_at = math.inf  # until this one is done
            self._painter.submit(self._draw, list(self._records))

    def _note(self, record: dict[str, Any]) -> None:
        def charted(record: dict[str, Any]) -> bool:
            return "loss" not in record or record["iteration"] % self._every == 0

        self._records += filter(charted, [record])
        if record["iteration"] > 2 * CHART_POINTS * self._every:
            self._every *= 2
            self._records = list(filter(charted, self._records))

    def end(self) -> None:
        self._painter.close()
        self._draw(self._records)

    def _draw(self, records: list[dict[str, Any]]) -> None:
        picture = b""
        for path in self._charts if records else ():
            with self._side_output(path):
                picture = picture or self._chart(records)
                if path.is_file() and not is_signed(path):
                    self._checkpoints.attic.take(path)
                storage.write_atomically(path, [picture])
        if picture:
            self._on_chart(picture)
        self._drawn_at = time.monotonic()

    def _chart(self, records: list[dict[str, Any]]) -> bytes:
        from darknet_py.training.charts import run_chart

        # In iterations of today's batch, so that a change of batch leaves no fold in the curves.
        records = [record | {"iteration": record["images"] / self._batch} for record in records]
        return run_chart(self._checkpoints.base, records, self._last)

    @contextlib.contextmanager
    def _side_output(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if path not in self._failed:
                remark(f"{path} cannot be written ({getattr(error, 'strerror', None) or error!r}). Training goes on.")
            self._failed.add(path)
