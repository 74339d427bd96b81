"""Augmented images, and that their labels move with them."""

import colorsys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from helpers import engine_from_text

from darknet_py.datasets import loader
from darknet_py.datasets.colour import recoloured
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Loader
from darknet_py.tasks.table import task_for

CLASSIFIER = "[net] batch=32 width=32 height=32 channels=3 [avgpool] [softmax]"
DETECTOR = "[net] batch=48 width=96 height=64 channels=3 max_batches=1000 [convolutional] filters=8 [yolo] classes=3"


def batches(cpu, text, images, truth, count=1, first=0, **options):
    examples = Examples([""] * len(images), truth, images.__getitem__)
    with closing(Loader(task_for(engine_from_text(cpu, text, **options)), examples, 3).batches(first)) as source:
        return [next(source) for _ in range(count)]


def plain_colours():
    return [np.tile(colour, (40, 40, 1)) for colour in np.eye(3, dtype=np.uint8) * 255]


def test_with_everything_off_an_image_is_itself_or_its_mirror(cpu):
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    ((images, _),) = batches(cpu, CLASSIFIER, [image], [0], max_crop=32)
    kinds = Counter((np.array_equal(x, image), np.array_equal(x, image[:, ::-1])) for x in images)
    assert set(kinds) == {(True, False), (False, True)}


def test_crop_aspect_and_angle_have_their_ranges(cpu):
    ramp = np.dstack([*np.mgrid[:200, :200], np.zeros((200, 200))]).astype(np.uint8)  # a pixel holds its row and column
    options = {"min_crop": 64, "max_crop": 128, "angle": 20, "aspect": 1.5, "flip": 0, "batch": 300}
    ((images, _),) = batches(cpu, CLASSIFIER, [ramp], [0], **options)
    x = images[(images[:, [8, 8, 24], [8, 24, 8], :2] > 2).all((1, 2))].astype(float)
    across, down = (x[:, 8, 24, :2] - x[:, 8, 8, :2]) / 16, (x[:, 24, 8, :2] - x[:, 8, 8, :2]) / 16
    angles, aspects = np.degrees(np.arctan2(*across.T)), np.hypot(*across.T) / np.hypot(*down.T)
    crops = 200 * np.minimum(aspects, 1) / np.hypot(*down.T)
    for values, low, high in ((angles, -20, 20), (aspects, 1 / 1.5, 1.5), (crops, 64, 128)):
        assert np.percentile(values, [3, 97]) == pytest.approx([low, high], abs=0.08 * (high - low))


def test_colours_follow_hsv(cpu):
    options = replace(engine_from_text(cpu, CLASSIFIER).settings.augmentation, hue=0.1, saturation=1.5, exposure=0.8)
    pixel = np.uint8([[[160, 80, 90]]])
    before, after = (
        colorsys.rgb_to_hsv(160, 80, 90),
        np.array([colorsys.rgb_to_hsv(*recoloured(pixel, options, Random(n))[0, 0].tolist()) for n in range(400)]),
    )
    changes = (after[:, 0] - before[0] + 0.5) % 1 - 0.5, after[:, 1] / before[1], after[:, 2] / before[2]
    assert np.array([[c.min(), c.max()] for c in changes]) == pytest.approx(
        np.array([[-0.1, 0.1], [1 / 1.5, 1.5], [0.8, 1.25]]), abs=0.02
    )


@pytest.mark.parametrize("mixing", [{"mixup": 1}, {"cutmix": 1}, {"mosaic": 1}, {"cutmix": 1, "mosaic": 1}], ids=str)
def test_mixed_targets_are_the_shares_of_the_picture(cpu, mixing):
    ((images, targets),) = batches(cpu, CLASSIFIER, plain_colours(), [0, 1, 2], max_crop=32, **mixing)
    np.testing.assert_allclose(images.mean((1, 2)) / 255, targets, atol=0.01)
    assert 4 < sum(target.max() < 0.99 for target in targets) < 24


