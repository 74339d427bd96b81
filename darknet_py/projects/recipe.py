"""Changes a cfg to suit a data set: its classes and anchors, and a schedule for that much data on this machine."""

import math

import numpy as np

from darknet_py.datasets.anchors import find_anchors
from darknet_py.detection.region import Grid, Region
from darknet_py.detection.yolo import Yolo
from darknet_py.engine.core import Engine
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.cfg import Cfg
from darknet_py.formats.images import read_image
from darknet_py.layers.site import Layer
from darknet_py.projects.collection import Item
from darknet_py.resizing import stretch
from darknet_py.training.preflight import training_memory

MEMORY_SHARE = 0.5  # of the device, that a pass may take


def _maker(engine: Engine, index: int) -> Layer:
    """The layer whose filters become the outputs at `index`."""
    for layer in reversed(engine.layout.layers[: index + 1]):
        if layer.kind in ("convolutional", "dilated_convolutional", "connected"):
            return layer
    raise engine.cfg.layers[index].fault(
        None, "no convolutional or connected layer comes before it, to give the classes."
    )


def set_outputs(engine: Engine, classes: int, training: list[Item]) -> set[int]:
    """Edits the engine's cfg, and returns the layers whose outputs have a new meaning."""
    s = engine.settings
    outputs = {_maker(engine, engine.layout.last.index): classes} if not engine.layout.heads else {}
    for layer in engine.layout.heads:
        head, section = layer.head, layer.section
        section.change(classes=classes, counters_per_class=None, map=None)
        if isinstance(head, Grid):
            outputs[_maker(engine, layer.index)] = head.side**2 * (classes + 5 * head.slots)
            continue
        assert isinstance(head, Yolo | Region)
        slots, entries = (len(head.mask), 4 * head.rules.step + 1) if isinstance(head, Yolo) else (len(head.anchors), 5)
        outputs[_maker(engine, layer.index)] = slots * (entries + classes)
        section.change(random=0)  # it doubles the memory, and does little for a short run
        try:
            anchors = find_anchors(
                np.concatenate([item.truth for item in training])[:, 3:] * (s.width, s.height), len(head.anchors)
            )[0]
        except DarknetError as error:
            remark(f"The anchors stay as they are: {error}")
            continue
        anchors = (
            anchors.round().clip(1) if isinstance(head, Yolo) else anchors * layer.y.shape[2:0:-1] / (s.width, s.height)
        )
        section.change(anchors=",".join(f"{size:.4g}" for size in anchors.ravel()))
    for layer, count in outputs.items():
        layer.section.change(**{"output" if layer.kind == "connected" else "filters": count})
    return {layer.index for layer in outputs}


def set_schedule(cfg: Cfg, task: str, width: int, images: int, pretrained: bool, max_batches: int | None) -> None:
    """A rate that rises briefly and then falls in a straight line, which suits any length of run.

    The images seen grow with the square root of the data: a small set needs many epochs, and a large one few.
    """
    batch, rate, effort = (16, 0.002, 2000) if task == "detect" else (32, 0.002, 800)
    if not pretrained:
        rate, effort = rate * (1 if task == "detect" else 20), 3 * effort
    iterations = max_batches or 100 * math.ceil(max(effort * math.sqrt(images), 10 * images) / batch / 100)
    cfg.net.change(**dict.fromkeys(["steps", "scales", "adam", "ema_alpha", "loss_scale", "mixup", "cutmix"]))
    cfg.net.change(batch=batch, subdivisions=1, momentum=0.9, decay=0.0005, learning_rate=rate, policy="poly", power=1)
    cfg.net.change(max_batches=iterations, burn_in=min(1000, iterations // 20))
    if task == "classify":
        cfg.net.change(min_crop=width, max_crop=width * 10 // 7, mosaic=None, label_smooth_eps=0.1)
    for section in cfg.layers:
        section.change(stopbackward=None, dontload=None, dontloadscales=None)


def temper_new_layers(engine: Engine, fresh: set[int], training: list[Item]) -> None:
    """Pretrained features can be far larger than a new network's. A random layer on top of them would then overshoot,
    and wreck them in the first iterations. Its weights and its rate are scaled as if they were of size 1.
    """
    s, items = engine.settings, training[:: math.ceil(len(training) / 8)]
    images = np.stack([stretch(read_image(item.image, s.channels), s.width, s.height) for item in items])
    for layer in (engine.layout.layers[index] for index in sorted(fresh) if index):
        size = math.sqrt(np.square(engine.infer(images, [layer.index - 1])[0], dtype=np.float64).mean())
        if 1 < size < math.inf and not layer.section.flag("batch_normalize"):
            layer.section.change(learning_rate=f"{size**-2:.2g}")
            for span in (parameter.span for parameter in layer.parameters if parameter.role == "weights"):
                engine.values.write(
                    span.start, engine.values.read(span.start, span.stop - span.start) / np.float32(size)
                )


def set_subdivisions(engine: Engine) -> None:
    batch, room = engine.settings.batch, MEMORY_SHARE * engine.backend.capacity()
    counts = [count for count in range(1, batch + 1) if batch % count == 0]
    one, two = training_memory(engine, 1), training_memory(engine, 2)
    engine.cfg.net.change(subdivisions=next((n for n in counts if one + (two - one) * (batch // n - 1) <= room), batch))
