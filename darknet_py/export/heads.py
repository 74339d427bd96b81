"""Decodes a detection head inside the ONNX graph."""

import numpy as np

from darknet_py.detection.head import Head
from darknet_py.detection.region import Grid, Region
from darknet_py.detection.yolo import Yolo
from darknet_py.detection.yolo_loss import anchor_multiple, stretched
from darknet_py.export.tracing import Value, join
from darknet_py.formulas.maths import exp, where


def _cells(rows: int, columns: int, slots: int) -> np.ndarray:
    """The column and row of each slot."""
    return np.indices((rows, columns, slots), np.float32).reshape(3, -1)[1::-1].T


def decode(head: Head, raw: Value, shape: tuple[int, ...]) -> tuple[Value, Value]:
    """From NCHW, of the NHWC `shape`, to boxes [batch][slot][4] and scores [batch][slot][class]."""
    if isinstance(head, Grid):
        return _decode_grid(head, raw)
    assert isinstance(head, Yolo | Region)
    _, rows, columns, channels = shape
    anchors = head.anchors[head.mask] if isinstance(head, Yolo) else head.anchors / (columns, rows)
    slots = raw.then("Transpose", perm=[0, 2, 3, 1]).reshape(rows * columns * len(anchors), channels // len(anchors))
    squashed = slots if isinstance(head, Yolo) and head.rules.new_coords else slots.then("Sigmoid")
    step, end = head.rules.step if isinstance(head, Yolo) else 1, channels // len(anchors)
    offsets = squashed.part(2, 0, 2 * step, step)
    sizes = slots.part(2, 2 * step, 4 * step, step)
    objectness = squashed.part(2, 4 * step, 4 * step + 1)
    if isinstance(head, Yolo):
        offsets = stretched(head.rules, offsets)
        sizes = anchor_multiple(head.rules, sizes)
        chances = squashed.part(2, 4 * step + 1, end)
        if step == 2:
            objectness = objectness * (1.0 - squashed.part(2, 1, 8, 2).then("ReduceMean", axes=[2]))
    else:
        sizes = exp(sizes)
        chances = slots.part(2, 5, end).then("Softmax", axis=2) if head.softmax else slots.part(2, 5, end)
        objectness = where(objectness < 0.5, 0.0, objectness) if head.classfix == -1 else objectness
    centres = (offsets + _cells(rows, columns, len(anchors))) / np.array([columns, rows], np.float32)
    return join([centres, sizes * np.tile(anchors, (rows * columns, 1))], 2), chances * objectness


def _decode_grid(head: Grid, raw: Value) -> tuple[Value, Value]:
    cells = head.side**2
    first, second, end = (
        cells * count for count in (head.classes, head.classes + head.slots, head.classes + 5 * head.slots)
    )
    chances = raw.part(1, 0, first).reshape(cells, 1, head.classes)
    entries = raw.part(1, second, end).reshape(cells * head.slots, 4)
    chances = chances.then("Softmax", axis=3) if head.softmax else chances
    sizes = entries.part(2, 2, 4)
    scores = (chances * raw.part(1, first, second).reshape(cells, head.slots, 1)).reshape(
        cells * head.slots, head.classes
    )
    centres = (entries.part(2, 0, 2) + _cells(head.side, head.side, head.slots)) / float(head.side)
    return join([centres, sizes * sizes if head.sqrt else sizes], 2), scores
