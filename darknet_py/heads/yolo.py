"""The [yolo] and [Gaussian_yolo] heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from darknet_py.formulas.maths import Real
from darknet_py.heads.head import Decoded, Head, HeadLoss, Slots, sigmoid, slot_places
from darknet_py.heads.overlap import GIOU, MSE
from darknet_py.heads.yolo_boxes import YoloRules, box_centre, box_size, stretched
from darknet_py.heads.yolo_loss import YoloLoss, yolo_loss
from darknet_py.jit.pool import run
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import Sift
from darknet_py.plan.tensor import DType, Shape, Tensor


def _starts(truth: Sequence[np.ndarray]) -> np.ndarray:
    return np.cumsum([0, *map(len, truth)], dtype=np.int32)


@dataclass(frozen=True)
class Yolo(Head):
    rules: YoloRules
    anchors: np.ndarray  # float32 [anchor][w, h] as fractions of the network's input
    mask: np.ndarray  # int64: the anchor of each slot
    class_weights: np.ndarray
    class_map: np.ndarray | None  # renumbers the classes of the truth
    show_details: bool

    def _chances(self, entries: Real) -> Real:
        return entries if self.rules.new_coords else sigmoid(entries)

    def activate_in_plan(self, graph: Graph, raw: Tensor) -> Tensor:
        r = self.rules
        output = graph.multiply(raw) if r.new_coords else graph.activate(raw, "logistic")
        slots, raw_slots = (tensor.reshape(-1, raw.channels // len(self.mask)) for tensor in (output, raw))
        centres, sizes = slots[:, : 2 * r.step : r.step], slice(2 * r.step, 4 * r.step, r.step)
        if not r.new_coords:
            graph.write(slots[:, sizes], raw_slots[:, sizes])
        if r.scale_x_y != 1:
            graph.write(centres, centres, scale=r.scale_x_y)
            graph.write(centres, None, scale=stretched(r, 0.0), add=True)
        return output

    def decode(self, raw: Real, shape: Shape) -> Decoded:
        places = slot_places(shape[0], shape[1], len(self.mask))
        return self._decode(np.reshape(raw, (-1, len(places), shape[2] // len(self.mask))), places, shape)

    def sift(self, raw: Tensor) -> Sift:
        slots = raw.reshape(raw.shape[0], -1, raw.channels // len(self.mask))
        rows = Tensor.new(slots.size // slots.channels, 1 + slots.channels)
        return Sift(slots, Tensor.new(1), Tensor.new(raw.shape[0]), rows, 4 * self.rules.step, layer=self.index)

    def sift_limit(self, thresh: float) -> float:
        below = thresh * 0.999  # so that rounding loses none
        return below if self.rules.new_coords else math.log(below / (1 - below)) if below > 0 else -math.inf

    def candidates(self, raw: np.ndarray | Slots, thresh: float) -> np.ndarray:
        """Nearly every slot is background, so only those with enough objectness are decoded."""
        entries = raw.entries if isinstance(raw, Slots) else raw.reshape(-1, raw.shape[2] // len(self.mask))
        found = np.flatnonzero(self._chances(entries[:, 4 * self.rules.step]) > thresh)
        numbers = raw.numbers[found] if isinstance(raw, Slots) else found
        row, column, slot = np.unravel_index(numbers, (*raw.shape[:2], len(self.mask)))
        return self._decode(entries[found], np.column_stack([column, row, slot]), raw.shape).rows(thresh)

    def _decode(self, slots: Real, places: np.ndarray, shape: Shape) -> Decoded:
        r, step = self.rules, self.rules.step
        centres = box_centre(r, self._chances(slots[..., : 2 * step : step]), places[:, :2], np.array(shape[1::-1]))
        sizes = box_size(r, slots[..., 2 * step : 4 * step : step], self.anchors[self.mask[places[:, 2]]])
        objectness = weight = self._chances(slots[..., 4 * step : 4 * step + 1])
        if step == 2:  # [Gaussian_yolo] trusts a box less, the more uncertain its four numbers are
            weight = objectness * (1.0 - np.mean(self._chances(slots[..., 1:8:2]), axis=-1, keepdims=True))
        scores = weight * self._chances(slots[..., 4 * step + 1 :])
        return Decoded(np.concatenate([centres, sizes], -1), objectness, scores)

    def _boxes(self, truth: Sequence[np.ndarray], room: int = 0) -> np.ndarray:
        """All the images' rows, and zeros after them if there is room."""
        boxes = np.concatenate([*truth, np.zeros((max(0, room - sum(map(len, truth))), 5))], dtype=np.float32)
        if self.class_map is not None:
            boxes[:, 0] = self.class_map[boxes[:, 0].astype(int)]
        if not ((boxes[:, 0] >= 0) & (boxes[:, 0] < self.classes)).all():
            raise ValueError(f"The truth has a class outside 0 to {self.classes - 1}.")
        return boxes

    def _constants(self) -> list[np.ndarray]:
        return [self.anchors, self.mask.astype(np.float32), self.class_weights]

    def loss_in_plan(self, graph: Graph, raw: Tensor, deltas: Tensor, most_boxes: int) -> Tensor:
        truth = graph.feed((most_boxes, 5), lambda now: self._boxes(now.truth, most_boxes))
        starts = graph.feed((raw.shape[0] + 1,), lambda now: _starts(now.truth), DType.INT32)
        totals, (anchors, mask, weights) = Tensor.new(raw.shape[0], 5), map(graph.constant, self._constants())
        graph.emit(YoloLoss(raw, deltas, truth, starts, anchors, mask, weights, totals, self.rules))
        return totals

    def loss(self, raw: np.ndarray, truth: Sequence[np.ndarray], seen: int, deltas: np.ndarray) -> HeadLoss:
        totals, (anchors, mask, weights) = np.empty((len(raw), 5), np.float32), self._constants()
        op = YoloLoss(raw, deltas, self._boxes(truth), _starts(truth), anchors, mask, weights, totals, self.rules)
        run(yolo_loss.over(len(raw), op.arguments()))
        return self.summed_up(totals)

    def summed_up(self, totals: np.ndarray) -> HeadLoss:
        r, images = self.rules, len(totals)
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
