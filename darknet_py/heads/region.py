"""The heads of YOLOv2, [region], and of YOLOv1, [detection]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from darknet_py.formulas.activations import logistic, logistic_slope
from darknet_py.formulas.maths import Real, exp, where
from darknet_py.heads.head import Decoded, Head, HeadLoss, sigmoid, slot_places, softmax
from darknet_py.heads.overlap import iou
from darknet_py.plan.tensor import Shape

PRIOR_IMAGES = 12800  # until this many are seen, every box is also pulled towards its anchor


class Scales(NamedTuple):
    coord: float
    object: float
    noobject: float
    classes: float


def _cell(box: np.ndarray, rows: int, columns: int) -> tuple[int, int]:
    return min(int(box[1] * rows), rows - 1), min(int(box[0] * columns), columns - 1)


def _report(name: str, matches: list[tuple[float, float, float]], background: float) -> str:
    overlap, chance, objectness = np.mean(matches, 0) if matches else (0, 0, 0)
    recall = sum(match[0] > 0.5 for match in matches) / max(len(matches), 1)
    return (
        f"{name} Avg IOU: {overlap:f}, Class: {chance:f}, Obj: {objectness:f}, No Obj: {background:f}, "
        f"Avg Recall: {recall:f},  count: {len(matches)}"
    )


@dataclass(frozen=True)
class Region(Head):
    scales: Scales
    softmax: bool
    rescore: bool
    anchors: np.ndarray  # [slot][w, h] in cells
    thresh: float
    bias_match: bool
    classfix: int
    focal_loss: bool

    def _slots(self, raw: np.ndarray) -> np.ndarray:
        return raw.reshape(*raw.shape[:-1], len(self.anchors), -1)

    def activate_on_host(self, raw: np.ndarray) -> np.ndarray:
        output = self._slots(raw).copy()
        output[..., 4] = logistic(output[..., 4])
        if self.softmax:
            output[..., 5:] = softmax(output[..., 5:])
        return output.reshape(raw.shape)

    def decode(self, raw: Real, shape: Shape) -> Decoded:
        places, grid = slot_places(shape[0], shape[1], len(self.anchors)), np.array(shape[1::-1])
        slots = np.reshape(raw, (-1, len(places), shape[2] // len(self.anchors)))
        centres = (sigmoid(slots[..., :2]) + places[:, :2]) / grid
        sizes = exp(slots[..., 2:4]) * (self.anchors[places[:, 2]] / grid)
        objectness = sigmoid(slots[..., 4:5])
        if self.classfix == -1:
            objectness = where(objectness < 0.5, 0.0, objectness)
        chances = softmax(slots[..., 5:]) if self.softmax else slots[..., 5:]
        return Decoded(np.concatenate([centres, sizes], -1), objectness, objectness * chances)

    def _box_deltas(self, slots: np.ndarray, offsets: np.ndarray | float, multiples: np.ndarray | float) -> np.ndarray:
        centre = (offsets - logistic(slots[..., :2])) * logistic_slope(slots[..., :2])
        return np.concatenate([centre, np.log(multiples) - slots[..., 2:4]], -1)

    def _class_deltas(self, chances: np.ndarray, label: int, scale: float) -> np.ndarray:
        q = chances[label] + 1e-15
        gain = 0.5 * (1 - q) * (1 - q - 2 * q * np.log(q)) if self.focal_loss else 1
        return np.asarray(scale * gain * ((np.arange(self.classes) == label) - chances))

    def loss(self, raw: np.ndarray, truth: Sequence[np.ndarray], seen: int, deltas: np.ndarray) -> HeadLoss:
        outputs, (rows, columns), matches = self._slots(self.activate_on_host(raw)), raw.shape[1:3], []
        deltas.fill(0)
        grid = np.array([columns, rows])
        decoded = np.moveaxis(self.decode(raw, raw.shape[1:]).boxes.reshape(*outputs.shape[:-1], 4), -1, 1)
        for slots, boxes, delta, labelled in zip(outputs, decoded, self._slots(deltas), truth, strict=True):
            objectness = slots[..., 4]
            slope = objectness * (1 - objectness)
            overlaps = iou(boxes[..., None], labelled[:, 1:].T)
            near = overlaps.max(-1, initial=0) > self.thresh
            if self.classfix == -1:
                delta[..., 4] = self.scales.noobject * (overlaps.max(-1, initial=0) - objectness) * slope
            else:
                delta[..., 4] = np.where(near, 0, -self.scales.noobject * objectness * slope)
            for place in zip(*np.nonzero(near & (self.classfix > 0)), strict=True):
                scale = self.scales.classes * (objectness[place] if self.classfix == 2 else 1)
                delta[place][5:] = self._class_deltas(
                    slots[place][5:], int(labelled[overlaps[place].argmax(), 0]), scale
                )
            if seen < PRIOR_IMAGES:
                delta[..., :4] = 0.01 * self._box_deltas(slots, 0.5, 1.0)
            for index, (label, box) in enumerate(zip(labelled[:, 0].astype(int), labelled[:, 1:], strict=True)):
                row, column = _cell(box, rows, columns)
                sizes = (self.anchors / grid).T if self.bias_match else boxes[2:, row, column]
                slot = int(iou((box[0], box[1], *sizes), box).argmax())
                place, multiples = (row, column, slot), box[2:] * grid / self.anchors[slot]
                overlap = overlaps[place][index]
                delta[place][:4] = self.scales.coord * self._box_deltas(
                    slots[place], box[:2] * grid - (column, row), multiples
                )
                delta[place][4] = (
                    self.scales.object * ((overlap if self.rescore else 1) - objectness[place]) * slope[place]
                )
                delta[place][5:] = self._class_deltas(slots[place][5:], label, self.scales.classes)
                matches.append((overlap, slots[place][5 + label], objectness[place]))
        cost = float(np.square(deltas, dtype=np.float64).sum())
        return HeadLoss(cost, _report("Region", matches, outputs[..., 4].mean()))


@dataclass(frozen=True)
class YoloV1(Head):
    """Its input is flat: class chances for each cell, then a confidence for each box, then the boxes."""

    scales: Scales
    softmax: bool
    rescore: bool
    side: int
    slots: int
    sqrt: bool

    def _parts(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views that start [row][column]: chances, confidences and boxes."""
        cells, grid = self.side**2, (self.side, self.side)
        chances, confidences, boxes = np.split(image.reshape(-1), np.cumsum([self.classes, self.slots]) * cells)
        return chances.reshape(*grid, -1), confidences.reshape(*grid, -1), boxes.reshape(*grid, -1, 4)

    def decode(self, raw: Real, shape: Shape) -> Decoded:
        cells, flat = self.side**2, np.reshape(raw, (-1, shape[-1]))
        first, second = cells * self.classes, cells * (self.classes + self.slots)
        chances = np.reshape(flat[..., :first], (-1, cells, 1, self.classes))
        confidences = np.reshape(flat[..., first:second], (-1, cells, self.slots, 1))
        entries = np.reshape(flat[..., second:], (-1, cells * self.slots, 4))
        centres = (entries[..., :2] + slot_places(self.side, self.side, self.slots)[:, :2]) / float(self.side)
        sizes = entries[..., 2:] * entries[..., 2:] if self.sqrt else entries[..., 2:]
        scores = confidences * (softmax(chances) if self.softmax else chances)
        return Decoded(
            np.concatenate([centres, sizes], -1),
            np.reshape(confidences, (-1, cells * self.slots, 1)),
            np.reshape(scores, (-1, cells * self.slots, self.classes)),
        )

    def activate_on_host(self, raw: np.ndarray) -> np.ndarray:
        output = raw.copy()
        for image in output if self.softmax else ():
            self._parts(image)[0][:] = softmax(self._parts(image)[0])
        return output

    def loss(self, raw: np.ndarray, truth: Sequence[np.ndarray], seen: int, deltas: np.ndarray) -> HeadLoss:
        outputs, matches = self.activate_on_host(raw), []
        deltas.fill(0)
        decoded = self.decode(raw, raw.shape[1:]).boxes.reshape(len(raw), self.side, self.side, self.slots, 4)
        for output, boxes, delta, labelled in zip(outputs, decoded, deltas, truth, strict=True):
            chances, confidences, entries = self._parts(output)
            d_chances, d_confidences, d_entries = self._parts(delta)
            d_confidences[:] = -self.scales.noobject * confidences
            first_in_cell = {_cell(row[1:], self.side, self.side): row for row in labelled[::-1]}
            for cell, row in first_in_cell.items():
                label, box, overlaps = int(row[0]), row[1:], iou(boxes[cell].T, row[1:])
                slot = overlaps.argmax() if overlaps.any() else np.square(boxes[cell] - box).sum(-1).argmin()
                target = np.concatenate([box[:2] * self.side - cell[::-1], np.sqrt(box[2:]) if self.sqrt else box[2:]])
                d_chances[cell] = self.scales.classes * ((np.arange(self.classes) == label) - chances[cell])
                d_entries[cell][slot] = self.scales.coord * (target - entries[cell][slot])
                wanted = overlaps[slot] if self.rescore else 1
                d_confidences[cell][slot] = self.scales.object * (wanted - confidences[cell][slot])
                matches.append((overlaps[slot], chances[cell][label], confidences[cell][slot]))
        background = float(np.mean([self._parts(output)[1] for output in outputs]))
        return HeadLoss(float(np.square(deltas, dtype=np.float64).sum()), _report("Detection", matches, background))
