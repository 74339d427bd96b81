"""Real scripts' command lines and files, which Darknet runs."""

import io
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import run_cli
from PIL import Image
from projects import edit
from squares import BLUE, FILES, GREEN, MODEL, RED, make_squares, save, square

from darknet_py import DarknetError, Network
from darknet_py.cli import training
from darknet_py.cli.loading import Paths
from darknet_py.formats.images import read_image
from darknet_py.support.quoting import command_line

TEST = "detector", "test", *FILES
PLACED = "red: 100%\t(left_x:    0   top_y:    0   width:   16   height:   16)\n"


@pytest.fixture(autouse=True)
def _squares(here):
    make_squares()


def run_line(line, status=0):
    return run_cli(*line.format(" ".join(FILES)).split(), status=status)


@pytest.mark.parametrize(
    "line",
    [
        "detector -ext_output -thresh 0.5 test {} red.png",
        "-i -1 -dont_show detector test -ext_output {} red.png",
        "detector test obj.data --ext-output net.cfg --threshold=0.5 net.weights -noshow red.png",
        "detector test {} red.png extoutput thresh 0.5 dontshow",
        "detector test {} red.png -ext_output -json_port -1 -avgframes 1 -s 0 -check_mistakes",
        "detect -ext_output net.cfg net.weights red.png --names obj.names -dont_show",
    ],
)
def test_flags_stand_anywhere_in_any_spelling(line):
    result = run_line(line)
    assert result.stdout.endswith(PLACED) and "ignored" not in result.stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("detector test {} -gpu 0 red.png", "-gpu 0 is not known"),
        ("detector -verbose test {} red.png", "-verbose has no effect"),
        ("detector test {} -treshh red.png", "Did you mean --thresh?"),
        ("detector test {} red.png 0.5", "spare argument '0.5'"),
        ("detector test {} red.png -map -points 11", "-points has no effect on `test`"),
        ("detector test {} red.png -c 0 -prefix a", "--prefix is for a video"),
        ("detector test {} red.png -w 640 -h 480", "-w 640 is not known"),
        ("detector map {} red.png", "spare argument 'red.png'"),
    ],
)
def test_what_darknet_would_ignore_gets_a_remark(line, said):
    result = run_line(line)
    assert said in result.stderr and re.search("red(:|, ap =) 100", result.stdout)
    assert run_line(f"{line} --quiet").stderr == ""


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("detector demo {} a.mp4 -http_post_host 127.0.0.1", "-http_post_host"),
        ("detector demo {} a.mp4 -s 5", "-s is not implemented"),
        ("detector train {} -benchmark_layers", "-benchmark_layers"),
        ("detector draw {} red.png", "draw"),
        ("detector test {} red.png -thresh", "-thresh needs a value"),
        ("detect net.cfg net.weights red.png --tresh 0.5", "--tresh"),
    ],
)
def test_what_darknet_would_obey_is_refused_by_name(line, named):
    assert named in run_line(line, status=2).stderr


def test_hank_ais_calcanchors():
    assert "anchors =  16, 16" in run_line("detector calcanchors obj.data numofclusters 1 -width 64 --height 64").stdout


def test_recall_ignores_classes_and_counts_as_it_goes():
    Path("red.txt").write_text("1 0.125 0.125 0.25 0.25\n")
    Path("blue.txt").write_text("2 0.875 0.625 0.25 0.25\n2 0.875 0.55 0.25 0.1\n0 0.1 0.1 0.1 0.1\n")
    assert run_line("detector recall {}").stdout == (
        "    0     1     1\tRPs/Img: 1.00\tIOU: 100.00%\tRecall:100.00%\n"
        "    1     2     4\tRPs/Img: 1.00\tIOU: 60.00%\tRecall:50.00%\n"
    )


def test_training_with_map_prints_the_report_of_map():
    output = run_line("detector -map train {}").stdout
    report = run_line("detector map obj.data net.cfg backup/net_final.weights").stdout.partition("\n")[2]
    assert "average IoU" in report and f"{report}\n mean_average_precision (mAP@0.50) = " in output


def test_benchmark_layers_times_the_layers_that_compute():
    output = run_cli(*TEST, "red.png", "-benchmark_layers", "-ext_output").stdout
    rows = re.findall(r"^\d - fw-sort-layer (\d) - type: (\d+) - avg_time ([\d.]+) ms $", output, re.M)
    assert {row[:2]: float(row[2]) > 0 for row in rows} == {("0", "3"): True, ("1", "0"): True, ("2", "28"): False}
    assert output.endswith(PLACED)


def test_labels_and_the_picture_are_those_of_the_latest_image():
    Path("frame.txt").write_text(own := "1 0.5000 0.5000 0.1000 0.1000\n")
    for name in ("red", "blue", "red"):
        shutil.copy(f"{name}.png", "frame.png")
        run_cli(*TEST, "frame.png", "-save_labels")
        assert np.loadtxt("frame.txt").tolist() == np.loadtxt(f"{name}.txt").tolist()
    assert [path.read_text() for path in Path().glob("earlier-*/*")] == [own]
    run_cli(*TEST, stdin="red.png\nblue.png\n")
    assert np.array_equal(cv2.imread("predictions.jpg"), cv2.imread("predictions/blue.jpg"))
    run_cli(*TEST, "absent.png", status=1)
    assert not Path("predictions.jpg").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("learning_rate=0.0001", "learning_rate=0.001,0.0005"),
        ("batch=2", "batch=2\nsubdivisions=0"),
        ("batch=2", "batch=2\npolicy=steps"),
        ("batch=2", "batch=2\nhue=1.5"),
        ("classes=3", "classes=3\niou_loss=siou"),
        ("classes=3", "classes=3\ncounters_per_class=1,2"),
        ("num=1", "num=9"),
    ],
)
def test_a_faulty_key_of_training_stops_only_training(old, new):
    edit("net.cfg", old, new)
    assert run_cli(*TEST, "red.png", "-ext_output").stdout.endswith(PLACED)
    assert re.search(r"net.cfg:\d+: ", run_line("detector train {}", status=1).stderr) and not os.path.exists("backup")


