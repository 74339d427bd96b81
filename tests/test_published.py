"""Published weights and cfgs, and other programs that read Darknet's files."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, assert_close, engine_from_file, quickly, randomise, run_cli

from darknet_py import DarknetError, Network
from darknet_py.engine.core import Engine
from darknet_py.engine.learner import Learner
from darknet_py.formats.cfg import read_cfg
from darknet_py.formats.images import read_image
from darknet_py.heads.overlap import iou
from darknet_py.layers.model import Model
from darknet_py.tasks import resizing
from darknet_py.tasks.table import task_for

pytestmark = pytest.mark.usefixtures("here")
ZOO = Path(os.environ.get("DARKNET_PY_SHARED", "absent")).resolve() / "zoo"
SMALL_CFGS = sorted([*ZOO.rglob("*tiny*.cfg"), *(ROOT / "cfg").iterdir()])
LARGE_CFGS = sorted({*ZOO.rglob("*.cfg")} - {*SMALL_CFGS})
REFUSED = {
    **dict.fromkeys(["crnn.train", "gru", "lstm.train", "rnn", "rnn.train"], "not implemented"),
    **dict.fromkeys(["yolov3-tiny_occlusion_track", "yolov4-tiny_contrastive", "yolo9000"], "not implemented"),
    "cspx-p7-mish": "beyond num=16",  # its last head uses anchors 16 to 19
    "cspx-p7-mish_hp": "has 31 numbers",  # a comma is missing among its anchors
}


def model(shared, name):
    return [shared / "models" / f"{name}.{suffix}" for suffix in ("cfg", "weights")]


def test_the_shipped_jnet19_is_unchanged(shared):
    assert all((ROOT / "cfg" / path.name).read_bytes() == path.read_bytes() for path in (shared / "cfg").iterdir())


def test_tiny_darknet_knows_an_eagle(shared):
    words = *model(shared, "tiny-darknet/tiny"), shared / "data/photos/eagle.jpg"
    Path("tiny.data").write_text(f"names={shared}/models/tiny-darknet/imagenet.names\ntop=3")
    best = (
        run_cli("classify", *words, "--data", "tiny.data", "--top", 1, "--letter-box")
        .stdout.splitlines()[-1]
        .split(": ")
    )
    assert (best[0], float(best[1])) == ("bald eagle", pytest.approx(0.5371, abs=1e-3))  # from Debian's darknet
    cropped = (
        run_cli("classifier", "predict", "tiny.data", *words, "--precision", "fp32").stdout.splitlines()[-1].split(": ")
    )
    assert (cropped[0], round(float(cropped[1]), 3)) == ("bald eagle", 0.168)  # the centre crop loses its wings


@pytest.mark.parametrize(("version", "expected"), [("1.1", 0.183047), ("1.1-xl", 0.245541)])
def test_yolo_fastest_matches_darknet(shared, version, expected):
    network, folder = model(shared, f"yolo-fastest/yolo-fastest-{version}"), shared / "data/coco-sample"
    report = run_cli("detector", "map", folder / "coco.data", *network).stdout
    assert float(re.search(r"\(mAP@0.50\) = ([\d.]+)", report)[1]) == pytest.approx(expected, abs=0.002)
    assert "32 classes have no true boxes" in report and "mean over the 48 classes" in report

    recorded = json.loads((shared / f"recorded/yolo-fastest/{version}-test.json").read_text())
    run_cli(
        "detector",
        "test",
        folder / "coco.data",
        *network,
        *(folder / e["filename"] for e in recorded),
        "-out",
        "r.json",
        "--no-pictures",
    )
    for ours, theirs in zip(json.loads(Path("r.json").read_text()), recorded, strict=True):
        for one, other in ((ours, theirs), (theirs, ours)):
            for box in (box for box in one["objects"] if box["confidence"] > 0.27):
                place = list(box["relative_coordinates"].values())
                near = [
                    b
                    for b in other["objects"]
                    if b["name"] == box["name"] and iou(place, list(b["relative_coordinates"].values())) > 0.45
                ]
                assert min(abs(b["confidence"] - box["confidence"]) for b in near) < 0.02


@pytest.mark.parametrize("cfg", quickly(len(SMALL_CFGS), SMALL_CFGS + LARGE_CFGS), ids=lambda path: path.stem)
def test_every_cfg_passes_check_and_takes_a_step(cpu, cfg):
    if cfg.stem in REFUSED:
        assert REFUSED[cfg.stem] in run_cli("check", cfg, status=1).stderr
        return
    assert "No faults found" in run_cli("check", cfg, "--device", "cpu").stdout
    for size in ({"width": 64, "height": 64}, {"width": 128, "height": 128}, {}):
        try:
            engine = Engine(Model(parsed := read_cfg(cfg, {"batch": 2, "subdivisions": 1, "burn_in": 0, **size})), cpu)
            break
        except DarknetError:
            assert size
    if not engine.model.has_loss:  # a bare backbone
        parsed.layers.append(type(parsed.net)("cost", "test"))
        engine = Engine(Model(parsed), cpu)
    engine.load(None)
    s, model, random = engine.settings, engine.model, np.random.default_rng(0)
    truth = {
        "classify": np.eye(2, model.classes),
        "detect": [np.float32([[0, 0.5, 0.5, 0.3, 0.4]])] * 2,
        "flow": np.ones((2, s.height, s.width, 2), np.float32),
    }[task_for(engine).name]
    before = engine.read_values()
    result = Learner(engine).step(random.integers(256, size=(2, s.height, s.width, s.channels), dtype=np.uint8), truth)
    assert (
        result.healthy
        and result.loss > 0
        and any(
            (engine.values.read(p.span.start, p.tensor.size) != before[p.span]).any()
            for p in model.parameters
            if p.role == "bias"
        )
    )


def opencv4(cfg, weights, x):
    """The outputs of OpenCV 4's own reader. A [yolo]'s are rows of x, y, w, h, objectness and scores over 0.2."""
    if not (folder := os.environ.get("DARKNET_PY_OPENCV4")):
        pytest.skip("needs a folder with OpenCV 4: set DARKNET_PY_OPENCV4")
    script = """import cv2, numpy, sys
