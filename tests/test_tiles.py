"""Large pictures: tiles, their seams, and the labels of many boxes."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, run_cli
from projects import edit
from squares import BLUE, FILES, MODEL, RED, make_squares, save, square

from darknet_py import Network
from darknet_py.datasets.sample import scene_examples
from darknet_py.formats.labels import boxes_text
from darknet_py.tasks.detect import seams, tiles
from darknet_py.tasks.drawing import draw_boxes

pytestmark = pytest.mark.usefixtures("here")
SHIPPED = ROOT / "cfg/fashion-detector.cfg", ROOT / "data/fashion-detector.weights"
SCENES = scene_examples("valid", 3)


def score(folder, pictures, truths, *words):
    Path(folder).mkdir(exist_ok=True)
    for index, (pixels, truth) in enumerate(zip(pictures, truths, strict=True)):
        save(f"{folder}/{index}.bmp", pixels), Path(f"{folder}/{index}.txt").write_text(boxes_text(truth))
    figures = json.loads(run_cli("test", *SHIPPED, "--list", folder, "--out", "-", *words).stdout)
    return 100 * figures["map_of_classes_with_truths"]


def test_a_montage_scores_as_its_scenes_do():
    scenes = list(map(SCENES.load, range(36)))
    montage = np.vstack([np.hstack(scenes[first : first + 6]) for first in range(0, 36, 6)])
    truth = np.vstack([np.add(SCENES.truth[i], (0, i % 6, i // 6, 0, 0)) / (1, 6, 6, 6, 6) for i in range(36)])
    apart = score("apart", scenes, SCENES.truth[:36])
    assert score("one", [montage], [truth]) < 5 and score("one", [montage], [truth], "--tiles") > apart - 5 > 80


def test_objects_larger_than_a_tile_are_found():
    enlarged = [cv2.resize(SCENES.load(index), None, fx=4, fy=4) for index in range(3)]
    assert score("large", enlarged, SCENES.truth[:3], "--tiles") > 85


def seen_by_a_perfect_detector(objects, size, levels=9):
    """Rows of left, top, right, bottom in pixels, class and score. Each tile gives the part of them that it sees."""
    for window, _ in tiles.cut(np.zeros((size[1], size[0], 3), np.uint8), (100, 100)):
        rows = []
        for *corners, label, chance in objects if window.level < levels else ():
            low, high = np.clip((np.reshape(corners, (2, 2)) / size - window.start) / window.size, 0, 1)
            if (high - low > 0.03).all():
                rows.append([*(low + high) / 2, *(high - low), chance, *chance * np.eye(2)[label]])
        yield window, np.float32(rows).reshape(-1, 7)


@pytest.mark.parametrize("levels", [1, 9], ids=["from its pieces", "with coarser levels"])
def test_every_object_comes_back_whole_across_seams(levels):
    size = 530, 410
    objects = [(x, y, x + 18, y + 14, 0, 0.9) for x, y in ((0, 0), (68, 70), (92, 20), (512, 396), (200, 330))]
    objects += [(140, 40, 460, 300, 1, 0.8), (250, 150, 268, 170, 0, 0.99), (10, 200, 70, 400, 1, 0.7)]
    rows = seams.merge(seen_by_a_perfect_detector(objects, size, levels))
    found = np.hstack([(rows[:, :2] + side * rows[:, 2:4]) * size for side in (-0.5, 0.5)]).round().tolist()
    assert {(*box, label) for box, label in zip(found, rows[:, 5:].argmax(1), strict=True)} == {o[:5] for o in objects}


def test_the_cfgs_tiles_hold_for_every_command_unless_overridden():
    make_squares(), edit("net.cfg", "[net]", "[net]\ntiles=1")
    save("red.png", square(RED, 8, 1, (160, 112))), save("blue.png", square(BLUE, 1, 1)[::2, ::2])
    Path("red.txt").write_text(f"0 {136 / 160} {24 / 112} {16 / 160} {16 / 112}\n")
    Path("blue.txt").write_text("2 0.375 0.375 0.25 0.25\n")
    assert Network.load(*MODEL).detect("red.png", 0.9)[0].box == pytest.approx((128, 16, 144, 32), abs=1e-3)
    small = Network.load(*MODEL).detect("blue.png", 0.999)  # which is enlarged
    assert [found.box for found in small] == [pytest.approx((8, 8, 16, 16), abs=1e-3)]
    for words, expected in (([], 1), (["--no-tiles"], 0)):
        figures = json.loads(run_cli("detector", "map", *FILES, "-out", "-", *words).stdout)
        assert figures["classes"][0]["ap"] == expected
    run_cli("train", *MODEL, "--data", "obj.data", "--set", "learning_rate=0")
    last = json.loads(Path("backup/net_log.jsonl").read_text().splitlines()[-1])
    assert last["map"] == pytest.approx(np.mean([row.ap for row in Network.load(*MODEL).evaluate("obj.data").classes]))
    assert last["validation_loss"] > 0
    assert "--no-tiles" in run_cli("detect", *MODEL, "red.png", "--stretch", status=2).stderr
    result = run_cli("detect", *MODEL, "absent.png", "red.png", "--thresh", 0.9, status=1)
    assert "absent.png" in result.stderr and "0: 100%" in result.stdout


def test_tiles_are_refused_for_a_classifier():
    Network.load("cfg/fashion.cfg").save("a.weights")
    assert "not for" in run_cli("classify", "cfg/fashion.cfg", "a.weights", "a.png", "--tiles", status=2).stderr


def test_labels_follow_their_boxes_in_size_and_leave_a_crowd_visible():
    black = np.zeros((1200, 1600, 3), np.uint8)

    def label_area(side):
        return (
            draw_boxes(black, [(0, "sneaker 99%", (0.5, 0.5, side, side))])[: round(600 - 600 * side) - 2].any(2).sum()
        )

    assert 0 < 4 * label_area(0.02) < label_area(0.3)
    crowd = [(0, "sneaker 99%", ((x + 0.5) / 40, (y + 0.5) / 30, 0.02, 0.027)) for x in range(40) for y in range(30)]
    middles = draw_boxes(black, crowd).reshape(30, 40, 40, 40, 3)[:, 12:28, :, 12:28]
    assert middles.any(-1).mean() < 0.05
