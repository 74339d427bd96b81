"""The chart of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from darknet_py.tasks.charts import as_png, lettering

SCORES = {"top1": "validation top-1", "map": "validation mAP", "end_point_error": "validation end-point error"}


def run_chart(title: str, records: Sequence[dict[str, Any]], last_iteration: int) -> bytes:
    def series(key: str) -> np.ndarray:
        return np.array([(r["iteration"], r[key]) for r in records if r.get(key) is not None]).reshape(-1, 2).T

    score = next((key for key in SCORES if series(key).size), None)
    figure = Figure((9, 7.5), layout="constrained")
    loss, *others, rate = figure.subplots(2 + bool(score), sharex=True, height_ratios=[3, *[2] * bool(score), 1])
    loss.plot(*series("loss"), color="#b8cfe5", linewidth=0.6, label="training")
    loss.plot(*series("average_loss"), color="#1f5f9e", label="training, smoothed")
    if score:
        others[0].plot(*series(score), "o-", color="#2a8a4a", markersize=4)
        others[0].set_ylabel(SCORES[score])
        others[0].annotate(
            f"{series(score)[1, -1]:.4f}", series(score)[:, -1], (-4, -14), textcoords="offset points", ha="right"
        )
    if series("validation_loss").size:
        loss.plot(*series("validation_loss"), "o-", color="#d9741a", markersize=4, label="validation")
    loss.set(ylabel="loss", yscale="log" if (series("loss")[1] > 0).any() else "linear")
    for set_formatter in (loss.yaxis.set_major_formatter, loss.yaxis.set_minor_formatter):
        set_formatter(ticker.LogFormatter(labelOnlyBase=False, minor_thresholds=(2, 0.5)))
    loss.set_title(title, **lettering([title]))
    loss.legend(loc="upper right")
    rate.plot(*series("rate"), color="#555555")
    rate.set(xlabel="iteration", ylabel="rate", xlim=(0, max(last_iteration, records[-1]["iteration"])))
    for axes in figure.axes:
        axes.grid(alpha=0.3, which="both")
    return as_png(figure)
