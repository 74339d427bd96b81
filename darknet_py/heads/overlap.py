"""Overlap measures of boxes (centre x, centre y, width, height). They work on scalars in kernels, and on arrays."""

import math
from typing import Any

from darknet_py.formulas.maths import Real, where

type Box = Any  # four numbers, or four arrays that broadcast
IOU, GIOU, DIOU, CIOU, MSE = range(5)
OVERLAP_KINDS = {"iou": IOU, "giou": GIOU, "diou": DIOU, "ciou": CIOU}
TINY = 1e-30


def spans(centre: Real, size: Real, other_centre: Real, other_size: Real) -> tuple[Real, Real]:
    """Along one axis: the length that two boxes share (negative if none), and the length that encloses both."""
    low, high = centre - size / 2, centre + size / 2
    other_low, other_high = other_centre - other_size / 2, other_centre + other_size / 2
    shared = where(high < other_high, high, other_high) - where(low > other_low, low, other_low)
    return shared, size + other_size - shared


def intersection_and_union(a: Box, b: Box) -> tuple[Real, Real]:
    width, height = spans(a[0], a[2], b[0], b[2])[0], spans(a[1], a[3], b[1], b[3])[0]
    shared = where(width > 0.0, width, 0.0) * where(height > 0.0, height, 0.0)
    return shared, a[2] * a[3] + b[2] * b[3] - shared


def iou(a: Box, b: Box) -> Real:
    shared, union = intersection_and_union(a, b)
    return shared / (union + TINY)


def centre_distance(a: Box, b: Box) -> Real:
    """The squared distance between the centres, over the squared diagonal of the enclosing box."""
    width, height = spans(a[0], a[2], b[0], b[2])[1], spans(a[1], a[3], b[1], b[3])[1]
    return ((a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2) / (width * width + height * height + TINY)


def shape_penalty(box: Box, truth: Box, overlap: float) -> tuple[float, float, float]:
    """CIoU's angle theta, its v, and its weight alpha."""
    theta = math.atan2(truth[2], truth[3]) - math.atan2(box[2], box[3])
    v = 4 * theta * theta / math.pi**2
    return theta, v, v / (1 - overlap + v + 1e-6)


def overlap_of(kind: int, a: Box, b: Box) -> float:
    plain: float = iou(a, b)
    if kind == GIOU:
        enclosing = spans(a[0], a[2], b[0], b[2])[1] * spans(a[1], a[3], b[1], b[3])[1]
        return plain - float((enclosing - intersection_and_union(a, b)[1]) / (enclosing + TINY))
    if kind == DIOU:
        return plain - float(centre_distance(a, b) ** 0.6)  # the power is Darknet's own
    if kind == CIOU:
        _, v, alpha = shape_penalty(a, b, plain)
        return plain - float(centre_distance(a, b)) - alpha * v
    return plain


def overlap_deltas(kind: int, box: Box, truth: Box) -> tuple[float, float, float, float]:
    """Darknet's pull on x, y, w and h. Not a true gradient, but the normalizers in cfgs are tuned to it."""
    shared_w, enclosing_w = spans(box[0], box[2], truth[0], truth[2])
    shared_h, enclosing_h = spans(box[1], box[3], truth[1], truth[3])
    dx, dw = _axis_deltas(kind, box, truth, shared_w, shared_h, enclosing_w, enclosing_h)
    turned_box = (box[1], box[0], box[3], box[2])
    turned_truth = (truth[1], truth[0], truth[3], truth[2])
    dy, dh = _axis_deltas(kind, turned_box, turned_truth, shared_h, shared_w, enclosing_h, enclosing_w)
    if kind == CIOU:
        shared = shared_w * shared_h
        theta, _, alpha = shape_penalty(box, truth, shared / (box[2] * box[3] + truth[2] * truth[3] - shared))
        pull = alpha * 8 / math.pi**2 * theta
        dw, dh = dw + pull * box[3], dh - pull * box[2]
    return dx, dy, dw, dh


def _axis_deltas(
    kind: int, box: Box, truth: Box, shared_w: float, shared_h: float, enclosing_w: float, enclosing_h: float
) -> tuple[float, float]:
    """For x and w. As in Darknet, the shared lengths are not clamped at 0."""
    shared, enclosing = shared_w * shared_h, enclosing_w * enclosing_h
    union = box[2] * box[3] + truth[2] * truth[3] - shared
    disjoint = shared_w <= 0 or shared_h <= 0
    diagonal = enclosing_w**2 + enclosing_h**2
    distance = (box[0] - truth[0]) ** 2 + (box[1] - truth[1]) ** 2
    centre, size = 0.0, 0.0
    for edge in range(2):  # left and right
        side = 2.0 * edge - 1.0
        beyond = side * (box[0] - truth[0]) + (box[2] - truth[2]) / 2
        d_shared = side * shared_h * (beyond < 0)
        d_enclosing = side * enclosing_h * (beyond > 0)
        d_union = side * box[3] - d_shared
        pull = 0.0 if union <= 0 or (disjoint and kind != IOU) else (union * d_shared - shared * d_union) / union**2
        if kind == GIOU:
            pull += (enclosing * d_union - union * d_enclosing) / enclosing**2
        centre, size = centre + pull, size + side * pull
        if kind == DIOU or kind == CIOU:  # noqa: SIM109  (this is also rendered as CUDA)
            spread = enclosing_w * (beyond > 0) * distance / diagonal**2
            centre = centre + (truth[0] - box[0]) / diagonal - 2 * side * spread
            size = size + spread
    return centre, size
