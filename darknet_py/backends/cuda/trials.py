"""Tries each fast path of a GPU against its plain kernels, on small plans that reach every kernel of that path."""

from typing import NamedTuple

import numpy as np

from darknet_py.backends.cuda.backend import CudaBackend, Device
from darknet_py.plan import primitives as p
from darknet_py.plan.executable import Executable, aligned
from darknet_py.plan.fusion import fuse
from darknet_py.plan.gradients import backward_pass
from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import Tensor

# Of the largest value. The convolutions' sums are exact, so the paths differ only where a rounding tips the other way.
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 4e-3}
IMAGES = 2


class Trial(NamedTuple):
    side: int
    channels: int
    filters: int
    size: int
    stride: int = 1
    groups: int = 1
    pooled: bool = False


TRIALS = (
    Trial(6, 128, 128, 3),  # tiles of 128x128
    Trial(14, 24, 64, 3, pooled=True),  # 128x64 and 128x32, with shares of the weight gradient
    Trial(9, 40, 51, 1, stride=2),  # 64x64, and odd filters
    Trial(26, 8, 16, 3, groups=2),  # padded groups, and more statistics than there are blocks to fold them
    Trial(16, 3, 16, 3, pooled=True),
    Trial(12, 24, 24, 5, stride=2, groups=24),
)


def run_trial(backend: CudaBackend, trial: Trial) -> list[np.ndarray]:
    """The output and the deltas of a convolution with its batch norm, pools and dropout, after two passes."""
    graph, (side, channels, filters, size, stride, groups, pooled) = Graph(), trial
    shapes = [(IMAGES, side, side, channels), (size, size, channels // groups, filters), *[(filters,)] * 4]
    starts = np.cumsum([0, *(aligned(int(np.prod(shape))) for shape in shapes)]).tolist()
    x, weights, *norm = (Tensor.new(*s, home="values", start=at) for s, at in zip(shapes, starts, strict=False))
    side = (side - 1) // stride + 1
    y = graph.convolve(
        graph.multiply(x), weights, p.Window(size, size, stride, stride, size // 2, size // 2), side, side
    )
    y = graph.normalize(y, "leaky", norm, keep=0.5)
    y = graph.pool(y, p.Window(2, 2, 2, 2), side // 2, side // 2) if pooled else y
    y = graph.pool(y, p.Window(3, 3, 1, 1, 1, 1), y.shape[1], y.shape[2])
    seed, output, picture, dy = Tensor.new(1), Tensor.new(*y.shape), Tensor.new(y.size // 2), Tensor.new(*y.shape)
    graph.emit(p.Dropout(y, output, seed, 0.5))
    graph.emit(p.BytesToFloats(picture, dy))
    means = graph.total(dy.reshape(-1, filters), (0,))
    forward = fuse(graph.ops, [output], training=True)
    ops = forward + backward_pass([*forward, p.Seed(output, dy)], [x, weights, *norm[:2]], -1)

    executable = Executable(backend, [ops], [seed, output, picture, means])
    executable.allocate(homes := {name: backend.allocate(starts[-1]) for name in ("values", "pending")})
    random = np.random.default_rng(trial)
    homes["values"].write(0, random.choice(np.array([-2, -1, 1, 2], np.float32), starts[-1]))  # exact in 16 bits
    for _ in range(2):  # the second is replayed
        executable.send(picture, random.integers(256, size=4 * picture.size, dtype=np.uint8), overlap=True)
        executable.stages[0]()
    arrays = [homes[name].read(0, starts[-1]) for name in ("values", "pending")]
    return [
        executable.read(output),
        executable.read(means),
        *(a for whole in arrays for a in np.split(whole, starts[1:-1])),
    ]


def difference(device: Device, fast_path: str) -> str:
    """How the fast path differs from the plain kernels, or "" if it does not."""
    plain, fast = CudaBackend(device, frozenset()), CudaBackend(device, frozenset([fast_path]))
    fast.processors = 1  # so that small problems get large tiles
    for trial in TRIALS:
        for found, expected in zip(run_trial(fast, trial), run_trial(plain, trial), strict=True):
            error = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30)
            if not error <= TOLERANCES[device.precision]:
                return f"a result differs by {error:.1e} of its size"
    return ""
