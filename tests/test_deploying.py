"""Exports for a device: suppression, byte input, narrow types and ncnn; and running an exported file.

The oracles are the boxes and outputs recorded from Darknet, and the files are run as a user would run them.
"""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import RECORDED, ROOT, contents, engine_from_text, network_of, randomise, run_cli, write_cfg
from projects import CFGS, edit

from darknet_py import DarknetError, Network
from darknet_py.export import equalising, onnx_model
from darknet_py.formats.images import read_image
from darknet_py.tasks import resizing
from darknet_py.tasks.table import task_for

pytestmark = pytest.mark.usefixtures("here")
MODEL = "net.cfg", "final.weights"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SUPPRESSED = [
    *((name, "default") for name in ("detection", "region", "gaussian_yolo", "yolo_two_heads")),
    *((name, kind) for name in ("yolo_new_coords", "yolo_two_heads") for kind in ("greedynms", "diounms")),
    ("gaussian_yolo", "cornersnms"),
]


def run_onnx(x, path="model.onnx"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip((y.name for y in session.get_outputs()), session.run(None, {"images": x}), strict=True))


def opened(path="model.onnx"):
    return Network.load(path)


def recorded(name, more=""):
    """The words that name its network, with more keys for its last head, and what Darknet gave."""
    folder = RECORDED / "forward" / name
    text = re.sub("nms_kind=.*", "", (folder / "net.cfg").read_text())
    Path("recorded.cfg").write_text(f"{text}\n{more}\n")
    Path("recorded.weights").write_bytes(bytes(16))  # a header, for a network without weights
    weights = folder / "net.weights"
    return ["recorded.cfg", weights if weights.exists() else "recorded.weights"], np.load(folder / "case.npz")


def pairs(boxes, scores):
    """Rows of score, class, x, y, w, h, best first."""
    rows = np.array([[scores[row, k], k, *boxes[row]] for row, k in np.argwhere(scores)])
    return rows[np.argsort(-rows[:, 0])]


def final_rows(found, image=0):
    rows = np.column_stack([found[name][image] for name in ("scores", "classes", "boxes")])
    assert not rows[found["count"][image] :].any()
    return rows[: found["count"][image]]


def as_rows(detections):
    return np.reshape([(d.confidence, d.class_id, *d[3:]) for d in detections], (-1, 6))


@pytest.mark.parametrize(("name", "kind"), SUPPRESSED)
def test_suppression_gives_the_boxes_recorded_from_darknet(name, kind):
    model, case = recorded(name, f"nms_kind={kind}" * (kind != "default"))
    run_cli("export", *model, "model.onnx", "--nms", "--thresh", case["thresh"])
    expected = pairs(*np.split(np.delete(case[f"detections_{kind}"], 4, 1), [4], 1))
    assert len(expected) < np.count_nonzero(case["detections"][:, 5:])
    found = run_onnx(np.concatenate([case["input"][..., ::-1], case["input"]]))  # beside another image
    np.testing.assert_allclose(final_rows(found, 1), expected, **CLOSE)


@pytest.mark.parametrize("kind", ["default", "greedynms"])
def test_the_limits_of_suppression(kind):
    model, case = recorded("yolo_two_heads", f"nms_kind={kind}")

    def rows(*options):
        run_cli("export", *model, "model.onnx", "--nms", "--thresh", 0.25, *options)  # as it was recorded
        return final_rows(run_onnx(case["input"]))

    every, kept = (pairs(case[key][:, :4], case[key][:, 5:]) for key in ("detections", f"detections_{kind}"))
    np.testing.assert_allclose(rows("--max-boxes", 7), kept[:7], **CLOSE)
    np.testing.assert_allclose(rows("--nms-thresh", 1, "--max-boxes", 10**6), every, **CLOSE)
    assert len(rows("--thresh", 1)) == 0


def test_a_published_detector_gives_detects_boxes(shared):
    model = [shared / f"models/yolo-fastest/yolo-fastest-1.1.{suffix}" for suffix in ("cfg", "weights")]
    run_cli("export", *model, "model.onnx", "--nms")
    network, photos = Network.load(*model, "cpu", precision="fp32"), sorted((shared / "data/photos").glob("*.jpg"))
    found = run_onnx(np.stack([resizing.stretch(read_image(p), *network.size).transpose(2, 0, 1) for p in photos]))
    assert found["count"].sum() > len(photos)
    for index, detections in enumerate(network.detect(photos, thresh=0.24)):
        np.testing.assert_allclose(final_rows(found, index), as_rows(detections), **CLOSE)


