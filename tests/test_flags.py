"""An option is obeyed or refused, and every command fits a picture alike."""

import json
import struct
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from helpers import contents, run_cli
from projects import edit, train_words

from darknet_py import Network
from darknet_py.cli.main import main

pytestmark = pytest.mark.usefixtures("here")
MODEL = "net.cfg", "final.weights"


def printed(*words):
    return json.loads(run_cli(*words, "--out", "-").stdout)


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("detector", "export {} a.tflite", "only ONNX"),
        ("detector", "export {} a.onnx --precision int8", "real images"),
        ("detector", "detect {} pictures --names net.data", "goes with --data"),
        ("detector", "detect {} pictures --out a.csv", "JSON"),
        ("detector", "detect {} pictures --video a.mp4", "for a video"),
        ("detector", "detect {} pictures --pictures a --no-pictures", "only one"),
        ("detector", "detect {} pictures --pictures a.jpg", "folder"),
        ("detector", "detect {} pictures --centre-crop", "not for"),
        ("detector", "detect {} pictures --letter-box --stretch", "one of"),
        ("detector", "detect {} pictures --set widht=64", "width"),
        ("detector", "detect {} pictures --data net.data --data other.data", "only once"),
        ("detector", "test {} --data net.data --plot a.pdf", ".png"),
        ("detector", "train net.cfg --data net.data --batch 4 --set batch=8", "contradicts"),
        ("classifier", "test {} --data net.data --coco", "means nothing"),
        ("classifier", "train net.cfg --data net.data --iou-thresh 0.7", "means nothing"),
        ("classifier", "new p --like net.cfg --data pictures --format voc", "mean nothing"),
        ("classifier", "classify {} pictures --stretch", "not for"),
        ("classifier", "check net.cfg --backup b", "--data"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(trained, kind, words, message):
    trained(kind)
    before, result = contents("."), CliRunner().invoke(main, words.format(" ".join(MODEL)), catch_exceptions=False)
    assert result.exit_code and message in result.stderr and contents(".") == before


def test_quiet_leaves_only_results(trained):
    trained("classifier")
    assert run_cli(*train_words("--quiet")).output == "" and Path("backup/net_final.weights").exists()
    result = run_cli("classify", *MODEL, "pictures/red/shot0.png", "-q")
    assert result.stderr == "" and "\n0: 0.9" in result.stdout
    assert "no.png" in run_cli("classify", *MODEL, "no.png", "-q", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "fit", "label"),
    [([], "centre_crop", 1), (["--letter-box"], "letterbox", 2)],
)
@pytest.mark.parametrize(
    "header", [struct.pack("<4i", 0, 1, 0, 0), struct.pack("<3iQ", 0, 2, 5, 0)], ids=["old", "new"]
)
def test_one_fit_for_a_classifier_whatever_its_header(trained, flags, fit, label, header):
    trained("classifier")
    Path("final.weights").write_bytes(header + Path("final.weights").read_bytes()[20:])
    wide = np.full((40, 80, 3), (250, 30, 30), np.uint8)  # blue, with a green square in the only part that a crop sees
    wide[:, 18:62], wide[12:28, 32:48, 1] = 30, 250
    cv2.imwrite("pictures/green/wide.png", wide)
    Path("list.txt").write_text(image := "pictures/green/wide.png")
    [ours], [darknets] = (
        printed("classify", *MODEL, image, *flags),
        printed("classifier", "predict", "net.data", *MODEL, image, *flags),
    )
    assert (
        ours["classes"][0]["class_id"] == label
        and ours["classes"][0]["probability"] == darknets["classes"][0]["probability"]
    )
    assert printed("test", *MODEL, "--data", "net.data", *flags)["top1"] == (label == 1)
    run_cli("export", *MODEL, "a.onnx", *flags)
    assert {p.key: p.value for p in onnx.load("a.onnx").metadata_props}["preprocessing"].count(f'"{fit}"')


def test_map_obeys_letter_box(trained):
    trained("detector")
    words = "detector", "map", "net.data", *MODEL, "-iou_thresh", 0.8
    plain, flagged = printed(*words), printed(*words, "-letter_box")
    edit("net.cfg", "[net]", "[net]\nletter_box=1")
    assert printed(*words) == flagged != plain == printed(*words, "--stretch")
    assert Network.load(*MODEL).fit == "letterbox"
