"""The [yolo] and [Gaussian_yolo] heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from darknet_py.formulas.maths import Real
from darknet_py.heads.head import Decoded, Head, HeadLoss, sigmoid, slot_places
from darknet_py.heads.overlap import GIOU, MSE
from darknet_py.heads.yolo_boxes import YoloRules, box_centre, box_size, stretched
from darknet_py.heads.yolo_loss import YoloPass, yolo_loss
from darknet_py.jit.pool import run
from darknet_py.jit.simd import Floats, Longs
from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import Shape, Tensor


@dataclass(frozen=True)
class Yolo(Head):
    rules: YoloRules
    anchors: np.ndarray  # float32 [anchor][w, h] as fractions of the network's input
    mask: np.ndarray  # int64: the anchor of each slot
    class_weights: np.ndarray
    class_map: np.ndarray | None  # renumbers the classes of the truth
    delta_normalizer: float
    show_details: bool

    def _chances(self, entries: Real) -> Real:
        return entries if self.rules.new_coords else sigmoid(entries)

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

    def decode(self, raw: Real, shape: Shape) -> Decoded:
        places = slot_places(shape[0], shape[1], len(self.mask))
        return self._decode(np.reshape(raw, (-1, len(places), shape[2] // len(self.mask))), places, shape)

    def candidates(self, raw: np.ndarray, thresh: float) -> np.ndarray:
        """Nearly every slot is background, so only those with enough objectness are decoded."""
        slots = raw.reshape(*raw.shape[:2], len(self.mask), -1)
        row, column, slot = found = np.nonzero(self._chances(slots[..., 4 * self.rules.step]) > thresh)
        return self._decode(slots[found], np.column_stack([column, row, slot]), raw.shape).rows(thresh)

    def _decode(self, slots: Real, places: np.ndarray, shape: Shape) -> Decoded:
        r, step = self.rules, self.rules.step
        centres = box_centre(r, self._chances(slots[..., : 2 * step : step]), places[:, :2], np.array(shape[1::-1]))
        sizes = box_size(r, slots[..., 2 * step : 4 * step : step], self.anchors[self.mask[places[:, 2]]])
        objectness = weight = self._chances(slots[..., 4 * step : 4 * step + 1])
        if step == 2:  # [Gaussian_yolo] trusts a box less, the more uncertain its four numbers are
            weight = objectness * (1.0 - np.mean(self._chances(slots[..., 1:8:2]), axis=-1, keepdims=True))
        scores = weight * self._chances(slots[..., 4 * step + 1 :])
        return Decoded(np.concatenate([centres, sizes], -1), objectness, scores)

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
            rules=r,
            raw=Floats(raw),
            delta=Floats(deltas),
            truth=Floats(boxes),
            truth_starts=Longs(starts),
            anchors=Floats(self.anchors),
            mask=Longs(self.mask),
            class_weights=Floats(self.class_weights),
            totals=Floats(totals),
            rows=rows,
            columns=columns,
            slots=len(self.mask),
            anchor_count=len(self.anchors),
        )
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
