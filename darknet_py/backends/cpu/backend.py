"""The CPU backend: which kernels carry out which primitive."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from darknet_py.backends.cpu import (
    activation,
    contract,
    depthwise,
    direct,
    losses,
    norm,
    pointwise,
    pooling,
    separable,
    slicing,
    update,
    winograd,
    winograd_gradient,
)
from darknet_py.backends.cpu.blocks import launch, targets_of
from darknet_py.backends.cpu.grouping import each_group, with_wide_groups
from darknet_py.backends.cpu.pooled_convolution import PooledConvolve, with_pooled_convolutions
from darknet_py.backends.cpu.shortening import with_short_maps
from darknet_py.heads.yolo_loss import YoloLoss, yolo_loss
from darknet_py.jit.kernel import Step
from darknet_py.jit.pool import Program, aligned_floats
from darknet_py.jit.simd import HAS_HALVES
from darknet_py.plan import primitives as p
from darknet_py.plan.backend import Launch, Movable, Stages, copy_into
from darknet_py.plan.correlation import Correlation, Geometry, correlations, weight_gradient_geometry
from darknet_py.plan.fusion import count_readers
from darknet_py.plan.tensor import Buffer, Tensor


class HostMemory:
    def __init__(self, floats: int) -> None:
        self._floats = aligned_floats(floats)
        self.address: int = self._floats.ctypes.data

    def write(self, start: int, values: np.ndarray) -> None:
        copy_into(self._floats[start:], values)

    def read(self, start: int, count: int) -> np.ndarray:
        return self._floats[start : start + count].copy()

    def sending(self, start: int, count: int, overlap: bool) -> AbstractContextManager[np.ndarray]:
        return nullcontext(self._floats[start : start + count])

    def receive(self, start: int, count: int) -> Callable[[], np.ndarray]:
        return lambda: self._floats[start : start + count]

    def lend(self, start: int, count: int, on_device: bool) -> AbstractContextManager[np.ndarray]:
        return nullcontext(self._floats[start : start + count])


class _Stage(Program, Movable):
    def __init__(self, steps: Sequence[Step], address_of: Callable[[Tensor], int]) -> None:
        super().__init__(steps, address_of)
        self._steps = steps
        self._pointers: dict[Buffer, list[tuple[np.ndarray, int, int]]] = {}  # packed arguments, a field, its offset

    def move(self, buffer: Buffer) -> np.ndarray:
        if buffer not in self._pointers:
            self._pointers[buffer] = [
                (packed, index, 4 * tensor.offset + int(np.broadcast_to(step.shift, packed.shape)[index]))
                for step, packed in zip(self._steps, self.arguments, strict=True)
                for index, tensor in enumerate(targets_of(step))
                if tensor and tensor.buffer is buffer
            ]
        floats = aligned_floats(buffer.size, np.empty)
        start = floats.ctypes.data
        for packed, index, offset in self._pointers[buffer]:
            packed[index] = start + offset
        return floats


def _method(g: Geometry, best: ModuleType) -> ModuleType:
    return best if best.suits(g) else depthwise if depthwise.suits(g) else direct


def _correlate(problems: Iterable[Correlation], may_round: bool) -> Iterator[Launch]:
    for problem in problems:
        # Methods round differently, so in inference the batch has no say in which is taken.
        images = 1 if problem.weights.buffer.fixed else problem.geometry.images
        apart = winograd.suits(problem.geometry._replace(images=images, groups=1))
        for part in each_group(problem) if apart else [problem]:
            yield from _method(part.geometry._replace(images=images), winograd).correlate(part, may_round)


def _correlate_and_pool(op: PooledConvolve, may_round: bool) -> Iterable[Launch]:
    g = op.problem.geometry._replace(images=1)
    if g.groups == 1 and _method(g, winograd).can_pool(g):
        return _correlate([op.problem], may_round)
    return [*_correlate(correlations(op.convolve), may_round), *activation.lower(op.activate)]


def _weight_gradient(op: p.ConvolveBackwardWeights, may_round: bool) -> Iterator[Launch]:
    geometry = weight_gradient_geometry(op)
    yield from _method(geometry, winograd_gradient).weight_gradient(op, geometry, may_round)


_LOWERINGS: dict[type, Callable[[Any], Iterable[Launch]]] = {
    p.NormCoefficients: norm.lower,
    norm.NormAndCopy: norm.lower,
    p.Activate: activation.lower,
    activation.DeltaSums: lambda op: activation.reduction(op, 1).launches,
    activation.Delta: activation.lower_delta,
    p.Pool: pooling.lower,
    p.PoolBackward: pooling.lower_backward,
    p.Contract: contract.lower,
    p.Softmax: losses.lower_softmax,
    p.Loss: losses.lower_loss,
    YoloLoss: lambda op: [launch(yolo_loss.over(op.totals.shape[0], op.arguments()))],
    p.Dropout: pointwise.lower_dropout,
    p.BytesToFloats: pointwise.lower_bytes,
    p.Update: update.lower,
}


class CpuBackend:
    name, apart = "cpu", False

    def __init__(self, precision: str = "fp32") -> None:
        """With int16, each convolution that is faster so rounds its operands, and large saved maps are short."""
        self.precision = precision

    def allocate(self, floats: int) -> HostMemory:
        return HostMemory(floats)

    def capacity(self) -> int:
        total = int(psutil.virtual_memory().total)
        with suppress(OSError, ValueError):  # a container's limit, where there is one
            return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return total

    def rewrite(self, stages: Stages, kept: Collection[Tensor]) -> Stages:
        stages = [[part for op in stage for part in with_wide_groups(op)] for stage in stages]
        readers = count_readers((op for stage in stages for op in stage), kept)
        stages = [with_pooled_convolutions(separable.with_separables(stage, readers), readers) for stage in stages]
        stages = [[half for op in stage for half in activation.halves(op)] for stage in stages]
        if self.precision == "int16" and HAS_HALVES:
            stages = with_short_maps(stages)
        return slicing.with_slices(stages, kept)

    def lowering(self, ops: Sequence[p.Primitive]) -> Callable[[p.Primitive], Iterable[Launch]]:
        return self._lower

    def _lower(self, op: p.Primitive) -> Iterable[Launch]:
        if isinstance(op, p.Convolve | p.ConvolveBackwardData):
            return _correlate(correlations(op), self.precision == "int16")
        if isinstance(op, PooledConvolve):
            return _correlate_and_pool(op, self.precision == "int16")
        if isinstance(op, p.ConvolveBackwardWeights):
            return _weight_gradient(op, self.precision == "int16")
        if isinstance(op, separable.Separable):
            return separable.lower(op, self.precision == "int16")
        if isinstance(op, slicing.Sliced):
            return slicing.lower(op, self._lower)
        return _LOWERINGS[type(op)](op)

    def bind(self, launches: Sequence[Launch], address_of: Callable[[Tensor], int]) -> Callable[[], None]:
        return _Stage([one.call for one in launches], address_of)
