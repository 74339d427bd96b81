"""Checks a backend's dilated convolution against a float64 reference, or against dumps from Caffe."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.formats.text import read_lines
from darknet_py.plan import primitives as p
from darknet_py.plan.backend import Backend
from darknet_py.plan.executable import Executable
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import DarknetError

TOLERANCE = 1e-4  # of the largest expected value
INT16_TOLERANCE = 5e-3  # the largest error of Winograd on white noise, which is its worst case
RESULTS = ("output", "input gradient", "weight gradient")


class Case(NamedTuple):
    """One convolution's geometry."""

    batch: int = 100
    channels: int = 32
    height: int = 8
    width: int = 8
    filters: int = 64
    size: int = 5
    stride: int = 1
    dilation: int = 2
    padding: int = 4
    groups: int = 1

    def check(self) -> None:
        if self.channels % self.groups or self.filters % self.groups or min(self.shapes[2]) < 1:
            fault = "the groups must divide the channels and the filters, and the window must fit the input."
            raise DarknetError(f"{self}: {fault}")

    def __str__(self) -> str:
        shape = f"{self.batch}x{self.channels}x{self.height}x{self.width} -> {self.filters}"
        return (
            f"{shape:<18} size {self.size} rate {self.dilation} stride {self.stride} pad {self.padding} groups "
            f"{self.groups:<2}"
        )

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the input, the weights and the output, all as Caffe and Darknet hold them."""
        reach = self.dilation * (self.size - 1) + 1
        sides = [(side + 2 * self.padding - reach) // self.stride + 1 for side in (self.height, self.width)]
        return (
            self[:4],
            (self.filters, self.channels // self.groups, self.size, self.size),
            (self.batch, self.filters, *sides),
        )


def standard_cases() -> Iterator[Case]:
    channels = itertools.cycle([(3, 7, 1), (16, 33, 1), (6, 10, 2), (7, 7, 7), (33, 18, 3)])
    for index, (rate, stride, padded, size) in enumerate(itertools.product((1, 2, 3, 4), (1, 2, 3), (0, 1), (3, 2))):
        (inputs, filters, groups), padding = next(channels), padded * (rate + index % 3 // 2)
        yield Case(
            batch=1 + index % 3,
            channels=inputs,
            height=13,
            width=10 + index % 2,
            filters=filters,
            size=size,
            stride=stride,
            dilation=rate,
            padding=padding,
            groups=groups,
        )
    yield Case(batch=4, channels=32, height=8, width=8, filters=64, size=5, stride=1, dilation=2, padding=4, groups=1)


def reference(case: Case, x: np.ndarray, weights: np.ndarray, dy: np.ndarray) -> list[np.ndarray]:
    """The RESULTS from the definition, one tap at a time. It shares no code with the backends."""
    border, groups = case.padding, case.groups
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (border, border), (border, border)])
    padded = padded.reshape(case.batch, groups, -1, *padded.shape[2:])
    taps = weights.astype(np.float64).reshape(groups, -1, *weights.shape[1:])
    deltas = dy.astype(np.float64).reshape(case.batch, groups, -1, *dy.shape[2:])
    y, dpadded, dtaps = np.zeros_like(deltas), np.zeros_like(padded), np.zeros_like(taps)
    for a, b in itertools.product(range(case.size), repeat=2):
        rows, columns = (
            slice(tap * case.dilation, tap * case.dilation + (count - 1) * case.stride + 1, case.stride)
            for tap, count in ((a, dy.shape[2]), (b, dy.shape[3]))
        )
        y += np.einsum("ngcij,gfc->ngfij", padded[..., rows, columns], taps[..., a, b])
        dpadded[..., rows, columns] += np.einsum("ngfij,gfc->ngcij", deltas, taps[..., a, b])
        dtaps[..., a, b] = np.einsum("ngfij,ngcij->gfc", deltas, padded[..., rows, columns])
    dx = dpadded[..., border : border + case.height, border : border + case.width]
    return [y.reshape(dy.shape), dx.reshape(x.shape), dtaps.reshape(weights.shape)]


def compute(backend: Backend, case: Case, *arrays: np.ndarray) -> list[np.ndarray]:
    """The RESULTS on a backend, from x, the weights and dy."""
    orders = (0, 2, 3, 1), (2, 3, 1, 0), (0, 2, 3, 1)
    given = [array.transpose(order).astype(np.float32) for array, order in zip(arrays, orders, strict=True)]
    (x, weights, dy), (dx, dweights, y) = ([Tensor.new(*array.shape) for array in given] for _ in range(2))
    window = p.Window(
        size_y=case.size,
        size_x=case.size,
        stride_y=case.stride,
        stride_x=case.stride,
        pad_y=case.padding,
        pad_x=case.padding,
        dilation=case.dilation,
    )
    ops = [
        p.Convolve(x, weights, y, window),
        p.ConvolveBackwardData(dy, weights, dx, window),
        p.ConvolveBackwardWeights(x, dy, dweights, window),
    ]
    executable = Executable(backend, [ops], [x, weights, dy, dx, dweights, y])
    executable.allocate({})
    for tensor, array in zip((x, weights, dy, dweights), [*given, np.zeros_like(given[1])], strict=True):
        executable.write(tensor, array)
    executable.stages[0]()
    return [executable.read(t).transpose(np.argsort(orders[i])) for t, i in ((y, 2), (dx, 0), (dweights, 1))]


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30))


def errors_against_reference(backend: Backend, case: Case) -> list[float | None]:
    arrays = [
        np.random.default_rng([*case, i]).standard_normal(shape, np.float32) for i, shape in enumerate(case.shapes)
    ]
    if backend.precision in ("bf16", "fp16"):  # exact in 16 bits, so that the same tolerance holds
        arrays = [np.round(array.clip(-4, 4) * 32) / 32 for array in arrays]
    return list(map(_error, compute(backend, case, *arrays), reference(case, *arrays)))


def _read_dump(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    values: list[float] = []
    for number, line in read_lines(path):
        try:
            values += map(float, re.findall(r"[^\s,;]+", line))
        except ValueError as error:
            raise DarknetError(f"{path}:{number}: {error}. A dump is numbers with commas between.") from None
    if len(values) != math.prod(shape):
        geometry = f"{'x'.join(map(str, shape))} = {math.prod(shape)}"
        raise DarknetError(
            f"{path}: holds {len(values)} values, but the geometry needs {geometry}. See --help for its options."
        )
    return np.reshape(values, shape)


def errors_against_dumps(backend: Backend, case: Case, folder: Path, passes: tuple[str, ...]) -> list[float | None]:
    """`passes` has "forward", "backprop" or both. A result that is not checked is None."""
    errors: list[float | None] = [None] * len(RESULTS)
    x_shape, weights_shape, y_shape = case.shapes
    for name in passes:

        def dump(what: str, shape: tuple[int, ...], name: str = name) -> np.ndarray:
            return _read_dump(folder / f"caffe_{name}_{what}.txt", shape)

        x, weights = dump("input", x_shape), dump("weights", weights_shape)
        y, dx, dweights = compute(
            backend, case, x, weights, np.zeros(y_shape) if name == "forward" else dump("top_diff", y_shape)
        )
        if name == "forward":
            errors[0] = _error(y, dump("output", y_shape))
        else:
            errors[1:] = _error(dx, dump("bottom_diff", x_shape)), _error(dweights, dump("weight_diff", weights_shape))
    return errors
