"""Rearranges weights into panels, in the order in which a product reads them."""

from typing import NamedTuple

from darknet_py.backends.cpu.blocks import launch
from darknet_py.backends.cpu.int16 import round_columns, row_words
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, load, load_part, local_vectors, store, transpose_square
from darknet_py.plan.backend import Launch
from darknet_py.plan.tensor import Tensor
from darknet_py.support.rounding import ceil_div, round_up

STRIP = 64  # channels, or filters when transposing, in a task


class Packing(NamedTuple):
    weights: Floats
    scale: Floats  # of each filter, or null. Only for weights whose filters are adjacent
    panels: Floats
    shape: tuple[int, int, int, int, int]  # taps_y, taps_x, groups, channels, filters
    strides: tuple[int, int, int, int, int]
    width: int  # of a panel
    tap_pitch: int  # in a panel
    channel_pitch: int
    strips: int


@Kernel
def pack_weights(a: Packing, task: int, scratch: Floats) -> None:
    """One task: a strip of the rows of one tap and group, which are read in the order that they lie in."""
    taps_y, taps_x, groups, channels, filters = a.shape
    rest, strip = divmod(task, a.strips)
    tap, group = divmod(rest, groups)
    source = a.weights + (tap // taps_x * a.strides[0] + tap % taps_x * a.strides[1] + group * a.strides[2])
    panel_size, panels = taps_y * taps_x * channels * a.width, ceil_div(filters, a.width)
    target = a.panels + (group * panels * panel_size + tap * a.tap_pitch)
    if a.strides[4] == 1:
        for c in range(strip * STRIP, min(channels, (strip + 1) * STRIP)):
            for panel in range(panels):
                for k in range(0, a.width, LANES):
                    first = panel * a.width + k
                    value = load_part(source + (c * a.strides[3] + first), filters - first)
                    if a.scale:
                        value *= load_part(a.scale + (group * filters + first), filters - first)
                    store(target + (panel * panel_size + c * a.channel_pitch + k), value)
        return
    square = local_vectors()
    for first in range(strip * STRIP, min(panels * a.width, (strip + 1) * STRIP), LANES):
        column = target + (first // a.width * panel_size + first % a.width)
        for c in range(0, channels, LANES):
            for k in range(LANES):
                row = source + (min(first + k, filters - 1) * a.strides[4] + c)
                store(square + k * LANES, load(row))
            transpose_square(square)
            for i in range(min(LANES, channels - c)):
                store(column + (c + i) * a.channel_pitch, load(square + i * LANES))


def packed(
    weights: Tensor, width: int, taps_inside: bool = False, scale: Tensor | None = None
) -> tuple[Tensor, Launch]:
    """[group][panel][tap][channel][width], or [group][panel][channel][tap][width], and the launch that fills it."""
    taps_y, taps_x, groups, channels, filters = weights.shape
    taps, fixed = taps_y * taps_x, weights.buffer.fixed
    panels = Tensor.new(groups, ceil_div(filters, width), taps * channels, width, fixed=fixed)
    strips = ceil_div(channels if weights.strides[4] == 1 else round_up(filters, width), STRIP)
    pitches = (width, taps * width) if taps_inside else (channels * width, width)
    pointers = Floats(weights), Floats(scale), Floats(panels)
    arguments = Packing(*pointers, weights.shape, weights.strides, width, *pitches, strips)  # type: ignore[arg-type]
    return panels, launch(pack_weights.over(taps * groups * strips, arguments), once=fixed)


class Rounding(NamedTuple):
    panels: Floats
    words: Floats
    depth: int
    width: int
    run: int  # rows of a panel that share a scale


@Kernel
def round_panel(a: Rounding, task: int, scratch: Floats) -> None:
    runs = ceil_div(a.depth, a.run)
    for run in range(runs):
        terms, source = min(a.run, a.depth - run * a.run), a.panels + (task * a.depth + run * a.run) * a.width
        words = a.words + (task * runs + run) * (row_words(a.run) + 1) * a.width
        round_columns(source, a.width, terms, a.width, words, a.width, row_words(terms))


def rounded(panels: Tensor, run: int) -> tuple[Tensor, Launch]:
    """[group][panel][run][word][width] in int16, and the launch that fills it."""
    (groups, count, depth, width), fixed = panels.shape, panels.buffer.fixed
    words = Tensor.new(groups * count, ceil_div(depth, run), row_words(run) + 1, width, fixed=fixed)
    step = round_panel.over(groups * count, Rounding(Floats(panels), Floats(words), depth, width, run))
    return words, launch(step, once=fixed)
