"""What `new` chooses for a data set: the fitted layer, the input size, tiles and the length of the run."""

import itertools
from pathlib import Path
from random import Random
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import assert_close, engine_from_text, randomise, run_cli, write_cfg
from projects import CFGS, edit, make_project

import darknet_py
from darknet_py import Network
from darknet_py.datasets.examples import Examples
from darknet_py.engine.learner import Learner
from darknet_py.formats.cfg import read_cfg
from darknet_py.layers.layer import Mode
from darknet_py.layers.model import Model
from darknet_py.projects import pacing
from darknet_py.projects.probing import PENALTIES, ridge
from darknet_py.projects.recentring import recentre
from darknet_py.projects.recipe import set_fine_tuning
from darknet_py.projects.sizing import choose_input
from darknet_py.projects.sources.discovery import has_boxes
from darknet_py.tasks.table import task_for


def test_the_fit_is_a_ridge_regression_and_its_accuracy_is_of_images_left_out():
    random = np.random.default_rng(0)
    labels = random.choice(3, 60, p=[0.5, 0.3, 0.2])
    features = random.normal(5, 1, (60, 20)) + np.eye(3, 20)[labels]
    fit, x = ridge(features, labels, 3), (features - features.mean(0)) / (features.std(0) + 0.1 * features.std())

    def scores(rows, penalty):
        own = np.column_stack([x, np.ones(60)])
        diagonal = np.diag([penalty * np.square(x).sum(0).mean()] * 20 + [0])
        return own @ np.linalg.solve(own[rows].T @ own[rows] + diagonal, own[rows].T @ np.eye(3)[labels[rows]])

    logits = (features @ fit.weights + fit.bias).ravel()
    (penalty,) = (p for p in PENALTIES if np.corrcoef(scores(slice(None), p).ravel(), logits)[0, 1] > 1 - 1e-9)
    assert fit.accuracy == np.mean([scores(np.arange(60) != n, penalty)[n].argmax() == labels[n] for n in range(60)])


def test_recentring_keeps_the_function_and_makes_training_start_from_it(cpu):
    conv = "[convolutional] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky "
    engine = randomise(engine_from_text(cpu, f"[net] batch=16 width=12 height=12 channels=3 {conv * 3} [cost]"))
    x = np.random.default_rng(0).random((16, 12, 12, 3), np.float32)
    (before,) = engine.infer(x, [2])
    recentre(engine, [x[:8], x[8:]], Mode(8, 12, 12))
    assert_close(engine.infer(x, [2])[0], before, 1e-4)
    assert Learner(engine).step(x, before.transpose(0, 3, 1, 2).reshape(16, -1)).loss < 1e-6 * np.square(before).sum()


def test_a_pretrained_classifier_starts_as_a_model_and_stays_one(here):
    make_project("classifier", 60)
    project = darknet_py.new("p", like="net.cfg", weights="start.weights", data="pictures")
    assert "Fitted the last layer" in str(project.account) and "tunes only that" in str(project.account)
    start, final = Network.load(project.cfg, project.weights), darknet_py.train(project.cfg, data=project.data, seed=1)
    assert start.evaluate(project.data).top1 == final.evaluate(project.data).top1 == 1
    changed = start.engine.read_values() != final.engine.read_values()
    assert [
        layer.kind for layer in final.engine.model.layers if any(changed[p.span].any() for p in layer.parameters)
    ] == ["connected"]


@pytest.mark.parametrize(("count", "words"), [(30, "tunes only that"), (9, "classes that they know")])
def test_a_second_round_keeps_the_gentle_recipe(here, count, words):
    make_project("classifier", count)
    first = darknet_py.new("p", like="net.cfg", weights="start.weights", data="pictures")
    second = darknet_py.new("q", like=first.cfg, weights=first.weights, data="pictures")
    assert words in str(second.account) and read_cfg(second.cfg).net.flag("adam")


@pytest.mark.parametrize(
    ("images", "accuracy", "whole", "times"),
    [(15, 0.4, False, 1), (15, 0.25, False, 6**0.5), (15, 0.02, False, 6), (14, 0.02, False, 1), (15, 0.9, True, 1)],
)
def test_features_that_are_no_use_are_tuned_faster(here, images, accuracy, whole, times):
    def rate(*arguments):
        engine = Network.load("net.cfg", "start.weights").engine
        last = next(layer for layer in engine.model.layers if layer.kind == "connected")
        assert set_fine_tuning(engine, last, *arguments) == "every layer"
        return float(engine.model.cfg.net.text("learning_rate"))

    make_project("classifier", 3)
    assert rate(images, accuracy, whole) / rate(1000, 0.8, False) == pytest.approx(times, rel=0.06)  # of two digits


