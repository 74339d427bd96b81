"""What a new project takes from pretrained weights: their layers, the filters of known classes, and their split."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from darknet_py.datasets.source import open_source
from darknet_py.engine.core import Engine
from darknet_py.formats.images import read_image
from darknet_py.formats.paths import is_project
from darknet_py.layers.heads import FRESH_OBJECTNESS
from darknet_py.projects.filling import read_lists
from darknet_py.projects.gathering import picture_of
from darknet_py.projects.manifest import read_entries
from darknet_py.projects.recipe import NEW_CLASS, OutputLayer
from darknet_py.support.errors import DarknetError
from darknet_py.tasks.resizing import stretch

MEASURED_IMAGES = 8


def known_classes(names: Sequence[str], trained: Sequence[str]) -> list[int]:
    """For each name, its class in the trained network or NEW_CLASS. Case matters only where it tells names apart."""
    exact = {name: index for index, name in reversed(list(enumerate(trained)))}
    loose = {name.casefold(): index for name, index in exact.items() if name not in names}
    return [exact.get(name, loose.get(name.casefold(), NEW_CLASS)) for name in names]


def copy_weights(old: Engine, covered: int, new: Engine, outputs: Mapping[int, OutputLayer]) -> int:
    """Returns how many layers were kept, whole or in part."""
    before, after, kept = old.read_values(), new.read_values(), 0
    for source, target in zip(old.model.layers[:covered], new.model.layers, strict=False):
        pairs, output = list(zip(source.parameters, target.parameters, strict=True)), outputs.get(source.index)
        if output and output.keeps_any:
            for theirs, ours in pairs:
                filters = before[theirs.span].reshape(-1, theirs.tensor.channels)  # which are the last axis
                after[ours.span] = _chosen_filters(filters, output, ours.role).ravel()
        elif pairs and not output and all(theirs.file_shape == ours.file_shape for theirs, ours in pairs):
            for theirs, ours in pairs:
                after[ours.span] = before[theirs.span]
        else:
            continue
        kept += 1
    new.load_values(after, seen=0)
    return kept


def _chosen_filters(filters: np.ndarray, output: OutputLayer, role: str) -> np.ndarray:
    """A new class starts out unlikely, so that the model is as good as it was on the others."""
    chosen, fresh = filters[:, output.filters], output.filters == NEW_CLASS
    if output.competing is None and role in ("weights", "bias"):
        chosen[:, fresh] = FRESH_OBJECTNESS if role == "bias" else 0
    else:  # under a softmax, a logit below the mean of the others never wins
        others = filters if output.competing is None else filters[:, output.competing]
        chosen[:, fresh] = others.mean(1, keepdims=True) - (2 if role == "bias" else 0)
    return chosen


def temper(engine: Engine, outputs: Mapping[int, OutputLayer], images: Sequence[str]) -> None:
    """Pretrained features can be far larger than a new network's. A layer that learns on top of them would then
    overshoot, and wreck them in the first iterations. Its rate, and its weights if they are random, are scaled as if
    the features were of size 1.
    """
    s, some = engine.settings, images[:: math.ceil(len(images) / MEASURED_IMAGES)]
    batch = np.stack([stretch(read_image(Path(image), s.channels), s.width, s.height) for image in some])
    values = engine.read_values()
    for layer in (engine.model.layers[index] for index in sorted(outputs) if index):
        size = math.sqrt(np.square(engine.infer(batch, [layer.index - 1])[0], dtype=np.float64).mean())
        if 1 < size < math.inf and not layer.section.flag("batch_normalize"):
            layer.section.change(learning_rate=f"{size ** (-1 if s.adam and layer.kind != 'connected' else -2):.2g}")
            for parameter in layer.parameters if not outputs[layer.index].keeps_any else ():
                values[parameter.span] /= np.float32(size if parameter.role == "weights" else 1)
    engine.load_values(values, seen=0)


def project_of(weights: Path) -> Path | None:
    """The project that these weights lie in, if any."""
    folders = (weights.parent, *weights.absolute().parents[1:3])
    return next(
        (f for f in folders if all((f / name).is_file() for name in ("net.data", "net.cfg", "train.txt"))), None
    )


def sides_in(project: Path) -> dict[str, str]:
    """By digest. A model must not be scored on images that it has been trained on."""
    if is_project(project):
        listed = {line: side for side, lines in reversed(read_lists(project).items()) for line in lines}
        pairs = [(entry.picture.digest, listed.get(entry.file, entry.side)) for entry in read_entries(project)]
    else:
        source, pairs = open_source(project / "net.data", by_class=False), []
        for side in filter(source.has, ("train", "valid")):
            listing = source.listing(side)
            for _, name in listing.entries:
                with contextlib.suppress(OSError, DarknetError):  # it has gone since
                    pairs.append((picture_of(listing.locator(name)).digest, side))
    return dict(sorted(pairs, key=lambda pair: pair[1] == "train"))
