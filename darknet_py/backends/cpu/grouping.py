"""Grouped convolutions, recast for kernels that want whole vectors or a single group."""

import math
from collections.abc import Iterator
from dataclasses import replace

from darknet_py.jit.simd import LANES
from darknet_py.plan.correlation import Correlation
from darknet_py.plan.primitives import Contract, Convolve, ConvolveBackwardData, ConvolveBackwardWeights, Primitive
from darknet_py.plan.tensor import Tensor


def with_wide_groups(op: Primitive) -> Iterator[Primitive]:
    """Primitives that do what `op` does, with groups narrower than a vector joined, and zeros between their weights."""
    if not isinstance(op, Convolve | ConvolveBackwardData | ConvolveBackwardWeights):
        yield op
        return
    weights = op.dweights if isinstance(op, ConvolveBackwardWeights) else op.weights
    size_y, size_x, channels, all_filters = weights.shape
    groups = (op.dx if isinstance(op, ConvolveBackwardData) else op.x).channels // channels
    filters = all_filters // groups
    joined = math.gcd(groups, 1 << (max(LANES // filters, 1).bit_length() - 1))
    if joined == 1 or channels == filters == 1:  # depthwise has kernels of its own
        yield op
        return
    wide = Tensor.new(size_y, size_x, joined * channels, all_filters, fixed=weights.buffer.fixed)
    narrow = weights.reshape(size_y * size_x, channels, groups // joined, joined, filters)
    strides = (wide.strides[1], all_filters, joined * filters, channels * all_filters + filters, 1)
    diagonal = replace(wide, shape=narrow.shape, strides=strides)
    yield Contract(wide, None, scale=0.0, layer=op.layer)
    if isinstance(op, ConvolveBackwardWeights):
        yield replace(op, dweights=wide)
        yield Contract(narrow, diagonal, addend=narrow, layer=op.layer)
    else:
        yield Contract(diagonal, narrow, layer=op.layer)
        yield replace(op, weights=wide)


def each_group(problem: Correlation) -> Iterator[Correlation]:
    g = problem.geometry
    for group in range(g.groups):
        inputs, outputs = (slice(group * count, (group + 1) * count) for count in (g.channels, g.filters))
        y, addend = problem.y[:, :, :, outputs], problem.addend and problem.addend[:, :, :, outputs]
        scale, shift = (tensor and tensor[outputs] for tensor in (problem.scale, problem.shift))
        x, weights = problem.x[:, :, :, inputs], problem.weights[:, :, group : group + 1]
        own = g._replace(groups=1)
        yield problem._replace(geometry=own, x=x, weights=weights, y=y, addend=addend, scale=scale, shift=shift)
