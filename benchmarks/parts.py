"""Times parts that have no peer, each beside a floor or a rate that shows how far it is from one."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from darknet_py.api.network import Network
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Loader
from darknet_py.engine.core import Engine
from darknet_py.engine.devices import open_backend
from darknet_py.engine.learner import Learner
from darknet_py.formats.cfg import read_cfg
from darknet_py.formats.images import read_image
from darknet_py.layers.model import Model
from darknet_py.tasks.table import task_for
from darknet_py.tasks.task import Scoring

CONV = "[convolutional] filters=128 size=3 pad=1 activation=leaky"
LAYERS = {
    "1x1, to 1,024 filters": "[convolutional] filters=1024 size=1 activation=leaky",
    "3x3": CONV,
    "dilated": f"{CONV} dilation=2",
    "in 4 groups": f"{CONV} groups=4",
    "in 32 groups": f"{CONV} groups=32",
    "depthwise": f"{CONV} groups=128",
    "strided": f"{CONV} stride=2",
    "transposed": "[deconvolutional] filters=128 size=4 stride=2 padding=1 activation=leaky",
    "median": "[median]",
}


def seconds(run: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def _engine(cfg: Path, weights: Path | None = None, **overrides: object) -> Engine:
    (engine := Engine(Model(read_cfg(cfg, overrides)), open_backend("cpu", "auto"))).load(weights)
    return engine


def layer_rows(folder: Path) -> Iterator[tuple[str, str]]:
    """Inference on 128 channels of 52x52, without copying in and out."""
    for title, layer in LAYERS.items():
        text = f"[net] width=52 height=52 channels=128 {layer}"
        (cfg := folder / "layer.cfg").write_text("\n".join(text.split()))
        engine = _engine(cfg)
        engine.infer(np.ones((1, 52, 52, 128), np.float32), [0])
        (plan,) = engine._plans.values()
        took, operations = seconds(plan.executable.stages[0], 50), engine.model.last.operations
        yield f"layer {title}", f"{1e3 * took:.2f} ms" + f", {1e-9 * operations / took:.0f} GFLOP/s" * bool(operations)


def pipeline_rows(folder: Path, detector: Path, large: Path) -> Iterator[tuple[str, str]]:
    paths, boxes = sorted(folder.glob("*.jpg")), np.float32([[0, 0.5, 0.5, 0.3, 0.3]] * 7)
    pixels = list(map(read_image, paths))
    examples = Examples(list(map(str, paths)), [boxes] * len(paths), pixels.__getitem__, on_disk=True)
    yield "decode a 500x375 JPEG", f"{1e3 * seconds(lambda: read_image(paths[0]), 50):.2f} ms"
    for mosaic in (0, 1):
        loader = Loader(task_for(_engine(detector, batch=64, mosaic=mosaic)), examples, 0)
        took = seconds(lambda loader=loader: loader._part((0, range(64)))) / 64
        yield f"augment for {detector.stem}, mosaic={mosaic}", f"{1e3 * took:.2f} ms an image on one thread"

    network = Network(task := task_for(_engine(detector, detector.with_suffix(".weights"))))
    photos = sorted(map(str, (large.parent.parent / "data/coco-sample/images").glob("*.jpg"))) * 10
    real = Examples(photos, [boxes] * len(photos), pixels.__getitem__, on_disk=True)
    took = seconds(lambda: task.summarize(list(task.measure(real, Scoring())), real, Scoring()), 1)
    x = np.zeros((8, 3, network.engine.settings.height, network.engine.settings.width), np.float32)
    forward = seconds(lambda: network.forward(x)) / 8
    decode = seconds(lambda: list(map(read_image, map(Path, photos[:50]))), 1) / 50
    yield (
        "mAP on 500 photos",
        f"{1e3 * took / len(photos):.2f} ms an image | forward {1e3 * forward:.2f} | decoding, "
        f"one thread {1e3 * decode:.2f}",
    )

    (engine := _engine(large, batch=1, subdivisions=1)).save(weights := folder / "large.weights")
    took = seconds(lambda: engine.load(weights), 2)
    floor = seconds(lambda: np.fromfile(weights, np.float32), 2)
    yield f"load {weights.stat().st_size * 1e-6:.0f} MB of weights", f"{took:.2f} s | reading the file {floor:.2f}"
    learner, sides = Learner(engine), iter([416, 448] * 3)
    same = seconds(lambda: learner.step(np.zeros((1, 416, 448, 3), np.uint8), [boxes]), 2)
    resized = seconds(lambda: learner.step(np.zeros((1, side := next(sides), 864 - side, 3), np.uint8), [boxes]), 4)
    yield f"a resize of {large.stem}, as for random=1", f"{resized - same:.2f} s more than a step"
