"""The confusion matrix."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from darknet_py.tasks.charts import as_png, lettering

MOST_CLASSES = 30  # more cannot be read in one picture


def confusion_chart(names: Sequence[str], pairs: Mapping[tuple[int, int], int]) -> bytes:
    """From the count of each (true, predicted). Of many classes, those with the most mistakes are shown."""
    images, mistakes = np.zeros((2, len(names)), int)
    for (true, predicted), count in pairs.items():
        images[true] += count
        mistakes[true] += count * (true != predicted)
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES]).tolist()
    counts = np.array([[pairs.get((true, predicted), 0) for predicted in shown] for true in shown])
    fractions, labels = counts / images[shown, None].clip(1), [names[k] for k in shown]
    figure = Figure((4 + 0.33 * len(shown),) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for i, j in np.argwhere(fractions):
        axes.text(
            j,
            i,
            str(counts[i, j]),
            ha="center",
            va="center",
            size=8,
            color="white" if fractions[i, j] > 0.5 else "black",
        )
    axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right", **lettering(labels))
    axes.set_yticks(range(len(shown)), labels, **lettering(labels))
    axes.set(
        xlabel="predicted", ylabel="true", title=f"The {len(shown)} most confused classes" * (len(shown) < len(names))
    )
    return as_png(figure)
