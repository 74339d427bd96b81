"""Average precision, by hand and against pycocotools."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from darknet_py.tasks.detect.metrics import evaluate, match
from darknet_py.tasks.task import Scoring

A, B, NOWHERE = (0.2, 0.2, 0.2, 0.2), (0.7, 0.7, 0.2, 0.2), (0.5, 0.1, 0.1, 0.1)
TRUTH = [np.float32([[0, *A], [0, *B]])]
# Right, a duplicate, wrong, right: precisions 1 and 1/2 at recalls 1/2 and 1.
FOUND = [np.float32([[*box, 1, score, 0] for box, score in ((A, 0.8), (B, 0.2), (A, 0.9), (NOWHERE, 0.3))])]


def scored(found, truths, classes, difficult=None, **options):
    scoring = Scoring(**options)
    matches = [match(rows, truth, scoring, difficult) for rows, truth in zip(found, truths, strict=True)]
    return evaluate(matches, truths, list("abcd"[:classes]), scoring)


@pytest.mark.parametrize(("points", "expected"), [(0, 0.75), (11, (6 + 5 * 0.5) / 11)])
def test_by_hand(points, expected):
    report = scored(FOUND, TRUTH, 2, points=points)
    assert [row.ap for row in report.classes] == pytest.approx([expected, 0]) and report.map == pytest.approx(
        expected / 2
    )
    assert [(row.tp, row.fp) for row in report.classes] == [(1, 2), (0, 0)]


def test_a_difficult_box_excuses_a_detection():
    assert scored(FOUND, TRUTH, 2, np.float32([[0, *NOWHERE]])).classes[0].ap == pytest.approx(0.5 + 1 / 3)


def test_no_detections():
    assert scored([np.zeros((0, 7), np.float32)], TRUTH, 2, coco=True).map == 0


@pytest.mark.parametrize("seed", range(4))
def test_coco_agrees_with_pycocotools(seed):
    random, truths, found, annotations, results = np.random.default_rng(seed), [], [], [], []

    def entry(image, label, box):
        x, y, w, h = 500 * np.float64(box)
        return {
            "image_id": image,
            "category_id": int(label),
            "bbox": [x - w / 2, y - h / 2, w, h],
            "area": w * h,
            "iscrowd": 0,
        }

    for image in range(12):
        truth = np.float32(random.uniform((0, 0.3, 0.3, 0.1, 0.1), (3, 0.7, 0.7, 0.4, 0.4), (image % 6 * 4, 5)))
        truth[:, 0] //= 1
        boxes = np.float32(abs(truth[:, 1:].repeat(9, 0) + random.normal(0, 0.025, (9 * len(truth), 4))))
        scores = np.float32(random.random((len(boxes), 4)) * (random.random((len(boxes), 4)) < 0.7))  # over 100 a class
        truths.append(truth), found.append(np.column_stack([boxes, boxes[:, 0], scores]))
        annotations += [entry(image, row[0], row[1:]) for row in truth]
        results += [entry(image, k, boxes[row]) | {"score": float(scores[row, k])} for row, k in np.argwhere(scores)]
    coco = COCO()
    coco.dataset = {"info": {}, "images": [{"id": i} for i in range(12)], "categories": [{"id": k} for k in range(4)]}
    coco.dataset["annotations"] = [annotation | {"id": i} for i, annotation in enumerate(annotations, 1)]
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    ours = np.array(scored(found, truths, 4, coco=True).coco_by_overlap)
    assert [ours.mean(), ours[0], ours[5]] == pytest.approx(evaluation.stats[:3], abs=1e-9) and ours.mean() > 0.01
