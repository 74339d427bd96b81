"""Inputs and outputs recorded from real Darknet: see recorded/README.md."""

import csv

import numpy as np
import pytest
from helpers import RECORDED, engine_from_file, network_of, nhwc

from darknet_py.engine.learner import Learner
from darknet_py.engine.schedule import learning_rate
from darknet_py.formats.cfg import Section
from darknet_py.formats.images import read_image
from darknet_py.heads.head import NMS_KINDS
from darknet_py.layers.settings import read_schedule
from darknet_py.tasks import resizing
from darknet_py.tasks.detect.suppression import suppress

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def cases(kind, having=None):
    folders = sorted(path for path in (RECORDED / kind).iterdir() if not having or having in np.load(path / "case.npz"))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def load(backend, folder, **overrides):
    weights = folder / "net.weights"
    engine = engine_from_file(backend, folder / "net.cfg", weights if weights.exists() else None, **overrides)
    return engine, np.load(folder / "case.npz")


def unpadded(truth):
    return [rows[rows[:, 1] != 0] for rows in truth] if truth.ndim == 3 else truth


@cases("forward")
def test_forward(backend, folder):
    engine, case = load(backend, folder)
    outputs = network_of(engine).forward(case["input"])
    assert {f"output_{index}" for index in outputs} == {key for key in case if key.startswith("output_")}
    for index, output in outputs.items():
        np.testing.assert_allclose(output, case[f"output_{index}"], **CLOSE, strict=True)


@cases("forward", having="detections")
def test_decoding_and_suppression(cpu, folder):
    engine, case = load(cpu, folder)
    heads = [layer.head for layer in engine.model.heads]
    raws = engine.infer(nhwc(case["input"]), [head.index for head in heads])
    found = np.concatenate([head.candidates(raw[0], case["thresh"]) for head, raw in zip(heads, raws, strict=True)])
    found, scored = found[found[:, 5:].any(1)], case["detections"][:, 5:].any(1)

    def check(rows, key):
        objectness = [4] if folder.name == "region" else []  # Darknet reports 1 there
        np.testing.assert_allclose(np.delete(rows, objectness, 1), np.delete(case[key][scored], objectness, 1), **CLOSE)

    assert len(found)
    check(found, "detections")
    for kind in (kind for kind in NMS_KINDS if f"detections_{kind}" in case):
        suppress(rows := found.copy(), case["nms_thresh"], kind, heads[-1].beta_nms)
        check(rows, f"detections_{kind}")
    if "detections_letterbox" in case:
        resizing.undo_letterbox(found, case["letterbox_image_size"].astype(int), heads[-1].network_size)
        check(found, "detections_letterbox")


@cases("loss")
def test_loss(backend, folder):
    engine, case = load(backend, folder, learning_rate=0)
    x, truth, delta, cost = nhwc(case["input"]), unpadded(case["truth"]), case["delta"], float(case["cost"])
    if engine.model.heads:
        head = engine.model.heads[-1].head
        seen = int(case["seen"]) if "seen" in case else 0
        found = head.loss(engine.infer(x, [head.index])[0], truth, seen, deltas := np.full_like(nhwc(delta), np.nan))
        np.testing.assert_allclose(deltas, nhwc(delta), **CLOSE)
        assert found.cost == pytest.approx(cost, rel=1e-4)
        return
    if folder.name == "softmax_cost":  # counted once here, and only the [cost] layer reports
        delta, cost = delta / 2, np.square(delta / 2).sum()
    if folder.name == "softmax_smoothed_temperature":  # Darknet's figure is not weighted by the targets
        probabilities = truth - delta.reshape(truth.shape)
        assert -np.log(probabilities[truth != 0]).sum() == pytest.approx(cost, rel=1e-4)
        cost = -(truth * np.log(probabilities)).sum()
    learner = Learner(engine)
    assert learner.step(x, truth).loss * len(x) == pytest.approx(cost, rel=1e-4)
    plan, executable = learner._bound
    (loss,) = (op for op in plan.forward if type(op).__name__ == "Loss")
    np.testing.assert_allclose(executable.read(loss.delta), delta.reshape(len(x), -1), **CLOSE)


@cases("train")
def test_training(backend, folder, tmp_path):
    engine, case = load(backend, folder)
    learner = Learner(engine)
    results = [learner.step(nhwc(x), unpadded(t)) for x, t in zip(case["inputs"], case["truths"], strict=True)]
    np.testing.assert_allclose([result.loss for result in results], case["losses"], **CLOSE)
    np.testing.assert_allclose([result.rate for result in results], case["rates"], rtol=1e-4, atol=1e-12)
    engine.save(tmp_path / "after.weights")
    found, expected = ((place / "after.weights").read_bytes() for place in (tmp_path, folder))
    assert found[12:20] == expected[12:20]
    np.testing.assert_allclose(
        np.frombuffer(found[20:], "<f4"), np.frombuffer(expected[20:], "<f4"), rtol=1e-4, atol=1e-5
    )


def test_schedules():
    with (RECORDED / "schedule.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) > 50
    for row in rows:
        net = Section("net", "test")
        for option in row["net_options"].split():
            net.add(option, "test")
        rate = learning_rate(read_schedule(net), int(row["iteration"]))
        assert rate == pytest.approx(float(row["rate"]), rel=1e-4, abs=1e-12), row


@pytest.mark.parametrize("name", ["tall", "wide"])
def test_resizing(name):
    image, case = read_image(RECORDED / "images" / f"{name}.png"), np.load(RECORDED / "images" / f"{name}.npz")
    fits = {"resize": resizing.stretch, "letterbox": resizing.letterbox, "crop": resizing.centre_crop}
    for key, expected in case.items():
        kind, _, size = key.partition("_")
        found = fits[kind](image, *map(int, size.split("x"))) if size else image / 255
        np.testing.assert_allclose(found, nhwc(expected)[0], atol=1e-5, err_msg=key)
