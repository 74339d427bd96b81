"""What ranks exchange in an iteration, so that together they compute what one process would.

Ranks take the subdivisions of a batch in order. Only the leader's update buffer carries the momentum, so the sum of
all the buffers is the buffer of a single process, and every rank makes the same update from it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from darknet_py.layers.layer import Layer
from darknet_py.plan.backend import Memory
from darknet_py.plan.primitives import NormCoefficients, Primitive
from darknet_py.support.team import Team
from darknet_py.support.workers import Job, Workers

BUCKET_FLOATS = 1 << 22  # at a time: enough to hide latency, and few enough to overlap the backward pass


class Bucket(NamedTuple):
    """A stretch of the backward pass, and the part of the update buffer that is complete after it."""

    ops: list[Primitive]
    start: int
    end: int


def buckets(backward: Sequence[Primitive], layers: Sequence[Layer], floats: int, trained_from: int) -> list[Bucket]:
    """Parameters lie in the layers' order, so the backward pass completes them from the end."""
    found, end, above = [], floats, math.inf
    for layer in reversed(layers):
        start = min((parameter.span.start for parameter in layer.parameters), default=end)
        if end - start >= BUCKET_FLOATS and start > trained_from:
            found.append(Bucket([op for op in backward if layer.index <= op.layer < above], start, end))
            end, above = start, layer.index
    return [*found, Bucket([op for op in backward if op.layer < above], trained_from, end)]


class GradientSums:
    """Sums buckets on another thread while the backward pass goes on. Meanwhile nothing else may call MPI."""

    def __init__(self, team: Team, pending: Memory) -> None:
        self._team, self._pending, self._thread = team, pending, Workers(1)
        self._under_way: list[Job[None]] = []

    def begin(self, bucket: Bucket) -> None:
        if self._team.size > 1 and bucket.end > bucket.start:
            loan = self._pending.lend(bucket.start, bucket.end - bucket.start, self._team.reads_gpu_memory)
            self._under_way.append(self._thread.submit(self._add_up, loan))

    def _add_up(self, loan: AbstractContextManager[Any]) -> None:
        with loan as buffer:
            self._team.add_up(buffer)

    def finish(self) -> None:
        while self._under_way:
            self._under_way.pop().result()


class RollingStatistics:
    """A pass turns a statistic r into k r + its own part. A rank decays its parts as the later passes would."""

    def __init__(self, team: Team, values: Memory, forward: Sequence[Primitive]) -> None:
        moves = [op for op in forward if isinstance(op, NormCoefficients) and op.x and team.size > 1]
        counts = Counter(
            (t.buffer.start, t.size, op.keep) for op in moves for t in (op.rolling_mean, op.rolling_variance)
        )
        self._team = team
        self._values = values
        self._spans = [(start, size) for start, size, _ in counts]
        self._keep = (
            np.repeat([keep**count for (_, _, keep), count in counts.items()], [size for _, size in self._spans])
            if counts
            else np.zeros(0)
        )

    def read(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(self._values.read(*span) for span in self._spans)])

    def merge(self, before: np.ndarray, subdivisions: int) -> None:
        if not self._spans:
            return
        own, keep, at = self._team.shard(subdivisions), self._keep, 0
        parts = (keep ** (subdivisions - own.stop) * (self.read() - keep ** len(own) * before)).astype(np.float32)
        self._team.add_up(parts)
        merged = (keep**subdivisions * before + parts).astype(np.float32)
        for start, size in self._spans:
            self._values.write(start, merged[at : (at := at + size)])
