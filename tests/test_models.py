"""Published models by name: downloads from a server on loopback, and timm's weights against timm itself."""

import functools
import hashlib
import http.server
import json
import os
import sys
import threading
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from helpers import ROOT, assert_close, run_cli
from projects import make_project

import darknet_py
from darknet_py import DarknetError, Network
from darknet_py.formats.weights import weights_chunks
from darknet_py.published import catalogue, fetching
from darknet_py.published.catalogue import Download, Published
from darknet_py.published.timm import Conversion

FILES = {"a.cfg": ROOT / "cfg/fashion-detector.cfg", "a.weights": ROOT / "data/fashion-detector.weights"}


@pytest.fixture
def served(here, monkeypatch):
    """The shipped detector stands in for yolo-fastest. Gives the folder that is served, and the requests."""
    requests, folder = [], here / "served"
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_error(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address, files = f"http://127.0.0.1:{server.server_port}", []
        for name, source in FILES.items():
            (folder / name).write_bytes(content := source.read_bytes())
            files.append(Download(f"{address}/{name}", f"sha256:{hashlib.sha256(content).hexdigest()}"))
        monkeypatch.setattr(catalogue, "MODELS", [Published("yolo-fastest", "detect", 1, "MIT", "test", tuple(files))])
        monkeypatch.setattr(fetching, "_models_folder", lambda: here / "cache")
        monkeypatch.setattr(fetching, "COCO_CLASSES", ", ".join("abcdefghij"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder, requests, address
        server.shutdown()


def test_a_model_is_fetched_once_and_named_anywhere(served):
    picture, requests = ROOT / "data/scene.png", served[1]
    found, expected = (net.detect(picture) for net in (Network.load("yolo-fastest"), Network.load(*FILES.values())))
    assert [box[2:] for box in found] == [box[2:] for box in expected] != []
    assert f"{found[0].name}: " in run_cli("detect", "yolo-fastest", picture, "--no-pictures").stdout
    assert requests == ["/a.cfg", "/a.weights"]
    Path("cache/yolo-fastest/a.weights").write_bytes(b"damaged")
    assert Network.load("yolo-fastest").detect(picture) == found


def test_a_model_is_not_scored_on_classes_that_it_does_not_know(served):
    make_project("detector")
    assert "fits it to other classes" in run_cli("test", "yolo-fastest", "--data", "net.data", status=1).stderr


def test_a_wrong_digest_is_refused_and_nothing_is_kept(served):
    (served[0] / "a.weights").write_text("<html>Sign in</html>")
    with pytest.raises(DarknetError, match=r"not the published file.*Put a\.weights into"):
        Network.load("yolo-fastest")
    assert os.listdir("cache/yolo-fastest") == ["a.cfg"]
    (served[0] / "a.weights").rename("cache/yolo-fastest/a.weights")
    make_project("detector")
    assert "lacks the published digest" in run_cli("new", "p", "--data", "net.data", status=1).stderr


def test_the_ways_on_work(served, monkeypatch):
    folder, _, address = served
    (folder / "mirror").mkdir()
    (folder / "a.weights").rename(folder / "mirror/a.weights")
    with pytest.raises(DarknetError, match=r"cannot be fetched \(File not found\).*DARKNET_PY_MIRROR"):
        Network.load("yolo-fastest")
    monkeypatch.setenv("DARKNET_PY_MIRROR", f"{address}/mirror/")
    assert Network.load("yolo-fastest").task == "detect"


def test_new_chooses_a_start_and_says_so_or_does_without(served):
    make_project("detector")
    said = run_cli("new", "first", "--data", "net.data", "--max-batches", 10).stderr
    assert "Starts from yolo-fastest" in said and "Licence: MIT" in said and Path("first/start.weights").exists()
    for place in (served[0], Path("cache/yolo-fastest")):
        (place / "a.weights").unlink()
    said = run_cli("new", "second", "--data", "net.data", "--max-batches", 10).stderr
    assert "random weights in cfg/detector-small.cfg, since yolo-fastest could not be fetched" in said
    assert (
        "cannot be fetched" in run_cli("new", "third", "--like", "yolo-fastest", "--data", "net.data", status=1).stderr
    )


def test_the_catalogue_pins_the_published_bytes(shared):
    at_hand = {path.name: path for path in (*shared.glob("models/*/*"), *shared.glob("zoo/*.cfg"))}
    files = [file for model in darknet_py.models() for file in model.files if file.address.split("/")[-1] in at_hand]
    assert len(files) == 6
    for address, digest in files:
        assert digest == f"sha256:{hashlib.sha256(at_hand[address.split('/')[-1]].read_bytes()).hexdigest()}"
    ours, darknets = catalogue.COCO_CLASSES.split(","), at_hand["coco.names"].read_text().splitlines()
    assert sum(a.strip() != b for a, b in zip(ours, darknets, strict=True)) <= 6  # such as motorbike and sofa
    assert all(model.name in run_cli("models").stdout for model in darknet_py.models())


@pytest.mark.parametrize(
    ("name", "message"), [("timm/resnet19", "whole name"), ("timm/vit_base.in1k", "cannot be written")]
)
def test_what_timm_has_and_we_cannot_take_is_refused_before_a_download(name, message, monkeypatch, tmp_path):
    monkeypatch.setattr(fetching, "folder_of", lambda model: tmp_path / model.name)
    monkeypatch.setattr(fetching, "_from_hub", None)
    with pytest.raises(DarknetError, match=message):
        Network.load(name)


@pytest.fixture(scope="module")
def timm():
    """It imports torchvision, which its models do not use."""
    pytest.importorskip("torch")
    if not (folder := os.environ.get("DARKNET_PY_TIMM")):
        pytest.skip("needs timm: set DARKNET_PY_TIMM to a folder that it is installed in")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for part in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
            patch.setitem(sys.modules, f"torchvision{part}", MagicMock())
        patch.setitem(sys.modules, "timm.data", MagicMock())
        import timm

        yield timm


def check_against_timm(model, network):
    import torch

    x, (mean, deviation) = torch.rand(2, 3, 96, 64), (torch.tensor(v)[:, None, None] for v in NORMALISATION.values())
    with torch.no_grad():
        features = model.eval().forward_head(model.forward_features((x - mean) / deviation), pre_logits=True)
        logits = model.get_classifier()(features)
    for found, expected in zip(network.forward(x.numpy(), [-3, -2]).values(), (features, logits), strict=True):
        assert_close(found.reshape(2, -1), expected, 1e-3)


NORMALISATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.mark.parametrize(
    "architecture",
    [
        "resnet18",
        "resnext50_32x4d",
        "mobilenetv2_050",
        "efficientnet_b1",
        "efficientnet_lite0",
        "mobilenetv4_conv_medium",
    ],
)
def test_each_family_matches_timm(timm, tmp_path, architecture):
    import torch

    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=7)
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.weight.data.uniform_(0.2, 0.8), norm.bias.data.uniform_(-0.3, 0.3)
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()((torch.rand(8, 3, 96, 64) - 0.45) / 0.225)  # statistics that keep the values alive
    facts = NORMALISATION | {"classifier": model.pretrained_cfg["classifier"], "input_size": [3, 96, 64]}
    state = {name: array.numpy() for name, array in model.state_dict().items()}
    conversion = Conversion({"architecture": architecture, "pretrained_cfg": facts}, state)
    (tmp_path / "a.cfg").write_text(conversion.cfg)
    (tmp_path / "a.weights").write_bytes(b"".join(weights_chunks(0, conversion.arrays)))
    check_against_timm(model, Network.load(tmp_path / "a.cfg", tmp_path / "a.weights", "cpu", precision="fp32"))
    with pytest.raises(DarknetError, match="unknown part, extra"):
        Conversion({"architecture": architecture, "pretrained_cfg": facts}, state | {"extra.weight": np.zeros(1)})


def test_the_default_classifier_from_hugging_face_matches_timm(timm, shared):
    network = Network.load("timm/mobilenetv4_conv_small", device="cpu", precision="fp32")
    check_against_timm(timm.create_model("mobilenetv4_conv_small.e2400_r224_in1k", pretrained=True), network)
    assert network.classify(shared / "data/photos/eagle.jpg")[0].name == "bald eagle"


def test_an_exported_file_stands_for_a_cfg_and_its_weights(served):
    picture, options = ROOT / "data/scene.png", ("--no-pictures", "--out", "-")
    run_cli("export", "yolo-fastest", "a.onnx", "--nms")
    found, expected = (
        json.loads(run_cli("detect", model, picture, *options).stdout) for model in ("a.onnx", "yolo-fastest")
    )
    assert [box["name"] for box in found[0]["objects"]] == [box["name"] for box in expected[0]["objects"]] != []
    assert "exported model" in run_cli("detect", "a.onnx", picture, "--letter-box", status=1).stderr
    assert "unexpected argument" in run_cli("test", "a.onnx", picture, status=2).stderr
    assert "Missing argument 'WEIGHTS'" in run_cli("test", FILES["a.cfg"], status=2).stderr
