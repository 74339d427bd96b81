"""Changes a cfg to suit a data set: its classes and anchors, and a schedule for that much data on this machine."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.heads.region import Region, YoloV1
from darknet_py.heads.yolo import Yolo
from darknet_py.layers.layer import Layer, Mode
from darknet_py.layers.model import Model
from darknet_py.projects.sizing import choose_input
from darknet_py.support.errors import DarknetError, remark
from darknet_py.tasks.detect.anchors import find_anchors
from darknet_py.tasks.task import Task
from darknet_py.training.preflight import training_memory

MEMORY_FRACTION = 0.5  # of the device, that a pass may take
NEW_CLASS = -1
SMALL_SET = 2000  # images. Below this, more steps of fewer images learn faster
# For set_adam_rate: a detector from random or pretrained weights, or ones that know some of its classes; a classifier.
FRESH_STEP, STEP, KEPT_STEP, TUNING_STEP = 0.055, 0.03, 0.006, 0.008
SUITED = 0.85  # the top-1 accuracy from which frozen features suit the data
# Useless features have to be learned again: between these accuracies, the step falls from BOLDEST times to once.
USELESS, USEFUL, BOLDEST = 0.1, 0.4, 6
FEWEST_TO_FIT = 5  # images of each class, below which a fit and its accuracy mean little
FEW_CLASSES = 3  # more make a detector's run longer, up to four times
MOSAIC_SHARE = 0.7  # of a run. The rest sees whole pictures, as inference will
YOLO_LOSS = {"iou_loss": "ciou", "iou_normalizer": 0.2, "iou_thresh": 0.25, "objectness_iou": 1, "jitter": 0.1}


class OutputLayer(NamedTuple):
    """One whose filters give the classes."""

    filters: np.ndarray  # the old filter that each new one is, or NEW_CLASS
    keeps_any: bool  # some class is known, so the old filters still mean something
    competing: np.ndarray | None  # the old filters of the classes, if a softmax follows them


def _maker(model: Model, index: int) -> Layer:
    """The layer whose filters become the outputs at `index`."""
    for layer in reversed(model.layers[: index + 1]):
        if layer.kind in ("convolutional", "dilated_convolutional", "connected"):
            return layer
    raise model.cfg.layers[index].fault(
        None, "no convolutional or connected layer comes before it, to give the classes."
    )


def _output_layer(
    groups: int, leading: int, trailing: int, classes: int, known: Sequence[int], softmax: bool
) -> OutputLayer:
    """The filters are `groups` runs of `leading` others and then the classes, and at the end `trailing` more."""
    old = np.arange(groups * (leading + classes)).reshape(groups, -1)
    chosen = np.where(np.equal(known, NEW_CLASS), NEW_CLASS, old[:, leading:][:, known])
    filters = np.append(np.hstack([old[:, :leading], chosen]), old.size + np.arange(trailing))
    return OutputLayer(filters, max(known) != NEW_CLASS, old[:, leading:].ravel() if softmax else None)


def set_outputs(model: Model, known: Sequence[int], box_sizes: np.ndarray) -> dict[int, OutputLayer]:
    """Edits the model's cfg for new classes, each of which is one of the old ones or NEW_CLASS."""
    outputs = (
        {} if model.heads else {_maker(model, model.last.index): _output_layer(1, 0, 0, model.classes, known, True)}
    )
    for layer in model.heads:
        head, maker = layer.head, _maker(model, layer.index)
        layer.section.change(classes=len(known), counters_per_class=None, map=None)
        if isinstance(head, YoloV1):
            cells = head.side**2
            outputs[maker] = _output_layer(cells, 0, 5 * cells * head.slots, head.classes, known, softmax=True)
            continue
        assert isinstance(head, Yolo | Region)
        slots, entries = (len(head.mask), 4 * head.rules.step + 1) if isinstance(head, Yolo) else (len(head.anchors), 5)
        outputs[maker] = _output_layer(slots, entries, 0, head.classes, known, softmax=isinstance(head, Region))
        layer.section.change(random=0)  # it doubles the memory, and does little for a short run
        if not outputs[maker].keeps_any:  # else the box filters are kept, and they were learned for the old anchors
            _set_anchors(layer, head, box_sizes)
    for layer, output in outputs.items():
        layer.section.change(**{"output" if layer.kind == "connected" else "filters": len(output.filters)})
    return {layer.index: output for layer, output in outputs.items()}


def _set_anchors(layer: Layer, head: Yolo | Region, box_sizes: np.ndarray) -> None:
    try:
        anchors = find_anchors(box_sizes * head.network_size, len(head.anchors))[0]
    except DarknetError as error:
        remark(f"The anchors of layer {layer.index} stay as they are: {error}")
        return
    in_cells = anchors * layer.y.shape[2:0:-1] / head.network_size
    anchors = anchors.round().clip(1) if isinstance(head, Yolo) else in_cells
    layer.section.change(anchors=",".join(f"{size:.4g}" for size in anchors.ravel()))


def _choose(model: Model, **values: object) -> None:
    """Sets keys of [net], except those that the user has."""
    model.cfg.net.change(**{key: value for key, value in values.items() if key not in model.cfg.net.overrides})