net = cv2.dnn.readNetFromDarknet(*sys.argv[1:]); net.setInput(numpy.load("x.npy"))
numpy.save("y.npy", numpy.concatenate(net.forward(net.getUnconnectedOutLayersNames())))"""
    np.save("x.npy", np.ascontiguousarray(x))
    subprocess.run([sys.executable, "-c", script, cfg, weights], env={**os.environ, "PYTHONPATH": folder}, check=True)
    return np.load("y.npy")


def assert_agrees_with_opencv4(engine, weights, image):
    theirs, heads = opencv4(engine.model.cfg.path, weights, image.transpose(2, 0, 1)[None]), engine.model.heads
    if not heads:
        assert_close(engine.infer(image[None], [engine.model.last.index])[0].ravel(), theirs.ravel(), 1e-3)
        return
    raws = engine.infer(image[None], [layer.index for layer in heads])
    ours = np.concatenate([layer.head.candidates(raw[0], -1) for layer, raw in zip(heads, raws, strict=True)])
    np.testing.assert_allclose(ours[:, :5], theirs[:, :5], rtol=1e-3, atol=1e-3)
    scored = theirs[:, 5:] > 0
    assert scored.any()
    np.testing.assert_allclose(ours[:, 5:][scored], theirs[:, 5:][scored], atol=1e-3)


@pytest.mark.parametrize("name", quickly(1, ["yolov7-tiny", "yolov3", "yolov4", "darknet53"]))
def test_random_weights_agree_with_opencv4(cpu, shared, name):
    engine, image = engine_from_file(cpu, shared / f"zoo/{name}.cfg"), read_image(shared / "data/photos/dog.jpg")
    for parameter in (p for p in engine.model.parameters if p.role == "bias"):  # objectness starts too low to show
        engine.values.write(parameter.span.start, np.zeros(parameter.tensor.size, np.float32))
    randomise(engine).save(Path("random.weights"))
    assert_agrees_with_opencv4(
        engine, "random.weights", resizing.stretch(image, engine.settings.width, engine.settings.height)
    )


@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_opencv4_reads_what_we_trained(cpu, trained, kind):
    trained(kind)
    image = resizing.stretch(read_image(next(Path("pictures").rglob("shot1.png"))), 32, 32)
    assert_agrees_with_opencv4(engine_from_file(cpu, Path("net.cfg"), Path("final.weights")), "final.weights", image)


@pytest.mark.skipif(not shutil.which("darknet"), reason="needs Debian's darknet")
def test_debians_darknet_reads_what_we_trained(trained):
    trained("classifier")
    images = [cv2.resize(read_image(Path(f"pictures/{name}.png")), (32, 32)) for name in ("red/shot0", "green/shot1")]
    cv2.imwrite("both.png", np.maximum(*images)[..., ::-1])
    output = subprocess.check_output(
        ["darknet", "classifier", "predict", "net.data", "net.cfg", "final.weights", "both.png", "-t", "3"], text=True
    )
    theirs = {name: float(percent) / 100 for percent, name in re.findall(r"([\d.]+)%: (\w+)", output)}
    ours = {
        p.name: p.probability for p in Network.load("net.cfg", "final.weights", names="net.names").classify("both.png")
    }
    assert ours == pytest.approx(theirs, abs=2e-3)
