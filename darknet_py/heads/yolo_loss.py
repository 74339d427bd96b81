"""The deltas of [yolo] and [Gaussian_yolo], by Darknet's rules and in its order.

The rules are for one slot. A CPU runs them from the kernel below, and a GPU, as CUDA, from kernels/yolo.cu.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from darknet_py.formulas.activations import clamp, finite_or_zero, logistic
from darknet_py.formulas.maths import Real, exp, log, sqrt
from darknet_py.heads.overlap import GIOU, MSE, Box, iou, overlap_deltas, overlap_of
from darknet_py.heads.yolo_boxes import YoloRules, box_centre, box_size, stretched
from darknet_py.jit.kernel import Kernel
from darknet_py.jit.simd import LANES, Floats, Ints, outlined, splat, store_part
from darknet_py.plan.primitives import Primitive


class YoloPass(NamedTuple):
    raw: Floats  # [image][row][column][slot][entry]
    delta: Floats  # the same
    truth: Floats
    truth_starts: Ints  # [image + 1]
    anchors: Floats  # [anchor][w, h] as fractions of the network's input
    mask: Floats  # the anchor of each slot
    class_weights: Floats
    totals: Floats  # [image][positives, their IoU, their GIoU, squared box deltas, other squared deltas]
    rules: YoloRules
    rows: int
    columns: int
    slots: int
    anchor_count: int


@dataclass
class YoloLoss(Primitive):
    """Its operands are those of YoloPass: tensors in a plan, or arrays on the host."""

    WRITES = ("delta", "totals")
    raw: Any
    delta: Any
    truth: Any
    truth_starts: Any
    anchors: Any
    mask: Any
    class_weights: Any
    totals: Any
    rules: YoloRules

    def arguments(self) -> YoloPass:
        return YoloPass(
            raw=Floats(self.raw),
            delta=Floats(self.delta),
            truth=Floats(self.truth),
            truth_starts=Ints(self.truth_starts),
            anchors=Floats(self.anchors),
            mask=Floats(self.mask),
            class_weights=Floats(self.class_weights),
            totals=Floats(self.totals),
            rules=self.rules,
            rows=self.raw.shape[1],
            columns=self.raw.shape[2],
            slots=self.mask.size,
            anchor_count=self.anchors.shape[0],
        )


def entries_of(r: YoloRules) -> int:
    return 4 * r.step + 1 + r.classes


def chance(r: YoloRules, raw: Real) -> Real:
    """With new_coords the convolution before the head has applied the sigmoid."""
    return raw + 0.0 if r.new_coords else logistic(raw)


class Slot(NamedTuple):
    raw: Floats
    delta: Floats
    row: int
    column: int
    anchor: int


def slot_at(a: YoloPass, image: int, row: int, column: int, slot: int) -> Slot:
    at = (((image * a.rows + row) * a.columns + column) * a.slots + slot) * entries_of(a.rules)
    return Slot(a.raw + at, a.delta + at, row, column, int(a.mask[slot]))


def _decode(a: YoloPass, s: Slot) -> Box:
    r = a.rules
    return (
        box_centre(r, chance(r, s.raw[0]), s.column, a.columns),
        box_centre(r, chance(r, s.raw[r.step]), s.row, a.rows),
        box_size(r, s.raw[2 * r.step], a.anchors[2 * s.anchor]),
        box_size(r, s.raw[3 * r.step], a.anchors[2 * s.anchor + 1]),
    )


def _truth(a: YoloPass, index: int) -> Box:
    row = a.truth + 5 * index
    return row[1] + 0.0, row[2] + 0.0, row[3] + 0.0, row[4] + 0.0


@outlined
def _box_rule(a: YoloPass, s: Slot, truth: Box, weight: float) -> None:
    r, cell, grid = a.rules, (s.column, s.row), (a.columns, a.rows)
    pulls, boost = overlap_deltas(r.iou_loss, _decode(a, s), truth), 2 - truth[2] * truth[3]
    for k in range(4):
        raw, error, pull = s.raw[k * r.step], 0.0, pulls[k]
        if k < 2:
            error = truth[k] * grid[k] - cell[k] - stretched(r, chance(r, raw))
        else:
            multiple = truth[k] / a.anchors[2 * s.anchor + k - 2]
            error = (sqrt(multiple / 4) if r.new_coords else log(multiple)) - raw
            pull *= 1.0 if r.new_coords else exp(raw)
        if r.step == 2:
            z = logistic(s.raw[2 * k + 1])
            density = math.exp(-error * error / (2 * z * z)) / (math.sqrt(2 * math.pi) * (z + 0.3))
            gain = 0.5 * boost * density / (density + 1e-9)
            s.delta[2 * k + 1] += _limited(r, r.uc_normalizer * gain * (error * error / z**3 - 1 / (z + 0.3)))
            pull = gain * error / (z * z) if r.iou_loss == MSE else pull
        if r.step == 1 and r.iou_loss == MSE:
            s.delta[k] += finite_or_zero(r.iou_normalizer * weight * boost * error)
        else:
            s.delta[k * r.step] += _limited(r, r.iou_normalizer * weight * pull)


def _limited(r: YoloRules, delta: float) -> Real:
    return clamp(finite_or_zero(delta), -r.max_delta, r.max_delta)


@outlined
def _class_rule(r: YoloRules, s: Slot, label: int, weight: float) -> None:
    raw = s.raw + (4 * r.step + 1)
    delta = s.delta + (4 * r.step + 1)
    low = r.label_smooth_eps / 2
    q = chance(r, raw[label])
    if delta[label]:  # the slot has another truth already, whose class stays
        delta[label] = weight * (1 - low - q)
    elif r.focal_loss:
        gain = 0.5 * (1 - q) * (1 - q - 2 * q * log(q + 1e-15))
        for k in range(r.classes):
            delta[k] = gain * ((k == label) - chance(r, raw[k]))
    else:
        for k in range(r.classes):
            delta[k] = low - chance(r, raw[k])
        delta[label] = weight * r.cls_normalizer * (1 - low - q)


def push_down(a: YoloPass, image: int, s: Slot) -> None:
    """Starts a slot's deltas, which are zeros. Its objectness is pushed down, unless its box is near a truth."""
    r, at = a.rules, 4 * a.rules.step
    box, objectness, best, nearest = _decode(a, s), chance(r, s.raw[at]), 0.0, -1
    for index in range(a.truth_starts[image], a.truth_starts[image + 1]):
        overlap = iou(box, _truth(a, index))
        if overlap > best:
            best, nearest = overlap, index
    s.delta[at] = -r.obj_normalizer * objectness
    if best > r.ignore_thresh:
        for k in range(r.classes):
            if chance(r, s.raw[at + 1 + k]) > 0.25:
                s.delta[at] = r.obj_normalizer * (best - objectness) if r.objectness_smooth else 0.0
                break
    if best > r.truth_thresh:
        label, truth = int(a.truth[5 * nearest]), _truth(a, nearest)
        target = best * best if r.objectness_smooth else 1.0
        weight = a.class_weights[label] + 0.0
        s.delta[at] = r.obj_normalizer * (target - objectness)
        _class_rule(r, s, label, weight)
        _box_rule(a, s, truth, weight)
        if r.objectness_smooth:
            s.delta[at + 1 + label] = weight * (target - chance(r, s.raw[at + 1 + label]))


