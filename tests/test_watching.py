"""The log, the chart, patience, test's files, video, and training from Python."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import run_cli, scored
from projects import NAMES, edit, make_project, train_words

import darknet_py
from darknet_py.cli.main import main
from darknet_py.training import run as run_module
from darknet_py.training.data_wait import DataWaitMonitor

pytestmark = pytest.mark.usefixtures("here")
MODEL = ["net.cfg", "final.weights"]


def log():
    return [json.loads(line) for line in Path("backup/net_log.jsonl").read_text().splitlines()][1:]


@pytest.mark.parametrize(("kind", "score"), [("classifier", "top1"), ("detector", "map")])
def test_the_log_carries_on_after_a_resume_and_the_chart_is_drawn(kind, score):
    make_project(kind)
    run_cli(*train_words(), "--max-batches", 130)
    with Path("backup/net_log.jsonl").open("a") as file:
        file.write('{"iteration": 13')  # as a kill would leave it
    run_cli(*train_words("backup/net_last.weights"), "--max-batches", 140)
    assert [record["iteration"] for record in log() if "loss" in record] == list(range(1, 141))
    assert [(r["iteration"], r["validation_loss"] > 0) for r in log() if score in r] == [(100, True), (140, True)]
    assert cv2.imread("backup/chart.png").shape == (750, 900, 3)
    run_cli(*train_words(), "--no-map")
    assert len(log()) == 4 and Path("backup/earlier-2/net_log.jsonl").exists()


def test_patience(monkeypatch):
    make_project("classifier")
    scores = iter([0.5, 0.4, 0.7, 0.7, 0.6])
    monkeypatch.setattr(run_module, "validate", lambda *_: scored(next(scores)))
    assert "2 validations" in run_cli(*train_words(), "--max-batches", 5000, "--patience", 2).stderr
    assert log()[-1]["iteration"] == 500 and Path("backup/net_final.weights").exists()
    edit("net.data", "valid = list.txt", "")
    assert "needs validation" in run_cli(*train_words(), "--patience", 2, status=1).stderr


def test_a_classifiers_figures_and_confusion(trained):
    trained("classifier")
    Path("pictures/red/shot0.png").write_bytes(Path("pictures/blue/shot2.png").read_bytes())
    run_cli("test", *MODEL, "--data", "net.data", "--out", "figures.json", "--plot", "plot.png")
    figures = json.loads(Path("figures.json").read_text())
    assert figures["top1"] == 23 / 24 and {"true": 0, "predicted": 2, "images": 1} in figures["confusion"]
    assert (
        figures["classes"][0] == {"class_id": 0, "name": "red", "images": 8, "right": 7}
        and cv2.imread("plot.png").any()
    )


def test_figures_replace_no_list_checkpoint_or_other_output(trained):
    trained("classifier")
    for outputs in (["--out", "list.txt"], ["--out", "start.weights"], ["--out", "a.png", "--plot", "a.png"]):
        assert outputs[1] in run_cli("test", *MODEL, "--data", "net.data", *outputs, status=1).stderr


def test_the_threshold_named_has_the_best_f1(trained):
    trained("detector")
    Path("net.names").write_text("$\\nosuch$\n_青柠\nblue")

    def f1(*words):
        run_cli("test", *MODEL, "--data", "net.data", "--out", "figures.json", *words)
        figures = json.loads(Path("figures.json").read_bytes())
        right, wrong, truths = (sum(row[key] for row in figures["classes"]) for key in ("tp", "fp", "truths"))
        return 2 * right / (right + wrong + truths), figures

    figures = f1("--plot", "plot.png")[1]
    assert (
        f1("--thresh", figures["best_f1_thresh"])[0] == pytest.approx(figures["best_f1"])
        and cv2.imread("plot.png").any()
    )
    assert all(f1("--thresh", thresh)[0] <= figures["best_f1"] for thresh in (0.01, 0.1, 0.3, 0.6, 0.9))


@pytest.mark.parametrize("demo", [False, True])
def test_a_video_gets_its_boxes_on_the_right_frames(trained, demo):
    trained("detector")
    order, writer = (
        np.random.default_rng(0).integers(24, size=70),
        cv2.VideoWriter("in.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (192, 160)),
    )
    for index in order:
        writer.write(cv2.resize(cv2.imread(f"pictures/shot{index}.png"), (192, 160)))
    writer.release()
    if demo:
        run_cli("detector", "demo", "net.data", *MODEL, "in.avi", "-thresh", 0.05, "-out_filename", "predictions.mp4")
    else:
        run_cli("detect", *MODEL, "in.avi", "--data", "net.data", "--thresh", 0.05)
    frames, film = json.loads(Path("predictions.json").read_text()), cv2.VideoCapture("predictions.mp4")
    assert [frame["objects"][0]["name"] for frame in frames] == [NAMES[index % 3] for index in order]
    assert (
        frames[-1]["frame_id"],
        frames[-1]["seconds"],
        film.get(cv2.CAP_PROP_FRAME_COUNT),
        film.get(cv2.CAP_PROP_FPS),
    ) == (70, 6.9, 70, 10)
    for index in order:
        frame, originals = (
            film.read()[1],
            [cv2.resize(cv2.imread(f"pictures/shot{i}.png"), (192, 160)) for i in range(24)],
        )
        differences = [cv2.absdiff(frame, original).max(2) > 80 for original in originals]
        assert np.argmin(np.sum(differences, (1, 2))) == index and differences[index].any()  # but for what was drawn


def test_a_camera_runs_until_it_is_stopped(trained, monkeypatch):
    trained("detector")

    class Camera:
        def __init__(self, number):
            assert number == 1
            self.isOpened, self.get, self.release = (lambda: True), (lambda _: -1), (lambda: None)
            self.read = lambda: (True, cv2.imread("pictures/shot1.png"))

    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    run_cli("detect", *MODEL, "--camera", 1, "--time-limit", 1, "--no-pictures")
    frames = json.loads(Path("predictions.json").read_text())
    assert len(frames) > 1 and frames[-1]["filename"] == "camera 1" and frames[-1]["objects"][0]["class_id"] == 1


def test_a_broken_video_is_refused(trained):
    trained("detector")
    Path("in.mp4").write_bytes(b"not a film")
    assert "in.mp4: cannot be opened" in run_cli("detect", *MODEL, "in.mp4", status=1).stderr


def test_python_trains_as_the_command_does_and_a_callback_can_stop_it():
    make_project("classifier")
    run_cli(*train_words(), "--seed", 3, "--backup", "command")
    seen = []
    darknet_py.train(
        "net.cfg", data="net.data", seed=3, callback=lambda progress: seen.append(progress) or np.less(len(seen), 2)
    )
    assert [progress.iteration for progress in seen] == [1, 2] and not Path("backup/net_final.weights").exists()
    network = darknet_py.train("net.cfg", "backup/net_last.weights", data="net.data")
    assert Path("backup/net_final.weights").read_bytes() == Path("command/net_final.weights").read_bytes()
    assert network.classify("pictures/red/shot0.png")[0].name in NAMES


def test_every_command_gives_an_example():
    for name, command in main.commands.items():
        for words in ([name], *([name, inner] for inner in getattr(command, "commands", ()))):
            assert f"\n  darknet-py {' '.join(words)}" in run_cli(*words, "--help").stdout


@pytest.mark.parametrize(("waited", "remarks"), [(0.1, 0), (0.5, 1)])
def test_waiting_for_data_is_reported_once(caplog, waited, remarks):
    monitor = DataWaitMonitor()
    monitor.note(1.0, 100.0)  # the first batch
    for _ in range(100):
        monitor.note(1.0, waited)
    assert caplog.text.count("waits for its data") == caplog.text.count("33% of the time") == remarks
