"""Changes a cfg to suit a data set: its classes and anchors, and a schedule for that much data on this machine."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.heads.region import Region, YoloV1
from darknet_py.heads.yolo import Yolo
from darknet_py.layers.layer import Layer
from darknet_py.layers.model import Model
from darknet_py.support.errors import DarknetError, remark
from darknet_py.tasks.detect.anchors import find_anchors
from darknet_py.tasks.task import Task
from darknet_py.training.preflight import training_memory

MEMORY_FRACTION = 0.5  # of the device, that a pass may take
NEW_CLASS = -1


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


def set_schedule(model: Model, images: int, pretrained: bool) -> None:
    """A rate that rises briefly and then falls in a straight line, which suits any length of run.

    The images seen grow with the square root of the data: a small set needs many epochs, and a large one few.
    """
    net, width = model.cfg.net, model.settings.width
    batch, rate, effort = (16, 0.002, 2000) if model.heads else (32, 0.002, 800)
    if not pretrained:
        rate, effort = rate * (1 if model.heads else 20), 3 * effort
    _choose(model, **dict.fromkeys(["steps", "scales", "adam", "ema_alpha", "loss_scale", "mixup", "cutmix"]))
    _choose(model, batch=batch, subdivisions=1, momentum=0.9, decay=0.0005, learning_rate=rate, policy="poly", power=1)
    seen = max(effort * math.sqrt(images), 10 * images)
    _choose(model, max_batches=100 * math.ceil(seen / net.integer("batch", batch) / 100))
    _choose(model, burn_in=min(1000, net.integer("max_batches", 0) // 20))
    if not model.heads:
        _choose(model, min_crop=width, max_crop=width * 10 // 7, mosaic=None, label_smooth_eps=0.1)
    for section in model.cfg.layers:
        section.change(stopbackward=None, dontload=None, dontloadscales=None)


def set_subdivisions(task: Task) -> None:
    batch, room = task.settings.batch, MEMORY_FRACTION * task.engine.backend.capacity()
    counts = [count for count in range(1, batch + 1) if batch % count == 0]
    one, two = training_memory(task, 1), training_memory(task, 2)
    _choose(task.model, subdivisions=next((n for n in counts if one + (two - one) * (batch // n - 1) <= room), batch))
