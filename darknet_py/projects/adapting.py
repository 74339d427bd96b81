"""Makes a project's network from the one that it is to be like: its size, outputs, weights and schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.engine.core import Engine
from darknet_py.formats.data import names_beside
from darknet_py.formats.images import read_image
from darknet_py.layers.layer import Mode
from darknet_py.layers.model import Model
from darknet_py.projects import inheriting, pacing, probing, recipe
from darknet_py.projects.account import Account
from darknet_py.projects.gathering import Item
from darknet_py.projects.recentring import recentre
from darknet_py.tasks.table import task_for
from darknet_py.tasks.task import Task

RECENTRING_BATCH, RECENTRING_BATCHES = 8, 32


@dataclass(frozen=True)
class Start:
    """The network that a project is made like."""

    task: Task
    weights: Path | None
    names: Path | None  # of the classes that the weights have learned
    origin: str = ""  # a line for the account
    minutes: float | None = None  # that training should take


def _examples(items: Sequence[Item], classes: Mapping[str, int], model: Model) -> Examples:
    def rows(item: Item) -> np.ndarray:
        boxes = [(classes[name], (a + c) / 2, (b + d) / 2, c - a, d - b) for name, (a, b, c, d), _ in item.boxes]
        return np.array(boxes, np.float32).reshape(-1, 5)

    paths, channels = [item.image for item in items], model.settings.channels
    truth = [rows(item) if model.heads else classes[item.class_name] for item in items]
    pixels = sum(item.picture.header.width * item.picture.header.height for item in items)
    return Examples(paths, truth, lambda index: read_image(Path(paths[index]), channels), True, channels * pixels)


def _rebuilt(engine: Engine) -> Engine:
    """After a change to its cfg that leaves the parameters as they are."""
    (other := Engine(Model(engine.model.cfg), engine.backend)).load_values(engine.read_values(), seen=0)
    return other


def _recentre(engine: Engine, examples: Examples) -> None:
    """On pictures as training will show them."""
    task, random = task_for(_rebuilt(engine)), Random(0)

    def batch() -> np.ndarray:
        indices = random.choices(range(len(examples)), k=RECENTRING_BATCH)
        return np.stack([task.augment(examples, index, random, task.size, 0)[0] for index in indices]) / np.float32(255)

    recentre(engine, (batch() for _ in range(RECENTRING_BATCHES)), Mode(RECENTRING_BATCH, *task.size[::-1]))


def make_network(
    like: Start, covered: int, known: list[int], items: Sequence[Item], classes: Mapping[str, int], account: Account
) -> Engine:
    """`known` has each class's number in the weights, of which `covered` layers were loaded."""
    old, model = like.task.engine, like.task.model
    examples, kept_classes = _examples(items, classes, model), sum(index != recipe.NEW_CLASS for index in known)
    same_work = 2 * kept_classes >= max(len(known), model.classes)  # ImageNet has a daisy only by chance
    # Weights that `new` has tuned with Adam would not bear SGD's rate. Their features flatter the images that they saw.
    tuned = same_work and not model.heads and model.cfg.net.flag("adam")
    tuned_whole = tuned and not any("stopbackward" in section.options for section in model.cfg.layers[1:])
    sizes = np.zeros((0, 2))
    if model.heads:
        pictures = np.array([item.picture.header.upright_size for item in items])
        sizes, owners = np.concatenate(examples.truth)[:, 3:], np.repeat(pictures, list(map(len, examples.truth)), 0)
        model = model if kept_classes else recipe.set_input(model, owners, sizes)  # kept anchors are for the old size
        s, views = model.settings, float(len(items))
        if s.tiles:
            sizes = (sizes * np.maximum(owners / (s.width, s.height), 1)).clip(max=1)
            views = float(np.maximum(pictures.prod(1) / (s.width * s.height), 1).sum())
            account.outcome.append(f"It sees {s.width}x{s.height} tiles at full resolution, as suits small objects.")
        recipe.set_for_detector(model, min(views, max(len(items), len(sizes))), len(known), bool(like.weights))
    else:
        recipe.set_for_classifier(model, len(items), bool(like.weights))
    outputs = recipe.set_outputs(model, known, sizes)
    (engine := Engine(Model(model.cfg), old.backend)).load(None)
    engine.model.check_trainable()
    if like.weights:
        layers = sum(bool(layer.parameters) for layer in engine.model.layers)
        line = f"Kept {inheriting.copy_weights(old, covered, engine, outputs)} of {layers} layers of weights"
        last, accuracy = engine.model.layers[max(outputs)], None
        refits = not same_work or (tuned and min(examples.class_counts(len(known))) >= recipe.FEWEST_TO_FIT)
        if not model.heads and refits and covered >= last.index:
            accuracy = probing.fit_last_layer(engine, last, examples.paths, examples.truth)
        if accuracy is not None:
            trained = recipe.set_fine_tuning(engine, last, len(items), accuracy, tuned_whole)
            _recentre(engine, examples)
            line = f"Fitted the last layer: {accuracy:.0%} top-1 on training images left out. Training tunes {trained}"
        else:
            if tuned:
                recipe.set_fine_tuning(engine, last, len(items), recipe.SUITED, tuned_whole)
                _recentre(engine := _rebuilt(engine), examples)
            inheriting.temper(engine, outputs, examples.paths)
            if kept_classes:
                line += f", with the filters of the {kept_classes} classes that they know"
            elif covered == len(old.model.layers) and not (like.names or names_beside(like.weights)):
                line += ". If they know some of these classes, --weights-names keeps those too"
        account.outcome.append(f"{line}.")
    if model.heads:
        recipe.set_adam_rate(
            engine, recipe.KEPT_STEP if kept_classes else recipe.STEP if like.weights else recipe.FRESH_STEP
        )
    recipe.set_subdivisions(task_for(_rebuilt(engine)))
    if like.minutes:
        recipe.set_length(model, pacing.iterations_in(like.minutes, task_for(_rebuilt(engine)), examples))
    return _rebuilt(engine)
