"""Pictures of a run and of a test. Matplotlib is slow to import, so this module is imported when it is needed."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.figure import Figure

from darknet_py.drawing import font_for

SCORES = {"top1": "validation top-1", "map": "validation mAP", "end_point_error": "validation end-point error"}
MOST_CLASSES = 30  # more cannot be read in one picture


def _png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a missing glyph has had its remark
        figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return content.getvalue()


def _lettering(names: Sequence[str]) -> dict[str, Any]:
    """Text properties under which users' names stay text, in any script."""
    paths = dict.fromkeys(font_for(character) for character in "a" + "".join(names))
    for path in paths:
        font_manager.fontManager.addfont(path)
    return {"fontfamily": [font_manager.FontProperties(fname=path).get_name() for path in paths], "parse_math": False}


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
    loss.set_title(title, **_lettering([title]))
    loss.legend(loc="upper right")
    rate.plot(*series("rate"), color="#555555")
    rate.set(xlabel="iteration", ylabel="rate", xlim=(0, max(last_iteration, records[-1]["iteration"])))
    for axes in figure.axes:
        axes.grid(alpha=0.3, which="both")
    return _png(figure)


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
        text.set(**_lettering(labels))
    return _png(figure)


def confusion_chart(names: Sequence[str], pairs: Mapping[tuple[int, int], int]) -> bytes:
    """From the count of each (true, predicted). Of many classes, those with the most mistakes are shown."""
    images, mistakes = np.zeros((2, len(names)), int)
    for (true, predicted), count in pairs.items():
        images[true] += count
        mistakes[true] += count * (true != predicted)
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES]).tolist()
    counts = np.array([[pairs.get((true, predicted), 0) for predicted in shown] for true in shown])
    shares, labels = counts / images[shown, None].clip(1), [names[k] for k in shown]
    figure = Figure((4 + 0.33 * len(shown),) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for i, j in np.argwhere(shares):
        axes.text(
            j, i, str(counts[i, j]), ha="center", va="center", size=8, color="white" if shares[i, j] > 0.5 else "black"
        )
    axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right", **_lettering(labels))
    axes.set_yticks(range(len(shown)), labels, **_lettering(labels))
    axes.set(
        xlabel="predicted", ylabel="true", title=f"The {len(shown)} most confused classes" * (len(shown) < len(names))
    )
    return _png(figure)
