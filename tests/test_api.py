"""The Python interface gives what the commands give."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, run_cli, write_video
from PIL import Image

import darknet_py
from darknet_py import Network
from darknet_py.cli.main import main

pytestmark = pytest.mark.usefixtures("here")
SHOT = "pictures/shot1.png"


@pytest.fixture
def net(trained):
    trained("detector")
    return Network.load("net.cfg", "final.weights", data="net.data")


def test_every_command_has_a_call_and_every_call_is_documented():
    calls = {name: getattr(darknet_py, name) for name in dir(darknet_py) if name[0] != "_"}
    methods = {name: value for name, value in inspect.getmembers(Network) if name[0] != "_"}
    commands = {name.replace("-", "_") for name in main.commands} - {"classifier", "detector", "test"}
    assert commands | {"evaluate", "write_submission", "calc_anchors"} <= calls.keys() | methods.keys()
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in (*calls, *methods) if name not in text] == []


def test_evaluate(net):
    figures = json.loads(
        run_cli("test", "net.cfg", "final.weights", "--data", "net.data", "--coco", "--out", "-").stdout
    )
    found = net.evaluate("net.data", coco=True)
    assert (found.map, found.coco_ap, found.images) == (figures["map"], figures["coco_ap"], 24) and found.map > 0.8
    assert [(row.name, row.truths) for row in found.classes] == [("red", 8), ("green", 8), ("blue", 8)]


def test_pixel_boxes_and_drawing(net):
    _, x, y, w, h = np.loadtxt("pictures/shot1.txt") * (1, 48, 40, 48, 40)
    best = net.detect(SHOT)[0]
    assert best.box == pytest.approx((x - w / 2, y - h / 2, x + w / 2, y + h / 2), abs=3) and net.size == (32, 32)
    run_cli("detect", "net.cfg", "final.weights", SHOT, "--data", "net.data", "--thresh", 0.25, "--pictures", "a.png")
    assert np.array_equal(net.draw(SHOT), Image.open("a.png")) and not np.array_equal(net.draw(SHOT), Image.open(SHOT))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "CMYK"])
def test_pillow_images(net, mode):
    image = Image.open(SHOT).convert(mode)
    assert net.detect(image, 0.01) == net.detect(np.asarray(image.convert("RGB")), 0.01) != []


def test_a_video_may_be_left_early(net):
    write_video("clip.mp4", [cv2.imread(f"pictures/shot{index}.png") for index in range(20)])
    for frame in (frames := net.detect_video("clip.mp4", out="a.json", annotated="a.mp4")):
        assert frame.detections[0].class_id == (frame.number - 1) % 3 and frame.pixels.shape == (40, 48, 3)
        if frame.number == 4:
            break
    frames.close()
    assert len(json.loads(Path("a.json").read_text())) == cv2.VideoCapture("a.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 4


def test_check(net):
    report = darknet_py.check("net.cfg", "final.weights", data="net.data", clear=True)
    assert (report.faults, report.images, report.loaded_layers) == ([], {"train": 24, "valid": 24}, 6)
    assert 20 + 4 * report.parameters == Path("final.weights").stat().st_size
    Path(SHOT).unlink()
    assert "shot1.png" in darknet_py.check("net.cfg", data="net.data").faults[0]


def test_it_limits_threads_as_the_command_does(net):
    script = f"""
import cv2, darknet_py
darknet_py.Network.load("net.cfg", "final.weights").detect("{SHOT}")
print(cv2.getNumThreads())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda net: net.detect(SHOT, thresh=25),
        lambda net: net.detect_files([SHOT], nms=-1),
        lambda net: net.evaluate("net.data", iou_thresh=float("nan")),
        lambda net: net.evaluate("net.data", points=-3),
        lambda net: net.save("net.cfg"),
        lambda _: darknet_py.train("net.cfg", data="net.data", patience=0),
        lambda _: darknet_py.calc_anchors("net.data", 1.5, 32, 32),
    ],
)
def test_a_bad_argument_is_refused(net, call):
    with pytest.raises(darknet_py.DarknetError):
        call(net)