def test_a_faulty_override_is_refused_at_once():
    assert "momentum=x" in run_cli(*TEST, "red.png", "--set", "momentum=x", status=1).stderr


@pytest.mark.parametrize("name", ["net.cfg", "obj.data"])
def test_a_legacy_byte_passes_only_in_a_comment(name):
    Path(name).write_bytes(text := b"# gr\xf6\xdfer\n" + Path(name).read_bytes().replace(b"=3", b"=3 ; \xe9"))
    assert "red:" in run_cli(*TEST, "red.png").stdout
    Path(name).write_bytes(text + b"k\xf6y=1 # note\n")
    assert "save it as UTF-8" in run_cli(*TEST, "red.png", status=1).stderr


@pytest.mark.parametrize("count", ["classes=3\n", ""])
def test_a_blank_name_keeps_its_place(count):
    Path("obj.names").write_text("red\n\nblue\n"), edit("obj.data", "classes=3\n", count)
    assert "blue: 100%" in run_cli(*TEST, "blue.png").stdout


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    noise = np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := Path("a.jpg"), **options)
    whole, expected = path.read_bytes(), read_image(path)
    for missing in (1, 2):
        path.write_bytes(whole[:-missing])
        assert np.array_equal(read_image(path), expected)
    for length in (len(whole) - 40, len(whole) // 2, *[whole.rfind(b"\xff\xd1")] * ("restart_marker_rows" in options)):
        path.write_bytes(whole[:length])
        with pytest.raises(DarknetError, match="cut short"):
            read_image(path)


def test_a_box_of_infinite_size_is_still_json():
    make_squares(log_width=100), edit("net.cfg", "anchors=16,16", "anchors=640,16")
    run_cli(*TEST, "red.png", "-ext_output", "-out", "a.json", "-save_labels")
    [entry] = json.loads(Path("a.json").read_text(), parse_constant=pytest.fail)
    assert entry["objects"][0]["relative_coordinates"]["width"] > 1 and np.loadtxt("red.txt")[3] == 1


@pytest.mark.parametrize("words", [4, 5])
def test_a_header_marked_0_0_has_16_bytes_or_a_pytorch_ports_20(words):
    Path("port.weights").write_bytes(struct.pack("<5i", 0, 0, 0, 77, 0)[: 4 * words] + Path(MODEL[1]).read_bytes()[20:])
    Network.load("net.cfg", "port.weights").save("again.weights")
    assert Path("again.weights").read_bytes()[12:] == struct.pack("<Q", 77) + Path(MODEL[1]).read_bytes()[20:]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "red green red blue"),
        ("--classes blue,0", "red red blue"),
        ("--classes green --classes blue", "green blue"),
        ("-skipclasses 0-1", "blue"),
        ("--agnostic", "red green blue"),
        ("--agnostic --skip-classes green", "red red blue"),
    ],
)
def test_class_filters(words, expected):
    save("a.png", square(RED) + square((150, 255, 0), 1) + square(BLUE, 3))
    assert " ".join(re.findall(r"^(\w+): \d+%", run_cli(*TEST, "a.png", *words.split()).stdout, re.M)) == expected


def test_agnostic_suppression_crosses_classes():
    make_squares(log_width=np.log(4))  # neighbours then have an IoU of 0.6
    net, pixels = Network.load(*MODEL, names="obj.names"), square((200, 0, 0)) + square(GREEN, 1)
    assert [[found.name for found in net.detect(pixels, agnostic=on)] for on in (False, True)] == [
        ["green", "red"],
        ["green"],
    ]
    for classes, message in (("gren", "Did you mean green"), (3, "classes 0 to 2")):
        with pytest.raises(DarknetError, match=message):
            net.detect(pixels, classes=classes)


def test_a_pipe_that_claims_to_be_seekable_is_not_read_to_its_end(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, b"red.png\n"), os.close(writing)
    with type("OnWindows", (io.TextIOWrapper,), {"seekable": lambda _: True})(open(reading, "rb")) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert next(Paths([], silent=True).images) == "red.png"


def test_windows_gets_double_quotes_and_waits_for_its_ranks(monkeypatch):
    words = "train", r"C:\My Pets\net.cfg", r"a\b.data", "R&D"
    assert command_line(words, for_windows=True) == r'train "C:\My Pets\net.cfg" a\b.data "R&D"'
    monkeypatch.setattr(training, "_ON_WINDOWS", True), monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert "Microsoft MPI" in run_line("detector train {} -gpus 0,1", status=1).stderr
    monkeypatch.setattr(shutil, "which", lambda name, path: name), monkeypatch.setattr(os, "execv", pytest.fail)
    monkeypatch.setattr(subprocess, "call", lambda command: 7 * (command[:3] == ["mpiexec", "-n", "2"]))
    run_line("detector train {} -gpus 0,1", status=7)


def test_no_bar_is_logged_when_only_stdout_is_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    (report := training._Report(as_darknet=False)).started(training.Start(0, 9, 2, 4, True, 0.1, 0.9, 0, "cpu", 2, 0))
    report.ended()
    assert "0/9" not in capsys.readouterr().err
