"""How kernels with per-channel coefficients walk a tensor."""

import math
from typing import NamedTuple

from darknet_py.backends.cpu.blocks import task_size
from darknet_py.jit.simd import LANES
from darknet_py.plan.backend import Launch
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div, round_up

TASK_FLOATS = 1 << 15  # at least, or taking a task would cost as much as doing it
AMORTISING_ROWS, FEWEST_TASKS = 128, 8  # a task first fills its tables, which this many rows pay for
AHEAD = 1024  # floats by which to prefetch
MOST_TASKS = 256  # since each leaves a row of partial sums to be added


class Rows(NamedTuple):
    """A tensor as `height` rows of `length` floats. A row is several pixels where that makes whole vectors."""

    height: int
    length: int
    channels: int
    share: int  # rows in a task
    pitch: int  # of a table in scratch that has a value for each float of a row

    @property
    def tasks(self) -> int:
        return ceil_div(self.height, self.share)


class Reduction(NamedTuple):
    """A sum over the pixels, which can be taken on one slice of the batch at a time."""

    partials: Tensor  # [slice][task][2][row length]
    summing: Launch  # for the first slice
    closing: Launch  # after the last
    opening: tuple[Launch, ...] = ()  # once the first slice is there

    @property
    def launches(self) -> list[Launch]:
        """For a batch in one slice."""
        return [*self.opening, self.summing, self.closing]


def pixels_to_join(tensor: Tensor) -> int:
    wanted = LANES // math.gcd(tensor.channels, LANES)
    while wanted * tensor.channels < 8 * LANES:  # or sums into a table would wait for each other
        wanted *= 2
    return math.gcd(tensor.size // tensor.channels, wanted)


def rows_of(tensor: Tensor, joined: int, slices: int = 1) -> Rows:
    """With `joined` pixels in a row."""
    length = joined * tensor.channels
    count = tensor.size // length
    share = task_size(
        count,
        max(ceil_div(TASK_FLOATS, length), min(AMORTISING_ROWS, count // FEWEST_TASKS), count * slices // MOST_TASKS),
    )
    return Rows(count, length, tensor.channels, share, round_up(length, LANES) + LANES)
