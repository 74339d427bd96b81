"""The deltas of [detection] and [region] against their rules, written out one slot at a time in float64."""

import itertools
import math

import numpy as np
import pytest
from helpers import assert_close, engine_from_text

SCALES = {"coord": 5, "object": 2, "noobject": 0.5, "class": 1.5}
KEYS = " ".join(f"{name}_scale={value}" for name, value in SCALES.items())
# Class, centre and size. The third shares the first one's cell.
TRUTH = np.float32([[2, 0.3, 0.6, 0.35, 0.5], [0, 0.8, 0.15, 0.2, 0.25], [1, 0.31, 0.55, 0.5, 0.3]])


def overlap(a, b):
    sides = [
        min(a[k] + a[k + 2] / 2, b[k] + b[k + 2] / 2) - max(a[k] - a[k + 2] / 2, b[k] - b[k + 2] / 2) for k in (0, 1)
    ]
    shared = sides[0] * sides[1] if min(sides) > 0 else 0
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def deltas_of(cpu, text, raw):
    deltas = np.full_like(raw, np.nan)
    cost = engine_from_text(cpu, text).model.last_head.loss(raw, [TRUTH], 20000, deltas).cost
    return deltas, cost


def yolov1_deltas(flat, sqrt, rescore, with_softmax):
    """3x3 cells of 3 classes and 2 boxes."""
    delta = np.zeros_like(flat)
    for cell in range(9):
        row, column = divmod(cell, 3)
        classes, confidences = range(3 * cell, 3 * cell + 3), [27 + 2 * cell, 28 + 2 * cell]
        delta[confidences] = -SCALES["noobject"] * flat[confidences]
        here = [truth for truth in TRUTH if (int(3 * truth[2]), int(3 * truth[1])) == (row, column)]
        if not here:
            continue
        label, *truth = map(float, here[0])
        places = [range(45 + 8 * cell + 4 * slot, 49 + 8 * cell + 4 * slot) for slot in (0, 1)]
        boxes = [((column + x) / 3, (row + y) / 3, w ** (1 + sqrt), h ** (1 + sqrt)) for x, y, w, h in flat[places]]
        slot = max((0, 1), key=lambda k: (overlap(boxes[k], truth), -math.dist(boxes[k], truth)))
        target = [3 * truth[0] - column, 3 * truth[1] - row, *(math.sqrt(s) if sqrt else s for s in truth[2:])]
        chances = softmax(flat[classes]) if with_softmax else flat[classes]
        wanted = overlap(boxes[slot], truth) if rescore else 1
        delta[classes] = SCALES["class"] * (np.eye(3)[int(label)] - chances)
        delta[places[slot]] = SCALES["coord"] * (target - flat[places[slot]])
        delta[confidences[slot]] = SCALES["object"] * (wanted - flat[confidences[slot]])
    return delta


@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize(("sqrt", "rescore", "with_softmax"), list(itertools.product((0, 1), repeat=3)))
def test_yolov1(cpu, sqrt, rescore, with_softmax, far):
    raw = np.random.default_rng([sqrt, rescore]).uniform(0.1, 0.9, (1, 1, 1, 117)).astype(np.float32)
    raw[..., 45::4] += 9 * far  # then no box overlaps its truth, and the nearest is chosen
    options = f"side=3 num=2 classes=3 sqrt={sqrt} rescore={rescore} softmax={with_softmax} {KEYS}"
    deltas, cost = deltas_of(cpu, f"[net] inputs=117 [detection] {options}", raw)
    expected = yolov1_deltas(raw.ravel().astype(float), sqrt, rescore, with_softmax)
    assert_close(deltas.ravel(), expected, 1e-6)
    assert cost == pytest.approx(np.square(expected).sum(), rel=1e-5)


ANCHORS, ROWS, COLUMNS, THRESH = [(1.5, 2.0), (2.5, 1.0)], 4, 5, 0.3


def region_deltas(slots, classfix, focal):
    """[row][column][anchor][x, y, w, h, objectness, 3 classes]."""

    def class_deltas(t, label, scale):
        chances = softmax(t[5:])
        q = chances[int(label)]
        gain = 0.5 * (1 - q) * (1 - q - 2 * q * math.log(q)) if focal else 1
        return scale * gain * (np.eye(3)[int(label)] - chances)

    delta = np.zeros_like(slots)
    for row, column, anchor in np.ndindex(slots.shape[:3]):
        t, d, (w, h) = slots[row, column, anchor], delta[row, column, anchor], ANCHORS[anchor]
        centre = (column + sigmoid(t[0])) / COLUMNS, (row + sigmoid(t[1])) / ROWS
        box, o = (*centre, math.exp(t[2]) * w / COLUMNS, math.exp(t[3]) * h / ROWS), sigmoid(t[4])
        best, label = max((overlap(box, truth[1:]), truth[0]) for truth in TRUTH)
        d[4] = SCALES["noobject"] * ((best if classfix == -1 else 0) - o) * o * (1 - o)
        if classfix != -1 and best > THRESH:
            d[4] = 0
            if classfix:
                d[5:] = class_deltas(t, label, SCALES["class"] * (o if classfix == 2 else 1))
    for label, x, y, w, h in TRUTH.astype(float):
        row, column, size = int(y * ROWS), int(x * COLUMNS), (w * COLUMNS, h * ROWS)
        anchor = max((0, 1), key=lambda k: overlap((0, 0, *ANCHORS[k]), (0, 0, *size)))
        t, d = slots[row, column, anchor], delta[row, column, anchor]
        for k, offset in enumerate((x * COLUMNS - column, y * ROWS - row)):
            d[k] = SCALES["coord"] * (offset - sigmoid(t[k])) * sigmoid(t[k]) * sigmoid(-t[k])
            d[2 + k] = SCALES["coord"] * (math.log(size[k] / ANCHORS[anchor][k]) - t[2 + k])
        d[4] = SCALES["object"] * sigmoid(-t[4]) ** 2 * sigmoid(t[4])
        d[5:] = class_deltas(t, label, SCALES["class"])
    return delta


@pytest.mark.parametrize("focal", [0, 1])
@pytest.mark.parametrize("classfix", [-1, 0, 1, 2])
def test_region(cpu, classfix, focal):
    raw = np.random.default_rng(1).normal(0, 0.5, (1, ROWS, COLUMNS, 16)).astype(np.float32)
    options = f"num=2 anchors=1.5,2,2.5,1 classes=3 softmax=1 bias_match=1 thresh={THRESH} {KEYS}"
    text = f"[net] height={ROWS} width={COLUMNS} channels=16 [region] {options} classfix={classfix} focal_loss={focal}"
    deltas, cost = deltas_of(cpu, text, raw)
    expected = region_deltas(raw.reshape(ROWS, COLUMNS, 2, 8).astype(float), classfix, focal)
    assert (np.count_nonzero(expected[..., 5]) > len(TRUTH)) == (classfix > 0)  # boxes near a truth learn its class
    assert_close(deltas.reshape(expected.shape), expected, 1e-6)
    assert cost == pytest.approx(np.square(expected).sum(), rel=1e-5)