def set_input(model: Model, pictures: np.ndarray, boxes: np.ndarray) -> Model:
    """Returns the model at a size that suits the data, if it can take one and the user has named none."""
    net = model.cfg.net
    if not len(boxes) or {"width", "height", "tiles"} & net.overrides.keys():
        return model
    width, height, tiles = choose_input(model, pictures, boxes)
    try:
        model.for_mode(Mode(1, height, width))
    except DarknetError:  # its weights or its routes are for one size
        return model
    net.change(width=width, height=height, tiles=1 if tiles else None)
    return Model(model.cfg)


def _set_common(model: Model, batch: int, seen: float) -> None:
    """A rate that rises briefly and then falls in a straight line, which suits any length of run."""
    _choose(model, **dict.fromkeys(["steps", "scales", "adam", "ema_alpha", "loss_scale", "mixup", "cutmix"]))
    _choose(model, batch=batch, subdivisions=1, momentum=0.9, decay=0.0005, policy="poly", power=1)
    set_length(model, 100 * math.ceil(seen / model.cfg.net.integer("batch", batch) / 100))
    for index, section in enumerate(model.cfg.layers):
        section.change(dontload=None, dontloadscales=None)
        if index or model.layers[0].y.shape != model.input.shape:  # else it normalises the picture, and stays frozen
            section.change(stopbackward=None)


def set_length(model: Model, iterations: int) -> None:
    _choose(model, max_batches=iterations)
    last = model.cfg.net.integer("max_batches", 0)
    _choose(model, burn_in=min(1000, last // 20))
    if model.heads and model.cfg.net.flag("mosaic"):
        _choose(model, mosaic_until=max(1, int(MOSAIC_SHARE * last)))


def set_for_detector(model: Model, images: float, classes: int, pretrained: bool) -> None:
    """The images seen grow with the square root of the data: a small set needs many epochs, and a large one few."""
    _choose(model, mosaic=1, mosaic_bound=1)
    seen = (520 if pretrained else 760) * math.sqrt(images) * min(max(classes / FEW_CLASSES, 1), 4)
    _set_common(model, 8 if images < SMALL_SET else 16, max(seen, 10 * images))
    _choose(model, adam=1, decay=0, bn_momentum=0.97, hue=0.02, saturation=1.2, exposure=1.2)
    for layer in model.layers:
        if isinstance(layer.head, Yolo) and layer.head.rules.step == 1:
            layer.section.change(**YOLO_LOSS)
        elif layer.kind == "dropout":  # a short run has no time to overfit
            layer.section.change(probability=0)


def set_adam_rate(engine: Engine, share: float) -> None:
    """Adam moves every weight by about its rate, so that is a share of the weights' usual size."""
    values = engine.read_values()
    sizes = [np.sqrt(np.square(values[p.span]).mean()) for p in engine.model.parameters if p.role == "weights"]
    _choose(engine.model, learning_rate=f"{share * np.median(sizes):.2g}")


def set_for_classifier(model: Model, images: int, pretrained: bool) -> None:
    _set_common(model, 32, max((800 if pretrained else 2400) * math.sqrt(images), 10 * images))
    width = model.settings.width
    _choose(model, learning_rate=0.002 if pretrained else 0.04)
    _choose(model, min_crop=width, max_crop=width * 10 // 7, mosaic=None, label_smooth_eps=0.1)


def set_fine_tuning(engine: Engine, last: Layer, images: int, accuracy: float, whole: bool) -> str:
    """After the `last` layer has been fitted, to this accuracy. Returns which layers will train, in words.

    Where the features already suit few images, tuning them only overfits. `whole` tunes every layer all the same.
    """
    model, layers = engine.model, engine.model.layers
    _choose(model, adam=1, decay=0, max_crop=model.settings.width * 8 // 7)
    unsuited = np.interp(accuracy, [USELESS, USEFUL], [1, 0]) if images >= FEWEST_TO_FIT * model.classes else 0
    set_adam_rate(engine, TUNING_STEP * BOLDEST**unsuited)
    batch, whole = model.cfg.net.integer("batch", 1), whole or accuracy < SUITED
    if not whole and images < SMALL_SET and not layers[last.index - 1].parameters:
        layers[last.index - 1].section.change(stopbackward=1)
        set_adam_rate(engine, TUNING_STEP / 3)
        set_length(model, math.ceil(2 * images / batch))
        return "only that"
    set_length(model, 100 * math.ceil(max(200 * math.sqrt(images), 3 * images) / batch / 100))
    coarsest = min(layer.y.shape[1] for layer in layers[: last.index] if layer.y.shape[1] > 1 or not layer.index)
    first = next(layer.index for layer in layers if layer.y.shape[1] == coarsest)
    if whole or first < 2:
        return "every layer"
    layers[first - 1].section.change(stopbackward=1)
    return f"the layers from {first}"


def set_subdivisions(task: Task) -> None:
    batch, room = task.settings.batch, MEMORY_FRACTION * task.engine.backend.capacity()
    counts = [count for count in range(1, batch + 1) if batch % count == 0]
    one, two = training_memory(task, 1), training_memory(task, 2)
    _choose(task.model, subdivisions=next((n for n in counts if one + (two - one) * (batch // n - 1) <= room), batch))
