"""`compare`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from darknet_py.formats.paths import FilePath
from darknet_py.reports.runs import RunSummary, find_log, read_run
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import Outputs, is_signed

__all__ = ["RunSummary", "compare"]


def compare(runs: Sequence[FilePath], *, plot: FilePath | None = None) -> list[RunSummary]:
    """Each run is a log, a backup folder or a project. `plot` is a PNG file in which to overlay their curves."""
    if isinstance(runs, str | Path) or not runs:
        raise DarknetError("Give a list of runs: logs, backup folders or projects.")
    logs = {str(run): find_log(Path(run)) for run in runs}
    read = {name: read_run(log) for name, log in logs.items()}
    if plot:
        from darknet_py.reports.charts import runs_chart

        if Path(plot).suffix.lower() != ".png":
            raise DarknetError(f"{plot}: the plot's name must end in .png.")
        (outputs := Outputs(logs.values())).claim(Path(plot), is_signed)
        by_images = not any(np.isnan(rows).any() for _, curves in read.values() for rows in curves.values())
        shown = {
            name: {key: rows[:, [int(by_images), 2]] for key, rows in own.items()} for name, (_, own) in read.items()
        }
        outputs.make_room()
        storage.write_atomically(Path(plot), [runs_chart(shown, "images seen" if by_images else "iteration")])
    return [summary for summary, _ in read.values()]