def _anchor_box(a: YoloPass, anchor: int, truth: Box) -> Box:
    return truth[0], truth[1], a.anchors[2 * anchor] + 0.0, a.anchors[2 * anchor + 1] + 0.0


def cell_of(a: YoloPass, index: int) -> int:
    """Of a truth. It is rounded to float32 as in Darknet, where 0.7 * 10 is in cell 7."""
    truth = _truth(a, index)
    row = max(0, min(a.rows - 1, int(np.float32(truth[1] * a.rows))))
    return row * a.columns + max(0, min(a.columns - 1, int(np.float32(truth[0] * a.columns))))


def assign(a: YoloPass, s: Slot, index: int) -> tuple[float, float, float]:
    """A slot in a truth's cell is positive if its anchor is the best, or near enough. Returns 1, IoU and GIoU if so."""
    r, best, chosen, label, truth = a.rules, 0.0, 0, int(a.truth[5 * index]), _truth(a, index)
    for anchor in range(a.anchor_count):
        overlap = iou(_anchor_box(a, anchor, truth), truth)
        if overlap > best:
            best, chosen = overlap, anchor
    near = r.iou_thresh < 1 and overlap_of(r.iou_thresh_kind, _anchor_box(a, s.anchor, truth), truth) > r.iou_thresh
    if s.anchor != chosen and not near:
        return 0.0, 0.0, 0.0
    weight, at, fit = a.class_weights[label] + 0.0, 4 * r.step, iou(_decode(a, s), truth)
    _box_rule(a, s, truth, weight)
    _class_rule(r, s, label, weight)
    if not r.objectness_smooth or s.delta[at] == 0:
        s.delta[at] = weight * r.obj_normalizer * ((fit if r.objectness_iou else 1.0) - chance(r, s.raw[at]))
    return 1.0, fit, overlap_of(GIOU, _decode(a, s), truth)


def settle(r: YoloRules, delta: Floats) -> tuple[float, float]:
    """Averages a slot's box deltas over its classes, and returns the squares of those and of the rest."""
    at, box_cost, labels = 4 * r.step, 0.0, 0
    other_cost = delta[at] ** 2 + 0.0
    if delta[0] or delta[2 * r.step] or delta[at + 1]:  # it is not background
        for k in range(r.classes):
            labels += delta[at + 1 + k] > 0
            other_cost += delta[at + 1 + k] ** 2
        for k in range(at):
            if r.iou_thresh < 1 and labels and delta[at]:
                delta[k] /= labels
            box_cost += delta[k] ** 2
    for k in range(entries_of(r) if r.delta_normalizer != 1 else 0):
        delta[k] *= r.delta_normalizer
    return box_cost, other_cost


@Kernel
def yolo_loss(a: YoloPass, image: int, scratch: Floats) -> None:
    entries, totals = entries_of(a.rules), a.totals + 5 * image
    for row in range(a.rows):
        for column in range(a.columns):
            for slot in range(a.slots):
                s = slot_at(a, image, row, column, slot)
                for k in range(0, entries, LANES):
                    store_part(s.delta + k, splat(0.0), entries - k)
                push_down(a, image, s)
    store_part(totals, splat(0.0), 3)
    for index in range(a.truth_starts[image], a.truth_starts[image + 1]):
        row, column = divmod(cell_of(a, index), a.columns)
        for slot in range(a.slots):
            matched = assign(a, slot_at(a, image, row, column, slot), index)
            for k in range(3):
                totals[k] += matched[k]
    box_cost = other_cost = 0.0
    for slot in range(a.rows * a.columns * a.slots):
        box, other = settle(a.rules, slot_at(a, image, 0, 0, 0).delta + slot * entries)
        box_cost, other_cost = box_cost + box, other_cost + other
    totals[3], totals[4] = box_cost, other_cost
