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


class Weights(NamedTuple):
    """As they lie. Either the filters are adjacent or the channels are."""

    start: Floats
    scale: Floats  # of each filter, or null. Only for adjacent filters
    shape: tuple[int, int, int, int, int]  # taps_y, taps_x, groups, channels, filters
    strides: tuple[int, int, int, int, int]


def weights_of(weights: Tensor, scale: Tensor | None = None) -> Weights:
    return Weights(Floats(weights), Floats(scale), weights.shape, weights.strides)  # type: ignore[arg-type]


class Panels(NamedTuple):
    start: Floats
    width: int
    panel_pitch: int
    channel_pitch: int


def pack_part(
    w: Weights, tap: int, group: int, channels: tuple[int, int], columns: tuple[int, int], to: Panels
) -> None:
    """From the first channel and column up to the second, in the order that they lie in. The columns start a panel."""
    (first_channel, end_channel), (first_column, end_column) = channels, columns
    _, taps_x, _, _, filters = w.shape
    source = w.start + (tap // taps_x * w.strides[0] + tap % taps_x * w.strides[1] + group * w.strides[2])
    if w.strides[4] == 1:
        for c in range(first_channel, end_channel):
            target = to.start + (c - first_channel) * to.channel_pitch
            for column in range(first_column, end_column, to.width):
                for k in range(0, to.width, LANES):
                    first = column + k
                    value = load_part(source + (c * w.strides[3] + first), filters - first)
                    if w.scale:
                        value *= load_part(w.scale + (group * filters + first), filters - first)
                    store(target + k, value)
                target = target + to.panel_pitch
        return
    square = local_vectors()
    for first in range(first_column, end_column, LANES):
        panel, offset = divmod(first - first_column, to.width)
        target = to.start + (panel * to.panel_pitch + offset - first_channel * to.channel_pitch)
        for c in range(first_channel, end_channel, LANES):
            for k in range(LANES):
                store(square + k * LANES, load(source + (min(first + k, filters - 1) * w.strides[4] + c)))
            transpose_square(square)
            for i in range(min(LANES, end_channel - c)):
                store(target + (c + i) * to.channel_pitch, load(square + i * LANES))


class Packing(NamedTuple):
    weights: Weights
    panels: Panels
    tap_pitch: int  # in a panel
    channels: int  # in a task, like columns
    columns: int


@Kernel
def pack_weights(a: Packing, task: int, scratch: Floats) -> None:
    """One task: a strip of the rows of one tap and group."""
    (_, _, groups, channels, filters), (start, width, panel_pitch, channel_pitch) = a.weights.shape, a.panels
    rest, part = divmod(task, ceil_div(filters, a.columns))
    rest, strip = divmod(rest, ceil_div(channels, a.channels))
    (tap, group), c, column = divmod(rest, groups), strip * a.channels, part * a.columns
    panel = group * ceil_div(filters, width) + column // width
    start = start + (panel * panel_pitch + tap * a.tap_pitch + c * channel_pitch)
    rows, columns = (c, min(channels, c + a.channels)), (column, min(round_up(filters, width), column + a.columns))
    pack_part(a.weights, tap, group, rows, columns, Panels(start, width, panel_pitch, channel_pitch))


def packed(
    weights: Tensor, width: int, taps_inside: bool = False, scale: Tensor | None = None
) -> tuple[Tensor, Launch]:
    """[group][panel][tap][channel][width], or [group][panel][channel][tap][width], and the launch that fills it."""
    taps_y, taps_x, groups, channels, filters = weights.shape
    taps, fixed = taps_y * taps_x, weights.buffer.fixed
    panels = Tensor.new(groups, ceil_div(filters, width), taps * channels, width, fixed=fixed)
    rows, columns = (STRIP, round_up(filters, width)) if weights.strides[4] == 1 else (channels, round_up(STRIP, width))
    tap_pitch, channel_pitch = (width, taps * width) if taps_inside else (channels * width, width)
    to = Panels(Floats(panels), width, panels.strides[1], channel_pitch)
    tasks = taps * groups * ceil_div(channels, rows) * ceil_div(filters, columns)
    return panels, launch(
        pack_weights.over(tasks, Packing(weights_of(weights, scale), to, tap_pitch, rows, columns)), once=fixed
    )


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
