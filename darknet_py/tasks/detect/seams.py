"""One picture's candidates from those of its tiles. A box that ends at a seam is only a piece of its object."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.tasks.detect.suppression import suppress
from darknet_py.tasks.detect.tiles import OVERLAP, Window

MARGIN = 0.02  # of a tile: a box that ends this near to a seam counts as cut
SAME_PIECE = 0.7  # the IoU of two pieces that are one
COVERED = 0.7  # the share of a box that lies in another, for it to count as inside
AGREE = 0.5  # the IoU of two boxes of one object, within what both their tiles see
COMPARABLE = 0.5  # a box is evidence about another only with this share of its score


class _Boxes(NamedTuple):
    """In fractions of the picture. Corners and views are left, top, right and bottom."""

    rows: np.ndarray  # candidates
    corners: np.ndarray
    classes: np.ndarray  # the best of each
    scores: np.ndarray  # of those
    views: np.ndarray  # of their tiles
    cut: np.ndarray

    def pick(self, which: np.ndarray) -> "_Boxes":
        return _Boxes(*(column[which] for column in self))

    def meeting(self, view: np.ndarray) -> "_Boxes":
        return self.pick(_area(_common(self.corners, view)) > 0)


def _together(parts: Sequence[_Boxes]) -> _Boxes:
    return _Boxes(*map(np.concatenate, zip(*parts, strict=True)))


def _common(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.concatenate([np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])], -1)


def _area(corners: np.ndarray) -> np.ndarray:
    return np.maximum(corners[..., 2] - corners[..., 0], 0) * np.maximum(corners[..., 3] - corners[..., 1], 0)


def _inside(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    return _area(_common(inner, outer)) > COVERED * _area(inner)


def _agree(a: np.ndarray, b: np.ndarray, view: np.ndarray) -> np.ndarray:
    a, b = _common(a, view), _common(b, view)
    shared = _area(_common(a, b))
    return shared > AGREE * (_area(a) + _area(b) - shared)


def _view(window: Window) -> np.ndarray:
    return np.hstack([window.start, window.start + window.size])


def _clear_view(window: Window) -> np.ndarray:
    """A box within this is not cut. The picture's own edges cut nothing."""
    low, high = window.start + MARGIN * window.size, window.start + (1 - MARGIN) * window.size
    last = window.start + window.size > 1 - 1e-9
    return np.hstack([np.where(window.start > 0, low, -np.inf), np.where(last, np.inf, high)])


def _placed(window: Window, rows: np.ndarray) -> _Boxes:
    """From one tile's candidates, in fractions of it."""
    rows, view, clear = rows.copy(), _view(window), _clear_view(window)
    rows[:, :2] = window.start + rows[:, :2] * window.size
    rows[:, 2:4] *= window.size
    low, high = rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2
    cut_low, cut_high, reach = low < clear[:2], high > clear[2:], (OVERLAP - MARGIN) * window.size
    # A piece that lies within the overlap is seen, with more of its object, by the next tile.
    seen_better = ((cut_low & (high < view[:2] + reach)) | (cut_high & (low > view[2:] - reach))).any(1)
    if (cut := (cut_low | cut_high).any(1)).sum() > 1:
        suppress(pieces := rows[cut], SAME_PIECE)
        rows[cut] = pieces
    scores, views = rows[:, 5:], np.tile(view, (len(rows), 1))
    boxes = _Boxes(rows, np.hstack([low, high]), scores.argmax(1), scores.max(1), views, cut)
    return boxes.pick(~seen_better & (boxes.scores > 0) & (rows[:, :2] < 1).all(1))  # and not beside the picture


def _believable(coarse: _Boxes, finer: _Boxes) -> np.ndarray:
    """A shrunken cluster of small objects can pass for a large one.

    So a box of a coarser level that holds a better box counts only if a finer tile found a piece of it.
    """
    corners, scores = coarse.corners[:, None], coarse.scores[:, None]
    holds_better = (~finer.cut & (finer.scores > scores) & _inside(finer.corners, corners)).any(1)
    alike = (finer.classes == coarse.classes[:, None]) & (finer.scores > COMPARABLE * scores)
    return ~holds_better | (finer.cut & alike & _agree(corners, finer.corners, finer.views)).any(1)


def _unexplained(pieces: _Boxes, wholes: _Boxes) -> np.ndarray:
    """Whether no whole box holds each. Its class does not count, since half an object is easily mistaken."""
    comparable = wholes.scores > COMPARABLE * pieces.scores[:, None]
    return ~(comparable & _inside(pieces.corners[:, None], wholes.corners)).any(1)


def _joined(pieces: _Boxes) -> np.ndarray:
    """From the best down, each piece takes in those of its class that continue it in other tiles."""
    rows, corners, classes, scores, views, _ = pieces
    free, kept = np.ones(len(rows), bool), []
    for best in np.argsort(-scores):
        if not free[best]:
            continue
        free[best], members = False, [best]
        for member in members:  # which grows meanwhile
            others = np.flatnonzero(free & (classes == classes[best]))
            joining = others[_agree(corners[member], corners[others], _common(views[member], views[others]))]
            free[joining] = False
            members += joining[scores[joining] > COMPARABLE * scores[best]].tolist()
        low, high = corners[members, :2].min(0), corners[members, 2:].max(0)
        rows[best, :4] = *(low + high) / 2, *(high - low)
        kept.append(best)
    return rows[kept]


def merge(found: Iterable[tuple[Window, np.ndarray]]) -> np.ndarray:
    """From each tile's candidates, a level after another, to candidates in fractions of the picture."""
    levels = list[list[_Boxes]]()
    for _, group in itertools.groupby(found, lambda tile: tile[0].level):
        windows, candidates = zip(*group, strict=True)
        tiles = list(map(_placed, windows, candidates))
        if levels:
            finer = _together([tile for level in levels for tile in level])
            tiles = [
                tile.pick(_believable(tile, finer.meeting(_view(window))))
                for window, tile in zip(windows, tiles, strict=True)
            ]
        levels.append(tiles)
    wholes = _together([tile.pick(~tile.cut) for level in levels for tile in level])
    pieces = [tile.pick(tile.cut) for tile in levels[0] if tile.cut.any()]
    pieces = [tile.pick(_unexplained(tile, wholes.meeting(tile.views[0]))) for tile in pieces]
    return np.concatenate([wholes.rows, _joined(_together(pieces))]) if pieces else wholes.rows
