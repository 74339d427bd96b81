"""How the tensor cores' products are cut up among blocks, and which way is the fastest for a problem."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from darknet_py.support.rounding import ceil_div

BAND, WARPS = 32, 8  # as in kernels/tensor_product.cuh


class Tiling(NamedTuple):
    """A block makes rows x columns of a product. The same fields as in kernels/tensor_product.cuh, and one more."""

    warpgroups: bool  # Hopper's wgmma, instead of mma.sync
    rows: int
    columns: int
    terms: int  # in a stage
    stages: int
    lag: int  # stages whose wgmma may still run when the next are started
    cached: bool  # whether copies go through L1
    resident: int  # blocks on a multiprocessor

    @property
    def name(self) -> str:
        return f"{'warpgroups' if self.warpgroups else 'tensor'}_{self.rows}x{self.columns}x{self.terms}"

    def shared_bytes(self, statistics: bool) -> int:
        """For the stages, and each warp's statistics. On sm_86, two blocks may have 49 KB each."""
        sums = statistics * WARPS * 2 * (self.columns if self.warpgroups else BAND)
        return 2 * self.stages * self.terms * (self.rows + self.columns) + 4 * sums


TILINGS = [
    Tiling(False, 128, 128, 32, 3, 0, False, 2),
    Tiling(False, 128, 64, 32, 3, 0, False, 2),
    Tiling(False, 128, 32, 32, 4, 0, False, 2),
    Tiling(False, 64, 64, 32, 4, 0, False, 2),
    Tiling(True, 128, 256, 64, 4, 1, False, 1),
    Tiling(True, 128, 128, 64, 3, 0, False, 2),
    Tiling(True, 128, 64, 64, 4, 0, False, 2),
    Tiling(True, 128, 32, 32, 4, 0, False, 3),
]


def header() -> str:
    """Calls a macro for each. Below sm_80, chunks wait in registers, which leaves no room for a second block."""
    lines = []
    for tiling in TILINGS:
        fields = ", ".join(str(int(field)) for field in tiling[:-1])
        call = f"TILING({tiling.name}, HAS_ASYNC_COPIES ? {tiling.resident} : 1, {fields})"
        lines += ["#if HAS_WARPGROUPS", call, "#endif"] if tiling.warpgroups else [call]
    return "\n".join(lines) + "\n"


class Problem(NamedTuple):
    """Of each group: [rows][terms] @ [terms][columns]."""

    rows: int
    columns: int
    terms: int
    groups: int

    def tiles(self, tiling: Tiling) -> tuple[int, int]:
        """Down, and across all groups."""
        return ceil_div(self.rows, tiling.rows), ceil_div(self.columns, tiling.columns) * self.groups


# A multiprocessor's pace, in cycles.
MULTIPLY_ADDS = {False: 1024, True: 2048}  # in each, without warpgroups and with
FETCHED_BYTES = 40  # in each, from L2
WRITTEN_SUMS = 12  # in each
STAGE, TILE, LATENCY = 60, 400, 900  # to issue a stage's copies; to begin a tile; for a copy to arrive


def _cycles(tiling: Tiling, tiles: int, terms: int, processors: int) -> float:
    """Of the busiest multiprocessor. Blocks that share one hide each other's waits and endings."""
    own, sums = ceil_div(tiles, processors), tiling.rows * tiling.columns
    together = min(own, tiling.resident)
    stage = max(
        sums * tiling.terms / MULTIPLY_ADDS[tiling.warpgroups],
        2 * tiling.terms * (tiling.rows + tiling.columns) / FETCHED_BYTES,
        LATENCY / together / (tiling.stages - 1 - tiling.lag),
    )
    return own * (ceil_div(terms, tiling.terms) * (stage + STAGE) + (TILE + sums / WRITTEN_SUMS) / together)


def for_convolution(tilings: Sequence[Tiling], processors: int, problem: Problem) -> tuple[Tiling, int]:
    """With the number of blocks that share the rows."""
    tiling = min(tilings, key=lambda t: _cycles(t, math.prod(problem.tiles(t)), problem.terms, processors))
    down, across = problem.tiles(tiling)
    return tiling, min(down, max(1, tiling.resident * processors // across))


def for_weight_gradient(tilings: Sequence[Tiling], processors: int, problem: Problem) -> tuple[Tiling, int]:
    """With the number of blocks that share the terms. Each share's sums are written and read again."""

    def cycles(choice: tuple[Tiling, int]) -> float:
        tiling, shares = choice
        tiles, terms = math.prod(problem.tiles(tiling)) * shares, ceil_div(problem.terms, shares)
        partials = 8 * problem.rows * problem.columns * problem.groups * shares / (processors * FETCHED_BYTES / 2)
        return _cycles(tiling, tiles, terms, processors) + (shares > 1) * (partials + 4 * LATENCY)

    choices = (
        (tiling, max(1, min(each * processors // math.prod(problem.tiles(tiling)), problem.terms // tiling.terms)))
        for tiling in tilings
        for each in range(7)  # blocks for each multiprocessor
    )
    return min(choices, key=cycles)