def test_label_smoothing(cpu):
    ((_, targets),) = batches(cpu, CLASSIFIER, plain_colours(), [0, 1, 2], label_smooth_eps=0.1)
    assert sorted(targets[0]) == pytest.approx([0.05, 0.05, 0.9])


def test_an_epoch_shows_every_image_once_whatever_the_threads(cpu, monkeypatch):
    images = [np.full((32, 32, 3), value, np.uint8) for value in range(48)]
    found = np.concatenate([x for x, _ in batches(cpu, CLASSIFIER, images, [0] * 48, count=3)])[:, 16, 16, 0]
    assert sorted(found[:48]) == sorted(found[48:]) == list(range(48)) and list(found[:48]) != list(found[48:])
    monkeypatch.setattr(loader, "thread_count", lambda: 6)
    assert list(batches(cpu, CLASSIFIER, images, [0] * 48, first=2)[0][0][:, 16, 16, 0]) == list(found[64:])


@pytest.mark.parametrize("head", ["jitter=0", "jitter=0.4", "jitter=0.2 resize=1.5"])
@pytest.mark.parametrize(
    "options",
    [{}, {"letter_box": 1}, {"mosaic": 1}, {"mosaic": 1, "mosaic_bound": 1, "letter_box": 1}, {"mixup": 1}],
    ids=str,
)
def test_boxes_move_with_their_pixels(cpu, head, options):
    image, boxes = np.zeros((120, 100, 3), np.uint8), []
    for label, (top, left, height, width) in enumerate([(6, 10, 30, 40), (70, 55, 45, 25), (50, 2, 24, 20)]):
        image[top : top + height, left : left + width, label] = 255
        boxes.append((label, (left + width / 2) / 100, (top + height / 2) / 120, width / 100, height / 120))
    ((images, truths),) = batches(cpu, f"{DETECTOR} {head}", [image], [np.float32(boxes)], **options)
    rows, columns, wrong = np.arange(64)[:, None] + 0.5, np.arange(96) + 0.5, 0
    for pixels, truth in zip(images, truths, strict=True):
        for label in range(3):
            inner, outer = np.zeros((2, 64, 96), bool)
            for x, y, w, h in truth[truth[:, 0] == label, 1:] * (96, 64, 96, 64):
                for mask, margin in ((inner, -1), (outer, 1)):
                    mask |= (abs(columns - x) < w / 2 + margin) & (abs(rows - y) < h / 2 + margin)
            inner &= options != {"mosaic": 1}  # there, as in Darknet, a box may reach past its quadrant
            wrong += (inner & (pixels[..., label] < 100)).sum() + (~outer & (pixels[..., label] > 100)).sum()
    assert sum(map(len, truths)) > 80 and wrong < 0.001 * images.size  # slivers under a pixel have no box


def test_blur_and_noise(cpu):
    image, truth = (
        np.random.default_rng(0).integers(100, 156, (64, 96, 3), dtype=np.uint8),
        [np.float32([[0, 0.5, 0.5, 0.5, 0.75]])],
    )
    ((blurred, _),), ((noisy, _),) = (
        batches(cpu, f"{DETECTOR} jitter=0", [image], truth, flip=0, **o) for o in ({"blur": 5}, {"gaussian_noise": 20})
    )
    assert {(x[:, :20].std() < 10, x[20:44, 30:60].std() < 10) for x in blurred} == {
        (False, False),
        (True, False),
        (True, True),
    }
    assert {round((x - image.astype(float)).std()) for x in noisy} == {0, 20}


def test_random_sizes(cpu):
    engine = engine_from_text(cpu, f"{DETECTOR} random=1", width=416, height=416)
    sizes = [task_for(engine).input_size(1, iteration)[0] for iteration in range(1000)]
    assert sizes[0] == sizes[-1] == 608 and set(sizes) == set(range(320, 609, 32)) and sizes[20:30] == [sizes[20]] * 10
