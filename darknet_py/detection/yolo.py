"""The [yolo] and [Gaussian_yolo] heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from darknet_py.detection.head import Head, HeadLoss, candidate_rows
from darknet_py.detection.overlap import GIOU, MSE
from darknet_py.detection.yolo_loss import (
    YoloPass,
    YoloRules,
    anchor_multiple,
    chance,
    offset_in_cell,
    stretched,
    yolo_loss,
)
from darknet_py.jit.pool import run
from darknet_py.jit.simd import Floats, Longs
from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import Tensor


@dataclass(frozen=True)
class Yolo(Head):
    rules: YoloRules
    anchors: np.ndarray  # float32 [anchor][w, h] as fractions of the network's input
    mask: np.ndarray  # int64: the anchor of each slot
    class_weights: np.ndarray
    class_map: np.ndarray | None  # renumbers the classes of the truth
    delta_normalizer: float
    show_details: bool

    def _slots(self, raw: np.ndarray) -> np.ndarray:
        return raw.reshape(*raw.shape[:-1], len(self.mask), -1)

    def activate_in_plan(self, graph: Graph, raw: Tensor) -> Tensor:
        r = self.rules
        output = graph.multiply(raw) if r.new_coords else graph.activate(raw, "logistic")
        slots, raw_slots = (tensor.reshape(-1, raw.channels // len(self.mask)) for tensor in (output, raw))
        centres, sizes = slots[:, : 2 * r.step : r.step], slice(2 * r.step, 4 * r.step, r.step)
        graph.write(slots[:, sizes], raw_slots[:, sizes])
        if r.scale_x_y != 1:
            graph.write(centres, centres, scale=r.scale_x_y)
            graph.write(centres, None, scale=stretched(r, 0.0), add=True)
        return output

    def candidates(self, raw: np.ndarray, thresh: float) -> np.ndarray:
        r, slots = self.rules, self._slots(raw)
        objectness = chance(r, slots[..., 4 * r.step])
        row, column, slot = found = np.nonzero(objectness > thresh)
        entries, anchors = slots[found], self.anchors[self.mask[slot]]
        boxes = (
            (column + offset_in_cell(r, entries[:, 0])) / raw.shape[1],
            (row + offset_in_cell(r, entries[:, r.step])) / raw.shape[0],
            anchor_multiple(r, entries[:, 2 * r.step]) * anchors[:, 0],
            anchor_multiple(r, entries[:, 3 * r.step]) * anchors[:, 1],
        )
        chances = chance(r, entries[:, 4 * r.step + 1 :])
        if r.step == 2:
            chances *= 1 - chance(r, entries[:, 1:8:2]).mean(1, keepdims=True)
        return candidate_rows(boxes, objectness[found], chances, thresh)

    def loss(self, raw: np.ndarray, truth: Sequence[np.ndarray], seen: int, deltas: np.ndarray) -> HeadLoss:
        r, (images, rows, columns, _) = self.rules, raw.shape
        boxes = np.concatenate(truth).astype(np.float32)
        starts = np.cumsum([0, *map(len, truth)], dtype=np.int64)
        if self.class_map is not None:
            boxes[:, 0] = self.class_map[boxes[:, 0].astype(int)]
        if not ((boxes[:, 0] >= 0) & (boxes[:, 0] < self.classes)).all():
            raise ValueError(f"The truth has a class outside 0 to {self.classes - 1}.")
        totals = np.zeros((images, 5), np.float32)
        arguments = YoloPass(
            r, Floats(raw), Floats(deltas), Floats(boxes), Longs(starts), Floats(self.anchors), Longs(self.mask),
            Floats(self.class_weights), Floats(totals), rows, columns, len(self.mask), len(self.anchors),
        )  # fmt: skip
        run(yolo_loss.over(images, arguments))
        if self.delta_normalizer != 1:
            deltas *= self.delta_normalizer

        positives, iou_sum, giou_sum, box_squares, other_squares = totals.sum(0, dtype=np.float64)
        count = max(positives, 1)
        squares = box_squares + other_squares
        class_cost = r.obj_normalizer * other_squares
        cost = squares
        if r.iou_loss != MSE and self.show_details:
            cost = class_cost + r.iou_normalizer * (positives - (giou_sum if r.iou_loss == GIOU else iou_sum)) / count
        name = {MSE: "mse", GIOU: "giou"}.get(r.iou_loss, "iou")
        report = (
            f"v3 ({name} loss, Normalizer: (iou: {r.iou_normalizer:.2f}, obj: {r.obj_normalizer:.2f}, "
            f"cls: {r.cls_normalizer:.2f}) Region {self.index} Avg (IOU: {iou_sum / count:f}), count: {count:.0f}, "
            f"class_loss = {class_cost / images:f}, iou_loss = {(squares - class_cost) / images:f}, "
            f"total_loss = {squares / images:f} "
        )
        return HeadLoss(float(cost), report)
