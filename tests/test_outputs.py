"""Outputs are whole, and never cost the user a file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import contents, run_cli, write_video
from projects import edit, train_words

from darknet_py import Network

MODEL = "net.cfg", "final.weights"
SHOT = "pictures/shot1.png"


@pytest.fixture(autouse=True)
def _detector(here, trained):
    trained("detector")
    Path("mine").mkdir()
    cv2.imwrite("mine/shot9.jpg", np.zeros((8, 8, 3), np.uint8))
    for name in ("a.json", "a.png", "a.onnx", "a.mp4"):
        Path("mine", name).write_text('{"my": "work"}')
    write_video("clip.mp4", [cv2.imread(SHOT)] * 5)


@pytest.mark.parametrize(
    "words",
    [
        "detect {} pictures --pictures pictures",
        "detect {} pictures --pictures mine --out new.json --save-labels",  # only the last picture is in the way
        f"detect {{}} {SHOT} --pictures {SHOT}",
        f"detect {{}} {SHOT} --pictures mine/shot9.jpg",
        f"detect {{}} {SHOT} --out mine/a.json",
        f"detect {{}} {SHOT} --out net.cfg",
        f"detect {{}} {SHOT} --out same.jpg --pictures same.jpg",
        "detect {} clip.mp4 --video clip.mp4",
        "detect {} clip.mp4 --video mine/a.mp4",
        "test {} --data net.data --out list.txt",
        "test {} --data net.data --out new.json --plot mine/a.png",
        f"test {{}} --data net.data --plot {SHOT}",
        "export {} mine/a.onnx",
        "partial {} start.weights 2",
        "partial {} final.weights 2",
    ],
)
def test_a_file_in_the_way_is_refused_before_anything_is_written(words):
    before = contents(".")
    run_cli(*words.format(" ".join(MODEL)).split(), status=1)
    assert contents(".") == before


@pytest.mark.parametrize(
    "words",
    [
        "detect {} pictures --pictures drawn --out a.json",
        f"detect {{}} {SHOT} --pictures drawn.png",
        "detect {} clip.mp4 --video a.avi --out a.json",
        "test {} --data net.data --out a.json --plot a.png",
        "export {} a.onnx",
        "partial {} cut.weights 2",
    ],
)
def test_a_command_may_be_repeated(words):
    run_cli(*words.format(" ".join(MODEL)).split())
    first = contents(".").keys()
    run_cli(*words.format(" ".join(MODEL)).split())
    assert contents(".").keys() == first


def test_a_file_under_a_default_name_is_set_aside():
    shutil.copy("mine/shot9.jpg", "predictions.jpg")
    run_cli("detect", *MODEL, SHOT)
    assert Path("earlier-1/predictions.jpg").read_bytes() == Path("mine/shot9.jpg").read_bytes()
    assert cv2.imread("predictions.jpg").shape == (40, 48, 3)


@pytest.mark.parametrize("name", ["out.mp4", "out.avi"])
def test_a_full_disk_fails_and_keeps_the_good_video(name):
    resource = pytest.importorskip("resource", reason="Windows has no limit on the size of a file")
    write_video("long.mp4", np.random.default_rng(0).integers(256, size=(30, 96, 96, 3), dtype=np.uint8))
    run_cli(*(words := ["detect", *MODEL, "long.mp4", "--video", name, "--thresh", "1"]))
    good = Path(name).read_bytes()
    result = subprocess.run(
        [sys.executable, "-m", "darknet_py", *words],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2,) * 2),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "Wrote" not in result.stderr and "disk" in result.stderr
    assert Path(name).read_bytes() == good


def test_json_holds_all_that_the_threshold_asks_for():
    [entry] = json.loads(run_cli("detect", *MODEL, SHOT, "--thresh", 1e-4, "--out", "-", "--no-pictures").stdout)
    scores = [found["confidence"] for found in entry["objects"]]
    assert min(scores) < 0.005 and len(scores) == len(Network.load(*MODEL).detect(SHOT, 1e-4))


@pytest.mark.parametrize("names", [["a/7.png", "b/7.png"], ["cam_1.png", "dog_1.png"], ["x.png", "y.png"]])
@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_each_image_of_a_submission_has_its_own_id(names, kind):
    for name in map(Path, names):
        name.parent.mkdir(exist_ok=True), shutil.copy(SHOT, name)
    Path("two.txt").write_text("\n".join(names))
    edit("net.data", "valid = list.txt", f"valid = two.txt\neval = {kind}")
    written = Network.load(*MODEL).write_submission("net.data")
    if kind == "coco":
        assert len({entry["image_id"] for entry in json.loads(written[0].read_text())}) == 2
    else:
        assert len({line.split()[0] for file in written for line in file.read_text().splitlines()}) == 2


def test_a_chart_that_cannot_be_written_does_not_end_training():
    os.makedirs("backup/chart.png")
    assert "Training goes on" in run_cli(*train_words()).stderr and Path("backup/net_final.weights").exists()


def test_saved_labels_come_back_with_their_names():
    for file in Path("pictures").glob("*.txt"):
        file.unlink()
    run_cli("detect", *MODEL, "pictures", "--names", "net.names", "--save-labels", "--no-pictures")
    assert "(red, green, blue)" in run_cli("new", "p", "--like", "net.cfg", "--data", "pictures").stderr
    assert "darknet-py new" in run_cli("train", "net.cfg", "--data", "pictures", status=1).stderr
