"""What the entries of a [yolo] slot mean. The formulas serve arrays, the loss kernel's numbers and the exporter."""

from typing import NamedTuple

from darknet_py.formulas.maths import Real, exp


class YoloRules(NamedTuple):
    """The cfg's keys. Kinds are codes from overlap.py."""

    classes: int
    step: int  # between a slot's x, y, w, h and objectness: 2 if each of the first four has an uncertainty
    new_coords: bool
    scale_x_y: float
    ignore_thresh: float
    truth_thresh: float
    iou_thresh: float
    iou_thresh_kind: int
    iou_loss: int
    iou_normalizer: float
    obj_normalizer: float
    cls_normalizer: float  # 1 without counters_per_class
    uc_normalizer: float
    max_delta: float
    delta_normalizer: float
    label_smooth_eps: float
    objectness_smooth: bool
    focal_loss: bool
    objectness_iou: bool  # the target of a positive slot is its box's IoU with the truth, not 1


def stretched(r: YoloRules, chance: Real) -> Real:
    """A centre's offset in its cell. With scale_x_y above 1 it can reach the cell's edges."""
    return r.scale_x_y * chance - (r.scale_x_y - 1) / 2


def box_centre(r: YoloRules, chance: Real, cell: Real, cells: Real) -> Real:
    return (stretched(r, chance) + cell) / cells


def box_size(r: YoloRules, raw: Real, anchor: Real) -> Real:
    return (4.0 * raw * raw if r.new_coords else exp(raw)) * anchor
