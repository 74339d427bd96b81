"""Precision-recall curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from darknet_py.tasks.charts import as_png, lettering


def precision_recall_chart(curves: Sequence[tuple[str, float, np.ndarray, int]]) -> bytes:
    """Each curve is a name, its AP, its hits in order, and its truths. Of many, the best and the worst are named."""
    figure = Figure((9, 6), layout="constrained")
    ranked = sorted(curves, key=lambda curve: -curve[1])
    axes, lines, labels = figure.subplots(), list[Any](), list[str]()
    for rank, (name, ap, hits, truths) in enumerate(ranked):
        recall, precision = hits.cumsum() / truths, hits.cumsum() / np.arange(1, len(hits) + 1)
        if min(rank, len(ranked) - 1 - rank) < 5:
            lines += axes.plot(recall, precision, drawstyle="steps-pre")
            labels.append(f"{name}: AP {ap:.3f}")
        else:
            axes.plot(recall, precision, drawstyle="steps-pre", color="#cccccc", zorder=1)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    for text in figure.legend(lines, labels, loc="outside right upper").get_texts():
        text.set(**lettering(labels))
    return as_png(figure)
