"""Small computations that between them reach every CUDA kernel. Each gives its results by name."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.engine.learner import Learner
from darknet_py.formats.cfg import read_cfg
from darknet_py.layers.model import Model
from darknet_py.plan import primitives as p
from darknet_py.plan.backend import Backend
from darknet_py.plan.executable import Executable, aligned
from darknet_py.plan.fusion import fuse
from darknet_py.plan.gradients import backward_pass
from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import DType, Tensor
from darknet_py.support.resources import shipped

IMAGES = 2  # so that a fault in stepping from one to the next shows


class Trial(NamedTuple):
    side: int
    channels: int
    filters: int
    size: int
    stride: int = 1
    groups: int = 1
    pooled: bool = False
    wide_sums: bool = False  # floats, among maps that may be halves


TRIALS = (
    Trial(9, 40, 51, 1, stride=2),  # odd filters
    Trial(12, 8, 16, 3, groups=2),  # padded groups
    Trial(16, 3, 16, 3, pooled=True),
    Trial(12, 24, 24, 5, stride=2, groups=24),
    Trial(6, 8, 8, 3, groups=8, wide_sums=True),
    Trial(6, 8, 8, 1, pooled=True, wide_sums=True),
)


TILED = Trial(12, 24, 72, 3, pooled=True)  # for each tiling: several tiles to a block, and several stages to a tile


def _run_trial(backend: Backend, trial: Trial) -> list[np.ndarray]:
    """The output and the deltas of a convolution with its batch norm, pools and dropout, after two passes."""
    graph, (side, channels, filters, size, stride, groups, pooled, wide_sums) = Graph(), trial
    shapes = [(IMAGES, side, side, channels), (size, size, channels // groups, filters), *[(filters,)] * 4]
    starts = np.cumsum([0, *(aligned(int(np.prod(shape))) for shape in shapes)]).tolist()
    x, weights, *norm = (Tensor.new(*s, persistent="values", start=at) for s, at in zip(shapes, starts, strict=False))
    side = (side - 1) // stride + 1
    sums = graph.convolve(
        graph.multiply(x), weights, p.Window(size, size, stride, stride, size // 2, size // 2), side, side
    )
    y = graph.normalize(sums, "leaky", norm, keep=0.5)
    y = graph.pool(y, p.Window(2, 2, 2, 2), side // 2, side // 2) if pooled else y
    y = graph.pool(y, p.Window(3, 3, 1, 1, 1, 1), y.shape[1], y.shape[2])
    seed, picture = Tensor.new(1, dtype=DType.INT32), Tensor.new(*y.shape, dtype=DType.UINT8)
    output, dy = Tensor.new(*y.shape), Tensor.new(*y.shape)
    graph.emit(p.Dropout(y, output, seed, 0.5))
    graph.emit(p.BytesToFloats(picture, dy))
    means = graph.total(dy.reshape(-1, filters), (0,))
    forward = fuse(graph.ops, [output], backward_from=-1)
    ops = forward + backward_pass([*forward, p.Seed(output, dy)], [x, weights, *norm[:2]], -1)

    executable = Executable(backend, [ops], [seed, output, picture, means, *[sums] * wide_sums])
    executable.allocate(arrays := {name: backend.allocate(starts[-1]) for name in ("values", "pending")})
    random = np.random.default_rng(trial)
    arrays["values"].write(0, random.choice(np.array([-2, -1, 1, 2], np.float32), starts[-1]))  # exact in 16 bits
    for _ in range(2):  # the second is replayed
        executable.send(picture, random.integers(256, size=picture.size, dtype=np.uint8), overlap=True)
        executable.stages[0]()
    results = [arrays[name].read(0, starts[-1]) for name in ("values", "pending")]
    return [
        executable.read(output),
        executable.read(means),
        *(a for whole in results for a in np.split(whole, starts[1:-1])),
    ]


def single_layers(backend: Backend, trials: Sequence[Trial] = (*TRIALS, TILED)) -> dict[str, np.ndarray]:
    """For the fast paths. The convolutions' sums are exact in every precision."""
    results = ((trial, enumerate(_run_trial(backend, trial))) for trial in trials)
    return {f"result {index} of {trial}": array for trial, arrays in results for index, array in arrays}


def small_network(backend: Backend) -> dict[str, np.ndarray]:
    """For the plain kernels: a training step and an inference."""
    engine = Engine(Model(read_cfg(shipped("cfg") / "self-check.cfg")), backend)
    engine.load(None)
    s, before, random = engine.settings, engine.read_values(), np.random.default_rng(1)
    images = random.integers(256, size=(s.batch, s.height, s.width, s.channels), dtype=np.uint8)
    loss = Learner(engine).step(images, np.eye(s.batch, engine.model.classes, dtype=np.float32)).loss
    change, layers = engine.read_values() - before, engine.model.layers
    (output,) = engine.infer(images / np.float32(255), [engine.model.last.index])
    changes = {
        f"the update of layer {layer.index}": np.concatenate([change[parameter.span] for parameter in layer.parameters])
        for layer in reversed(layers)
        if layer.parameters
    }
    return {"the loss": np.array([loss]), **changes, "the output": output, **_small_detector(backend)}


def _small_detector(backend: Backend) -> dict[str, np.ndarray]:
    engine = Engine(Model(read_cfg(shipped("cfg") / "self-check-detector.cfg")), backend)
    engine.load(None)
    s, before, random = engine.settings, engine.read_values(), np.random.default_rng(2)
    raw = random.integers(-16, 16, (s.batch, s.height, s.width, s.channels)).astype(np.float32) / 8
    truth = random.uniform((0, 0.2, 0.2, 0.1, 0.1), (2, 0.8, 0.8, 0.4, 0.4), (s.batch, 6, 5))
    head = engine.model.last_head
    assert head
    boxes = np.concatenate([head.candidates(own, 0.008) for own in engine.begin(raw, [1], thresh=0.008)()[0]])
    margins = (boxes[:, 5:] - 0.008).clip(0).sum(1)  # so that a box at the threshold counts for nothing
    loss = Learner(engine).step(raw, truth).loss
    return {
        "the detector's loss": np.array([loss]),
        "the detector's update": engine.read_values() - before,
        "the detector's boxes": margins @ boxes,
    }