def test_names_that_a_general_model_knows_by_chance_do_not_stop_the_fit(here):
    make_project("classifier", 30)
    edit("net.cfg", "output=3", "output=9"), Network.load("net.cfg").save("general.weights")
    Path("general.names").write_text("\n".join(["red", "blue", *"abcdefg"]))
    project = darknet_py.new("p", like="net.cfg", weights="general.weights", data="pictures")
    assert "Fitted the last layer" in str(project.account)


@pytest.mark.parametrize(
    ("picture", "side", "expected"),
    [
        ((640, 480), 0.5, (192, 160, False)),
        ((640, 480), 0.08, (320, 256, False)),
        ((1080, 1920), 0.04, (288, 512, False)),
        ((4000, 3000), 0.01, (256, 256, True)),
        ((300, 300), 0.01, (288, 288, False)),
    ],
)
def test_the_input_suits_the_pictures_and_their_objects(picture, side, expected):
    model = Model(read_cfg(Path(__file__).parent.parent / "cfg/detector-small.cfg"))
    assert choose_input(model, np.array([picture] * 9), np.full((9, 2), side)) == expected


def test_tiles_show_objects_at_their_own_size_under_their_labels(cpu):
    image, corners = np.zeros((300, 400, 3), np.uint8), list(itertools.product(range(5, 390, 43), range(3, 290, 37)))
    for x, y in corners:
        image[y : y + 10, x : x + 10] = 255
    truth = np.float32([(0, (x + 5) / 400, (y + 5) / 300, 10 / 400, 10 / 300) for x, y in corners])
    task = task_for(
        engine_from_text(cpu, CFGS["detector"].replace("jitter=0.1", "jitter=0"), tiles=1, mosaic_until=1, exposure=1)
    )
    whole = 0
    for seed in range(30):
        pixels, boxes = task.augment(Examples(["a"], [truth], lambda _: image), 0, Random(seed), (32, 32), 1)
        painted = np.zeros((32, 32), bool)
        for x, y, w, h in boxes[:, 1:] * 32:
            painted[round(y - h / 2) : round(y + h / 2), round(x - w / 2) : round(x + w / 2)] = True
            whole += (round(w), round(h)) == (10, 10)
        assert (pixels[painted] > 200).all() and (pixels[~painted, 0] > 200).sum() < 60
    assert whole > 10


def test_small_objects_make_a_project_of_tiles(here):
    Path("big").mkdir()
    for index in range(12):
        cv2.imwrite(f"big/{index}.png", np.full((150, 200, 3), index, np.uint8))
        Path(f"big/{index}.txt").write_text(f"0 0.5 0.5 {(6 + index) / 200} {(6 + index) / 150}\n")
    project = darknet_py.new("p", like=write_cfg(Path("net.cfg"), CFGS["detector"]), data="big", max_batches=10)
    cfg = read_cfg(project.cfg)
    assert cfg.net.flag("tiles") and cfg.net.integer("mosaic_until", 0) == 7
    assert all(6 <= side <= 17 for side in cfg.layers[-1].numbers("anchors"))
    make_project("detector")
    assert not read_cfg(darknet_py.new("q", like=project.cfg, data="net.data").cfg).net.flag("tiles")


def test_minutes_set_the_length_and_leave_the_weights(here, monkeypatch):
    make_project("detector")
    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=itertools.count(0, 0.5).__next__))
    start = "--like", "net.cfg", "--weights", "start.weights", "--data", "net.data"
    run_cli("new", "timed", *start, "--minutes", 2), run_cli("new", "plain", *start)
    net = read_cfg(Path("timed/net.cfg")).net
    assert 200 < net.integer("max_batches", 0) < 240 and net.integer("burn_in", 0) == 10
    assert Path("timed/start.weights").read_bytes() == Path("plain/start.weights").read_bytes()
    assert "Give one" in run_cli("new", "both", *start, "--minutes", 2, "--max-batches", 5, status=1).stderr


@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_the_kind_of_a_source_is_known_without_a_network(here, kind):
    make_project(kind)
    Path("pictures/notes.json").write_text('{"camera": 1}'), Path("pictures/README.txt").write_text("Mine.")
    next(Path("pictures").rglob("*.png")).with_suffix(".txt").write_text("A photo of 1 square.")
    assert has_boxes(Path("pictures")) == (kind == "detector") == has_boxes(Path("net.data"))
    edit("net.data", "names =", "labels =")
    assert not has_boxes(Path("net.data"))


def test_objectness_follows_the_iou_if_the_cfg_says_so(backend):
    text = "[net] width=1 height=1 channels=6 [convolutional] filters=6 activation=linear [yolo] classes=1 anchors=1,1"
    for key, target in (("", 1), ("objectness_iou=1", 0.25)):
        engine = engine_from_text(backend, f"{text} {key}", learning_rate=1, decay=0)
        engine.values.write(0, np.zeros(engine.model.floats, np.float32))
        Learner(engine).step(np.zeros((1, 1, 1, 6), np.float32), [np.float32([[0, 0.5, 0.5, 0.5, 0.5]])])
        assert engine.read_values()[4] == pytest.approx(target - 0.5)