def test_bytes_go_in_as_a_camera_gives_them(trained):
    trained("detector")
    run_cli("export", *MODEL, "model.onnx", "--nms", "--byte-input")
    pixels = np.ascontiguousarray(cv2.resize(cv2.imread("pictures/shot1.png"), (32, 32))[..., ::-1])
    expected = as_rows(Network.load(*MODEL, "cpu", precision="fp32").detect(pixels))
    assert expected[0, 1] == 1
    np.testing.assert_allclose(final_rows(run_onnx(pixels[None])), expected, **CLOSE)


@pytest.mark.parametrize("name", ["yolo_two_heads", "region", "softmax"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize("runtime", ["onnx", "ncnn"])
def test_each_file_gives_what_darknet_recorded(name, precision, tolerance, runtime):
    model, case = recorded(name)
    names = ["boxes", "scores"] if "detections" in case else ["probabilities"]
    if runtime == "onnx":
        run_cli("export", *model, "model.onnx", "--precision", precision)
        found = [y[0] for y in run_onnx(case["input"]).values()]
        kinds = {
            constant.data_type for constant in onnx.load("model.onnx").graph.initializer if len(constant.dims) == 4
        }
        assert kinds == {onnx.TensorProto.FLOAT16 if precision == "fp16" else onnx.TensorProto.FLOAT}
    else:
        found = in_ncnn(model, precision, case["input"][0], names)
    if "detections" in case:  # each box that Darknet scored is among the file's, with those scores
        for row in case["detections"][case["detections"][:, 5:].any(1)]:
            nearest, scored = np.abs(found[0] - row[:4]).sum(1).argmin(), row[5:] > 0
            ours, theirs = [*found[0][nearest], *found[1][nearest][scored]], [*row[:4], *row[5:][scored]]
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    else:
        (output,) = (case[key][0].ravel() for key in case if key.startswith("output_"))
        np.testing.assert_allclose(found[0], output, rtol=tolerance, atol=tolerance)


def ncnn_package():
    return pytest.importorskip("ncnn", reason="needs the ncnn extra")


def in_ncnn(model, precision, x, names):
    net = (ncnn := ncnn_package()).Net()
    run_cli("export", *model, "model.param", "--precision", precision)
    net.opt.num_threads, net.opt.use_fp16_storage, net.opt.use_bf16_storage = 1, False, False
    assert net.load_param("model.param") == net.load_model("model.bin") == 0
    with net.create_extractor() as extractor:
        extractor.input("images", ncnn.Mat(x).clone())
        return [np.array(extractor.extract(name)[1]) for name in names]


def test_ncnns_files_replace_only_their_own(trained):
    ncnn_package(), trained("detector")
    for _ in range(2):
        run_cli("export", *MODEL, "model.param", "--names", "net.names", "--letter-box")
    about = json.loads(Path("model.json").read_text())
    assert (about["names"], about["preprocessing"]["fit"], about["width"]) == (
        ["red", "green", "blue"],
        "letterbox",
        32,
    )
    edit("model.param", "Input ", "Input  ")
    before = contents(".")
    assert "would be lost" in run_cli("export", *MODEL, "model.param", status=1).stderr and contents(".") == before


@pytest.mark.parametrize("kind", ["detector", "classifier"])
@pytest.mark.parametrize("form", ["", "--byte-input --precision fp16", "--precision int8", "--letter-box"])
def test_an_exported_file_scores_as_its_network_does(trained, kind, form):
    trained(kind)
    nms = ["--nms", "--thresh", 0.005] * (kind == "detector" and "--precision" in form)
    run_cli("export", *MODEL, "model.onnx", "--data", "net.data", *form.split(), *nms)
    ours = Network.load(*MODEL, "cpu", precision="fp32", data="net.data", overrides={"letter_box": "letter" in form})
    theirs, picture = opened(), Path("list.txt").read_text().split()[1]
    assert [(n.task, n.size, n.fit, n.names, n.classes) for n in (theirs, ours)].count(
        (ours.task, (32, 32), ours.fit, ["red", "green", "blue"], 3)
    ) == 2
    tolerance, score = 0.05 if "--precision" in form else 1e-4, ours.evaluate("net.data").score
    assert score > 0.5 and theirs.evaluate("net.data").score == pytest.approx(score, abs=tolerance)
    found, expected = ((n.detect if kind == "detector" else n.classify)(picture)[0] for n in (theirs, ours))
    assert found[:2] == expected[:2] == (1, "green") and found[2:] == pytest.approx(expected[2:], abs=tolerance)
    kinds = {constant.data_type for constant in onnx.load("model.onnx").graph.initializer}
    assert (onnx.TensorProto.INT8 in kinds) == ("int8" in form)


def test_a_files_own_limits_count_and_are_named(trained, caplog):
    trained("detector")
    network = Network.load(*MODEL, "cpu", precision="fp32")
    network.export(Path("model.onnx"), nms=True, thresh=0.5)
    assert len(opened().detect("pictures/shot1.png", 0.5)) == 1 and not caplog.text.count("under 0.5")
    opened().evaluate("net.data")
    assert caplog.text.count("under 0.5, so those down to 0.005 are missed") == 1
    network.export(Path("model.onnx"), nms=True, thresh=0.005, nms_thresh=1)
    assert opened().evaluate("net.data").detections > network.evaluate("net.data").detections


def test_a_flow_runs_from_its_file_and_in_opencv_4():
    network = Network.load(ROOT / "cfg/flownet-small.cfg", device="cpu", precision="fp32")
    network.export("model.onnx")
    first, second = np.random.default_rng(0).integers(256, size=(2, 30, 40, 3), dtype=np.uint8)
    np.testing.assert_allclose(opened().flow(first, second), network.flow(first, second), rtol=1e-3, atol=1e-3)
    if not (folder := os.environ.get("DARKNET_PY_OPENCV4")):
        pytest.skip("needs a folder with OpenCV 4: set DARKNET_PY_OPENCV4")
    np.save("x.npy", x := np.random.default_rng(0).random((1, network.channels, *network.size[::-1]), np.float32))
    script = """import cv2, numpy
net = cv2.dnn.readNetFromONNX("model.onnx"); net.setInput(numpy.load("x.npy")); numpy.save("y.npy", net.forward())"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": folder}, check=True)
    np.testing.assert_allclose(np.load("y.npy"), run_onnx(x)["flow"], rtol=1e-3, atol=1e-3)


def test_equalising_evens_out_channels_and_changes_no_result(cpu):
    conv = "[convolutional] pad=1 batch_normalize=1 activation=leaky filters=8"
    text = f"""[net] width=12 height=12 channels=3 {conv} size=1 {conv} size=3 groups=8 [maxpool] size=2 stride=2
        {conv} size=3 groups=2 {conv} size=1 [shortcut] from=-2 {conv} size=1"""
    task = task_for(randomise(engine_from_text(cpu, text)))
    layers, images = onnx_model.layers_of(task), onnx_model.noise(task)
    equalising.equalise(layers, images)
    assert onnx_model.difference_in_onnxruntime(task, onnx_model.to_onnx(task, layers=layers)) < 1e-5
    layers.graph.output.insert(0, onnx.ValueInfoProto(name=layers.graph.node[0].output[0]))
    first = onnxruntime.InferenceSession(layers.SerializeToString()).run(None, {"input": images.transpose(0, 3, 1, 2)})
    peaks = np.abs(first[0]).max((0, 2, 3))
    assert peaks.min() == pytest.approx(peaks.max(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("classifier", "a.onnx --nms", "for detectors"),
        ("detector", "a.onnx --thresh 0.5", "limit of --nms"),
        ("detector", "a.onnx --precision int8", "real images"),
        ("detector", "a.onnx --list pictures", "--precision int8"),
        ("detector", "a.onnx --precision int8 --list net.names", "red"),
        ("detector", "a.param --nms", "for ONNX"),
        ("detector", "a.param --precision int8 --data net.data", "Use fp16"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(trained, kind, words, message):
    trained(kind)
    before = contents(".")
    assert message in run_cli("export", *MODEL, *words.split(), status=1).stderr and contents(".") == before


def test_weights_beyond_fp16_are_refused(cpu):
    engine = engine_from_text(
        cpu, "[net] width=4 height=4 channels=3 [convolutional] filters=2 size=1 activation=linear"
    )
    engine.load_values(engine.read_values() * 1e7, 0)
    with pytest.raises(DarknetError, match="use fp32"):
        network_of(engine).export(Path("model.onnx"), precision="fp16")
    assert not os.listdir()


def test_a_file_has_no_layers_or_weights_and_a_foreign_one_is_refused():
    Network.load(write_cfg(Path("net.cfg"), CFGS["detector"]), device="cpu").export("model.onnx")
    network, x = opened(), np.zeros((1, 3, 32, 32), np.float32)
    uses = network.forward, lambda _: network.save("a.weights"), lambda _: network.export("b.onnx")
    for use in (*uses, lambda _: pickle.dumps(network)):
        with pytest.raises(DarknetError, match="is an exported model"):
            use(x)
    with pytest.raises(DarknetError, match="for `detect`, not `classify`"):
        network.classify(np.zeros((8, 8, 3), np.uint8))
    assert sorted(os.listdir()) == ["model.onnx", "net.cfg"]
    foreign = onnx.load("model.onnx")
    del foreign.metadata_props[:]
    for content, message in ((foreign.SerializeToString(), "metadata"), (b"junk", "whole ONNX"), (b"", "whole ONNX")):
        Path("other.onnx").write_bytes(content)
        with pytest.raises(DarknetError, match=message):
            opened("other.onnx")
