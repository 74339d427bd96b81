"""Fits a classifier's new last layer to the pretrained features, in closed form, before any training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.heads.head import softmax
from darknet_py.layers.layer import Layer
from darknet_py.support.errors import DarknetError
from darknet_py.support.progress import with_bar
from darknet_py.tasks.inference import stream
from darknet_py.tasks.table import task_for
from darknet_py.tasks.task import FITS

MOST_IMAGES, EACH_CLASS = 4000, 20  # more would add little. The second wins, with many classes
MOST_FEATURES = 4096
PENALTIES = (0.1, 0.3, 1, 3, 10)  # times the features' mean variance


class Fit(NamedTuple):
    weights: np.ndarray  # [feature][class]
    bias: np.ndarray
    accuracy: float  # on each image, had it been left out


def ridge(features: np.ndarray, labels: np.ndarray, classes: int) -> Fit:
    """The penalty, and the scale that makes logits of the scores, are those that do best on images left out."""
    mean, spread = features.mean(0, dtype=np.float64), features.std(0) + 0.1 * features.std() + 1e-12
    x, wanted = (features - mean) / spread, np.eye(classes)[labels]
    prior = wanted.mean(0)
    variances, axes = np.linalg.eigh(x.T @ x)
    x, fits = x @ axes, []
    for penalty in PENALTIES:
        shrink = 1 / (variances + penalty * variances.mean() + 1e-12)
        solved = shrink[:, None] * (x.T @ (wanted - prior))
        pull = ((x * x) @ shrink + 1 / len(x)).clip(max=0.999)[:, None]  # of an image on its own score
        left_out = (x @ solved + prior - pull * wanted) / (1 - pull)
        for scale in np.geomspace(1, 40, 12):
            loss = -np.log(softmax(scale * left_out)[np.arange(len(x)), labels] + 1e-9).mean()
            fits.append((loss, scale, solved, float((left_out.argmax(1) == labels).mean())))
    _, scale, solved, accuracy = min(fits, key=lambda fit: fit[0])
    weights = scale * axes @ solved / spread[:, None]
    return Fit(weights, scale * prior - mean @ weights, accuracy)


def _is_linear(engine: Engine, layer: Layer) -> bool:
    """Whether the logits are its weights times the mean of its input."""
    after = [other.kind for other in engine.model.layers[layer.index + 1 :] if other.kind not in ("cost", "dropout")]
    plain = layer.section.text("activation") == "linear" and len(layer.parameters) == 2
    pooled = after == ["avgpool", "softmax"] or (after == ["softmax"] and layer.x.shape[1:3] == (1, 1))
    pointwise = plain and layer.parameters[1].tensor.size == layer.x.channels * layer.y.channels
    return pooled and pointwise and layer.index > 0 and layer.x.channels <= MOST_FEATURES


def fit_last_layer(engine: Engine, layer: Layer, images: Sequence[str], labels: Sequence[int]) -> float | None:
    """Returns the accuracy to expect, or None if the layer cannot be fitted this way."""
    if not _is_linear(engine, layer):
        return None
    classes, by_class = layer.y.channels, np.argsort(labels, kind="stable")
    each = max(EACH_CLASS, math.ceil(MOST_IMAGES / classes))
    ranks = np.arange(len(labels)) - np.searchsorted(np.take(labels, by_class), np.take(labels, by_class))
    chosen = {images[index]: labels[index] for index in by_class[(ranks < each) | (len(labels) <= MOST_IMAGES)]}
    unread: list[DarknetError] = []  # which `new` reports later, with the other faults
    results = stream(engine, list(chosen), FITS[task_for(engine).fit], [layer.index - 1], on_error=unread.append)
    pairs = [(own.outputs[0].mean((0, 1)), chosen[str(own.source)]) for own in with_bar(results, len(chosen))]
    if len(pairs) <= classes:
        return None
    features, truth = map(np.array, zip(*pairs, strict=True))
    fit, values = ridge(features, truth, classes), engine.read_values()
    bias, weights = layer.parameters
    values[bias.span], values[weights.span] = fit.bias, fit.weights.ravel()
    engine.load_values(values, seen=0)
    return fit.accuracy
