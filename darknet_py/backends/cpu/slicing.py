"""Runs the primitives between two sums over the batch on a few images at a time, which then stay in cache.

A map that only those primitives use shrinks to one slice, and so never travels to memory.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from darknet_py.backends.cpu import activation, norm
from darknet_py.backends.cpu.blocks import targets_of
from darknet_py.backends.cpu.rows import Reduction
from darknet_py.plan import primitives as p
from darknet_py.plan.backend import Launch, Stages
from darknet_py.plan.tensor import Buffer, Tensor
from darknet_py.support.threads import thread_count

# For each thread, a slice has at least these:
FEWEST_PIXELS = 3000  # in every convolution, which fetches its weights or adds to their gradient once a slice
FEWEST_FLOATS = 1 << 17  # in its largest map, since threads wait for each other after every launch
LONGEST_RUN = 12  # primitives, so that a network without batch norm is not held to its smallest map

# The tensors of a primitive that have a part for each image.
_MAPS: dict[type, tuple[str, ...]] = {
    p.Convolve: ("x", "y", "addend"),
    p.ConvolveBackwardData: ("dy", "dx", "addend"),
    p.ConvolveBackwardWeights: ("x", "dy"),
    p.NormCoefficients: ("x",),
    norm.NormAndCopy: ("x", "short"),
    p.Activate: ("x", "y"),
    activation.DeltaSums: ("x", "dy", "g"),
    activation.Delta: ("x", "dy", "dx"),
    p.Pool: ("x", "y", "chosen"),
    p.PoolBackward: ("dy", "chosen", "dx", "addend"),
    p.Contract: ("y", "a", "b", "addend"),
    p.BytesToFloats: ("x", "y"),
}
_REDUCTIONS: dict[type, Callable[..., Reduction]] = {
    p.NormCoefficients: norm.reduction,
    norm.NormAndCopy: norm.reduction,
    activation.DeltaSums: activation.reduction,
}


@dataclass
class Sliced(p.Primitive):
    ops: list[p.Primitive]  # on the first slice. Only the last may be a reduction
    slices: int
    moving: set[Buffer]  # those that hold every slice

    def outputs(self) -> list[Tensor]:
        return [tensor for op in self.ops for tensor in op.outputs()]

    def inputs(self) -> list[Tensor]:
        return [tensor for op in self.ops for tensor in op.inputs()]


def _maps(op: p.Primitive) -> list[Tensor]:
    return [tensor for name in _MAPS.get(type(op), ()) if (tensor := getattr(op, name))]


def _images(op: p.Primitive) -> int:
    """How many it treats apart, each in its own part of the buffers; or 0."""
    maps = _maps(op)
    for t in maps:
        end = t.offset + sum((length - 1) * stride for length, stride in zip(t.shape[1:], t.strides[1:], strict=True))
        apart = t.shape[0] * t.strides[0] == t.buffer.size and end < t.strides[0] and min(t.strides) >= 0
        if not apart or t.buffer.fixed or (t.shape[0], len(t.shape)) != (maps[0].shape[0], len(maps[0].shape)):
            return 0
    return maps[0].shape[0] if maps else 0


def _tensors(op: p.Primitive) -> list[Tensor]:
    return [*op.inputs(), *op.outputs()]


def _runs(ops: Sequence[p.Primitive]) -> list[list[p.Primitive]]:
    """Neighbours of which each can start on a slice before the earlier ones have seen the rest of the batch."""
    runs, images = list[list[p.Primitive]](), 0
    sliced, whole, summed = set[Buffer](), set[Buffer](), set[Buffer]()  # by the last run; the third is in the second
    for op in ops:
        maps, own_images = _maps(op), _images(op)
        own_sliced = {tensor.buffer for tensor in maps}
        own_whole = {tensor.buffer for tensor in _tensors(op) if tensor not in maps}
        own_summed = own_whole & {tensor.buffer for tensor in op.outputs()}
        clashes = own_whole & (sliced | summed) or whole & (own_sliced | own_summed)
        if not own_images == images > 1 or clashes or len(runs[-1]) == LONGEST_RUN:
            runs.append([])
            sliced, whole, summed = set(), set(), set()
        runs[-1].append(op)
        sliced, whole, summed = sliced | own_sliced, whole | own_whole, summed | own_summed
        images = 0 if type(op) in _REDUCTIONS else own_images
    return runs


def _slices(run: Sequence[p.Primitive]) -> int:
    """The most that divide the batch evenly, and are still large enough."""
    if len(run) == 1:
        return 1
    convolutions = (op for op in run if isinstance(op, p.Convolve | p.ConvolveBackwardData | p.ConvolveBackwardWeights))
    pixels = min((t.size // t.channels for op in convolutions for t in _maps(op)), default=math.inf)
    floats = max(tensor.size for op in run for tensor in _maps(op))
    most, images = min(pixels / FEWEST_PIXELS, floats / FEWEST_FLOATS) / thread_count(), _images(run[0])
    return max((count for count in range(2, int(most) + 1) if images % count == 0), default=1)


def _sliced(run: Sequence[p.Primitive], slices: int, users: Counter[Buffer]) -> Sliced:
    own, images = _users(run), _images(run[0]) // slices
    maps = {tensor.buffer for op in run for tensor in _maps(op)}
    shrunk = {b: replace(b, size=b.size // slices) for b in maps if own[b] == users[b] and not b.persistent}

    def first_slice(op: p.Primitive) -> p.Primitive:
        parts = {name: t[:images] for name in _MAPS[type(op)] if (t := getattr(op, name))}
        return replace(op, **parts).with_buffers(shrunk)

    return Sliced(list(map(first_slice, run)), slices, maps - shrunk.keys(), layer=run[-1].layer)


def _users(ops: Iterable[p.Primitive], kept: Iterable[Tensor] = ()) -> Counter[Buffer]:
    return Counter(tensor.buffer for tensor in (*kept, *(tensor for op in ops for tensor in _tensors(op))))


def with_slices(stages: Stages, kept: Collection[Tensor]) -> Stages:
    users = _users((op for stage in stages for op in stage), kept)

    def rewritten(run: list[p.Primitive]) -> Sequence[p.Primitive]:
        return [_sliced(run, slices, users)] if (slices := _slices(run)) > 1 else run

    return [[op for run in _runs(stage) for op in rewritten(run)] for stage in stages]


def lower(op: Sliced, lower_part: Callable[[p.Primitive], Iterable[Launch]]) -> Iterator[Launch]:
    moving, closing = set(op.moving), []
    first: list[tuple[Launch, bool]] = []  # the first slice's launches, and whether the others repeat each
    for part in op.ops:
        if reduce := _REDUCTIONS.get(type(part)):
            reduction = reduce(part, op.slices)
            moving.add(reduction.partials.buffer)
            first += [*((launch, False) for launch in reduction.opening), (reduction.summing, True)]
            closing.append(reduction.closing)
            continue
        maps, packs = {t.buffer for t in _maps(part)}, isinstance(part, p.Convolve | p.ConvolveBackwardData)
        # Such a launch that touches no map prepares the weights.
        first += [(one, not packs or any(t.buffer in maps for t in one.tensors)) for one in lower_part(part)]
    yield from (launch for launch, _ in first)
    repeated = [(launch, _advance(launch, moving, op.slices)) for launch, repeats in first if repeats]
    for index in range(1, op.slices):
        for launch, advance in repeated:
            yield launch._replace(call=launch.call._replace(shift=index * advance))
    yield from closing


def _advance(launch: Launch, moving: Collection[Buffer], slices: int) -> np.ndarray:
    """By how many bytes each of its arguments moves from one slice to the next."""
    buffers = (tensor.buffer if tensor else None for tensor in targets_of(launch.call))
    return np.array([b.size * b.dtype.itemsize // slices if b and b in moving else 0 for b in buffers], np.int64)
