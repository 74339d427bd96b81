"""`test --report` and `compare`."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import run_cli
from hypothesis import given, settings
from hypothesis import strategies as st

import darknet_py
from darknet_py.datasets.examples import Examples
from darknet_py.reports import mistakes
from darknet_py.reports.page import Report
from darknet_py.tasks.classify.metrics import ClassifierEvaluation, Verdict
from darknet_py.tasks.detect.metrics import evaluate, match
from darknet_py.tasks.task import Scoring

NAMES = ['<img src=x onerror="document.title=1">', "猫 & {{ 1 + 1 }} $x$"]


def judged(pairs):
    """Each image is its truth, and rows of class, box and score."""
    truths, measures = [np.float32(truth).reshape(-1, 5) for truth, _ in pairs], []
    for truth, (_, found) in zip(truths, pairs, strict=True):
        rows = np.zeros((len(found), 7), np.float32)
        for row, (class_id, *box, score) in zip(rows, found, strict=True):
            row[:4], row[5 + class_id] = box, score
        measures.append(match(rows, truth, Scoring()))
    return evaluate(measures, truths, NAMES, Scoring()), measures, truths


BOX, BESIDE, AWAY = (0.3, 0.3, 0.2, 0.2), (0.4, 0.3, 0.2, 0.2), (0.8, 0.8, 0.1, 0.1)
SOUND = [([(k, *BOX)], [(k, *BOX, 0.9)]) for k in (0, 1)] * 20


@pytest.mark.parametrize(
    ("truth", "found", "expected"),
    [
        ([(0, *BOX)], [(0, *BOX, 0.9)], {"right": False}),
        ([(0, *BOX)], [], {"missed": True}),
        ([(0, *BOX)], [(0, *BOX, 0.24)], {"missed": False}),
        ([], [(0, *BOX, 0.9)], {"spurious": True}),
        ([], [(0, *BOX, 0.3)], {"spurious": False}),
        ([(0, *BOX)], [(1, *BOX, 0.9)], {"wrong class": True}),
        ([(0, *BOX)], [(0, *BESIDE, 0.9)], {"loose": True}),
        ([(0, *BOX)], [(0, *BOX, 0.9), (0, *BOX, 0.8)], {"right": False, "spurious": False}),
        ([(0, *BOX)], [(0, *AWAY, 0.9)], {"missed": True, "spurious": True}),
    ],
)
def test_the_kinds_of_error_and_which_put_a_label_in_doubt(truth, found, expected):
    evaluation, measures, truths = judged([(truth, found), *SOUND])
    findings = mistakes.of_detector(measures, truths, evaluation)[0]
    assert {finding.kind: finding.doubt >= mistakes.DOUBTFUL for finding in findings} == expected


@settings(max_examples=40)
@given(st.integers(0, 1000))
def test_findings_account_for_every_box_as_map_does(seed):
    random = np.random.default_rng(seed)

    def boxes(*score):
        return [
            (int(random.integers(2)), *random.uniform(0.3, 0.5, 4), *(random.random() for _ in score))
            for _ in range(random.integers(7))
        ]

    evaluation, measures, truths = judged([(boxes(), boxes("score")) for _ in range(5)])
    pairs = mistakes.confusion(mistakes.of_detector(measures, truths, evaluation))
    for row in evaluation.classes:
        assert pairs[row.class_id, row.class_id] == row.tp
        assert sum(count for (true, _), count in pairs.items() if true == row.class_id) == row.truths
        assert sum(count for (_, said), count in pairs.items() if said == row.class_id) == row.tp + row.fp


def pictures(truth):
    return Examples(
        [f"<b>{index}</b>.jpg" for index in range(len(truth))], truth, lambda _: np.zeros((48, 64, 3), np.uint8)
    )


def test_the_page_stays_small_for_many_images_and_classes():
    names = [f"class {k}" for k in range(1000)]
    verdicts = [Verdict(n % 1000, (n + (n % 7 == 0)) % 1000, int(n % 7 == 0), 0, 0.9, 0.05) for n in range(100_000)]
    report = Report(ClassifierEvaluation(len(verdicts), 5, names, verdicts), verdicts, pictures(range(len(verdicts))))
    assert len(report.page("title")) < 300_000
    assert len(json.loads(b"".join(report.json_lines()))["errors"]) == 14286


def test_in_a_browser_names_stay_text(tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    evaluation, measures, truths = judged([([(0, *BOX), (1, *AWAY)], [(1, *BOX, 0.9)]), *SOUND])
    (page := tmp_path / "index.html").write_bytes(Report(evaluation, measures, pictures(truths)).page(NAMES[0]))
    quiet = ["disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update"]
    quiet += ["disable-sync", f"user-data-dir={tmp_path / 'profile'}", *["no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, "--headless", *(f"--{flag}" for flag in quiet), "--dump-dom", page.as_uri()]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout)
    assert texts.count(NAMES[0]) >= 5 and texts.count(NAMES[1]) >= 3 and "<b>0</b>.jpg" in texts
    addresses = [own[key] for _, own in tags for key in ("src", "href") if key in own]
    assert len(addresses) == 5 and all(address.startswith("data:image/") for address in addresses)
    assert {own["class"] for tag, own in tags if tag == "g"} == {
        "wrong-class truth",
        "wrong-class prediction",
        "missed truth",
    }


@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_a_spoiled_label_is_found_from_the_command_line(trained, here, kind):
    trained(kind)
    paths = Path("list.txt").read_text().splitlines()
    if kind == "detector":
        spoiled, (first, *rest) = paths[0], (label := Path(paths[0]).with_suffix(".txt")).read_text().split(" ", 1)
        label.write_text(" ".join([str(int(not int(first))), *rest]))
    else:
        shutil.copy(paths[1], spoiled := paths[0])
    words = "test", "net.cfg", "final.weights", "--data", "net.data", "--list", "list.txt", "--report", "report"
    run_cli(*words), run_cli(*words)
    errors = json.loads(Path("report/report.json").read_text())["errors"]
    suspects = [
        Path(image["image"]).name
        for image in errors
        for e in image["errors"]
        if e["suspect"] and e["kind"] == "wrong class"
    ]
    assert suspects == [Path(spoiled).name]
    assert Path(spoiled).name in Path("report/index.html").read_text().partition('id="doubts"')[2]
    Path("report/index.html").write_text("<html>mine</html>")
    assert "would be lost" in run_cli(*words, status=1).stderr


def write_log(path, scores, tail=""):
    Path(path).parent.mkdir(parents=True)
    lines = [{"run": "a", "seed": 1}]
    for n, score in enumerate(scores, 1):
        lines.append({"iteration": n, "images": 8 * n, "average_loss": 1 / n, "rate": 0.1, "seconds": 30, "loss": None})
        lines.append({"iteration": n, "images": 8 * n, "map": score})
    Path(path).write_text("".join(f"{json.dumps(line)}\n" for line in lines) + tail)


def test_compare(here):
    write_log("_one/backup/net_log.jsonl", [0.1, 0.7, 0.6], tail='{"iteration": 4, "ima')
    write_log("two/yolo_log.jsonl", [0.2])
    assert darknet_py.compare(["_one"])[0][1:] == (3, 1.5, "map", 0.7, 2, 0.6)
    assert re.search(r"best 0.7000 at 2\n.*best 0.2000", run_cli("compare", "_one", "two/yolo_log.jsonl").stdout)
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")
    Path("notes.txt").write_text("first\nsecond\n")
    assert "notes.txt:1: is not a line" in run_cli("compare", "notes.txt", status=1).stderr
    assert "has no *_log.jsonl" in run_cli("compare", ".", status=1).stderr
    Path("bare.jsonl").write_text('{"iteration": 1}\n')
    assert "no loss" in run_cli("compare", "bare.jsonl", status=1).stderr
