"""Exported models against our own outputs, in ONNX Runtime and in OpenCV 5."""

import json

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import RECORDED, ROOT, engine_from_file, engine_from_text, randomise, run_cli, short_id
from test_layers import CASES, CONV

from darknet_py import Network
from darknet_py.export import onnx_model, primitives
from darknet_py.formats.images import read_image
from darknet_py.formulas.activations import ACTIVATIONS
from darknet_py.tasks import resizing
from darknet_py.tasks.table import task_for


def assert_exports(engine):
    task = task_for(engine)
    assert onnx_model.difference_in_onnxruntime(task, onnx_model.to_onnx(task)) < 1e-4


@pytest.mark.parametrize("folder", sorted((RECORDED / "forward").iterdir()), ids=lambda folder: folder.name)
def test_recorded_networks(cpu, folder):
    weights = folder / "net.weights"
    assert_exports(engine_from_file(cpu, folder / "net.cfg", weights if weights.exists() else None))


@pytest.mark.parametrize(
    "layers", [*CASES, *(f"[upsample] scale=9 [activation] activation={a}" for a in ACTIVATIONS)], ids=short_id
)
def test_every_layer(cpu, layers):
    text = f"[net] height=6 width=10 channels=2 {CONV} filters=3 size=1 {layers.format(c=3)}"
    assert_exports(randomise(engine_from_text(cpu, text)))


def test_optical_flow(cpu):
    assert_exports(randomise(engine_from_file(cpu, ROOT / "cfg/flownet-small.cfg")))


@pytest.mark.parametrize(
    ("name", "in_opencv"),
    [
        *(
            ("models/yolo-fastest/yolo-fastest-1.1", True),
            ("models/tiny-darknet/tiny", True),
            ("zoo/yolov4-tiny", True),
        ),
        *(("zoo/yolov2", False), ("zoo/yolo-d-tiny", False), (ROOT / "cfg/yolo-d-tiny", False)),
    ],
)
def test_published_networks(cpu, shared, here, name, in_opencv):
    cfg, weights = (shared / f"{name}.{suffix}" for suffix in ("cfg", "weights"))
    if not weights.exists():
        randomise(engine_from_file(cpu, cfg)).save(weights := here / "random.weights")
    assert "within" in run_cli("export", cfg, weights, "model.onnx").stderr
    assert not any(node.op_type == "BatchNormalization" for node in onnx.load("model.onnx").graph.node)
    if in_opencv:
        engine, net = engine_from_file(cpu, cfg, weights), cv2.dnn.readNetFromONNX("model.onnx")
        image = resizing.stretch(
            read_image(shared / "data/photos/dog.jpg"), engine.settings.width, engine.settings.height
        )
        net.setInput(x := np.ascontiguousarray(np.stack([image, image[::-1], image[:, ::-1]]).transpose(0, 3, 1, 2)))
        found = net.forward(["boxes", "scores"] if engine.model.heads else ["probabilities"])
        for theirs, ours in zip(found, onnx_model.own_outputs(task_for(engine), x), strict=True):
            np.testing.assert_allclose(theirs, ours, rtol=1e-3, atol=1e-4)


def test_the_model_describes_itself_and_finds_what_detect_does(trained, here):
    trained("detector")
    run_cli("export", "net.cfg", "final.weights", "model.onnx", "--data", "net.data")
    session = onnxruntime.InferenceSession("model.onnx")
    about = session.get_modelmeta().custom_metadata_map
    assert (
        json.loads(about["names"]) == ["red", "green", "blue"]
        and json.loads(about["preprocessing"])["fit"] == "stretch"
    )
    assert [(y.name, y.shape) for y in session.get_outputs()] == [
        ("boxes", ["batch", 128, 4]),
        ("scores", ["batch", 128, 3]),
    ]
    x = resizing.stretch(read_image(here / "pictures/shot1.png"), 32, 32).transpose(2, 0, 1)[None]
    (boxes,), (scores,) = session.run(None, {"images": x})
    slot, label = np.unravel_index(scores.argmax(), scores.shape)
    best = Network.load("net.cfg", "final.weights").detect("pictures/shot1.png")[0]
    assert [label, scores.max(), *boxes[slot]] == pytest.approx([best.class_id, *best[2:]], abs=1e-4)


def test_a_model_that_differs_is_not_written(trained, here, monkeypatch):
    trained("classifier")
    monkeypatch.setitem(primitives._NATIVE, "leaky", lambda x: x)
    assert "differs" in run_cli("export", "net.cfg", "final.weights", "model.onnx", status=1).stderr
    assert not (here / "model.onnx").exists()
