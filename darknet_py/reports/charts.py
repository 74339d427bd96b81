"""The charts of a report, and that of several runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from darknet_py.support.errors import DarknetError
from darknet_py.tasks.charts import as_png, lettering
from darknet_py.training.charts import SCORES


def threshold_chart(scores: np.ndarray, right: np.ndarray, truths: int, detects: bool) -> bytes:
    """What a threshold on the predictions' scores would give."""
    thresholds = np.linspace(0.01, 0.99, 99)
    kept, good = (len(own) - np.searchsorted(np.sort(own), thresholds, "right") for own in (scores, scores[right]))
    precision = np.where(kept, good / kept.clip(1), np.nan)
    curves = {"precision": precision, "recall": good / max(truths, 1), "F1": 2 * good / (kept + truths).clip(1)}
    if not detects:
        curves = {"top-1 among the images kept": precision, "share of the images kept": kept / truths}
    axes = (figure := Figure((9, 6), layout="constrained")).subplots()
    for name, values in curves.items():
        axes.plot(thresholds, values, label=name)
    axes.set(xlabel="threshold on the score", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    return as_png(figure)


def runs_chart(runs: Mapping[str, Mapping[str, np.ndarray]], across: str) -> bytes:
    """Each run has rows of a place `across` and a value, under the log's keys."""
    titles = {"average_loss": "training loss, smoothed", **SCORES, "rate": "rate"}
    keys = [key for key in titles if any(len(series[key]) for series in runs.values())]
    if not keys:
        raise DarknetError("These logs hold no loss, score or rate to draw.")
    figure = Figure((9, 1 + 2.4 * len(keys)), layout="constrained")
    panels = figure.subplots(len(keys), sharex=True, squeeze=False)[:, 0]
    for key, axes in zip(keys, panels, strict=True):
        lines = [axes.plot(*series[key].T, marker="o" * (key in SCORES), markersize=3)[0] for series in runs.values()]
        positive = key == "average_loss" and any((series[key][:, 1] > 0).any() for series in runs.values())
        axes.set(ylabel=titles[key], yscale="log" if positive else "linear")
        axes.grid(alpha=0.3, which="both")
    panels[-1].set(xlabel=across, xlim=(0, None))
    names: Sequence[str] = list(runs)
    for text, name in zip(
        figure.legend(lines, ["x"] * len(lines), loc="outside upper left").get_texts(), names, strict=True
    ):
        text.set(text=name, **lettering(names))  # a label that starts with _ would be left out
    return as_png(figure)
