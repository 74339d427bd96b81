"""The commands and the Python API, as a user meets them."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import run_cli, write_cfg
from projects import NAMES, edit, make_project, train_words

from darknet_py import DarknetError, Network
from darknet_py.formats.flo import read_flo, write_flo
from darknet_py.formats.images import read_image

pytestmark = pytest.mark.usefixtures("here")
PROGRAM = [sys.executable, "-m", "darknet_py"]
MODEL, NUMBER = ["net.cfg", "final.weights"], r"-?\d+\.\d{6}"


def test_help_needs_no_heavy_import():
    script = "import sys, darknet_py.cli.main; print({'numpy', 'cv2', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_sample_is_announced_learned_and_kept_apart():
    result = run_cli(
        "train", "cfg/fashion.cfg", "--batch", 32, "--max-batches", 150, "--set", "burn_in=10", "--seed", 1
    )
    assert "embedded sample" in result.stderr and os.listdir("backup") == ["embedded-sample"]
    model = "cfg/fashion.cfg", "backup/embedded-sample/fashion_final.weights"
    assert float(re.match(r"499: top 1: ([\d.]+), top 5", run_cli("test", *model).stdout)[1]) > 0.6


def test_jnet19_takes_a_step_with_its_cfg_unchanged():
    result = run_cli("train", "cfg/jnet19.cfg", "--batch", 2, "--max-batches", 1)
    assert "1000 outputs" in result.stderr
    assert float(re.search(r"1, 0.001: ([\d.]+),", result.stdout)[1]) == pytest.approx(1, abs=0.01)


def test_a_pipe_gets_darknets_lines():
    make_project("classifier")
    lines = run_cli("classifier", "train", "net.data", "net.cfg", "-dont_show", "-topk").stdout.splitlines()
    assert lines[0] == "Learning Rate: 0.05, Momentum: 0.9, Decay: 0.0001"
    assert re.fullmatch(f"Loaded: {NUMBER} seconds", lines[1])
    assert re.fullmatch(
        rf"1, 0.667: ({NUMBER}), \1 avg, 0.050000 rate, {NUMBER} seconds, 8 images, -1.000000 hours left", lines[2]
    )
    assert {path.name for path in Path("backup").glob("*.weights")} == {"net_best.weights", "net_final.weights"}


def test_a_detectors_lines():
    make_project("detector")
    result = run_cli("-i", 0, "detector", "train", "net.data", "net.cfg", "-map", "start.weights")
    assert re.search(
        rf"\n\n 4: {NUMBER}, {NUMBER} avg loss, 0.010000 rate, {NUMBER} seconds, 32 images, {NUMBER} hours left\n",
        result.stdout,
    )
    assert re.search(rf"^ mean_average_precision \(mAP@0.50\) = {NUMBER} $", result.stdout, re.M)
    assert result.stderr.count("v3 (mse loss, Normalizer: (iou: 0.75, obj: 1.00, cls: 1.00) Region 5 Avg (IOU: ") == 8
    assert "Total BFLOPS 0.000 " in result.stderr


def test_a_terminal_gets_a_bar():
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    make_project("classifier")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    subprocess.run([*PROGRAM, *train_words()], stdout=theirs, stderr=theirs, check=True)
    screen = os.read(ours, 1 << 16).decode()
    assert re.search(r"4/4, loss [\d.]+, rate 0.05, [\d.]+ images/s, 00:00 left", screen) and "Loaded:" not in screen


def test_classify_test_and_the_api_agree(trained):
    trained("classifier")
    run_cli("classify", *MODEL, "pictures", "--data", "net.data", "--out", "out/result.json")
    entries, network = json.loads(Path("out/result.json").read_text()), Network.load(*MODEL, names="net.names")
    assert len(entries) == 24 and all(e["classes"][0]["name"] == Path(e["filename"]).parent.name for e in entries)
    for image in (entries[0]["filename"], read_image(Path(entries[0]["filename"]))):
        assert network.classify(image)[0].probability == pytest.approx(
            entries[0]["classes"][0]["probability"], abs=1e-5
        )
    assert run_cli("test", *MODEL, "--data", "net.data").stdout == "23: top 1: 1.000000, top 3: 1.000000\n"
    assert (
        run_cli("classifier", "valid", "net.data", *MODEL).stdout.splitlines()[5]
        == "5: top 1: 1.000000, top 1: 1.000000"
    )
    lines = run_cli("classifier", "predict", "net.data", *MODEL, "pictures/blue/shot2.png", "-t", 2).stdout
    assert re.fullmatch(
        rf"pictures/blue/shot2.png: Predicted in {NUMBER} milli-seconds.\nblue: {NUMBER}\n\w+: {NUMBER}\n", lines
    )


def test_class_folders_keep_their_numbers_when_one_is_absent():
    make_project("classifier")
    run_cli("train", "net.cfg", "--data", "pictures", "--max-batches", 100, "--seed", 1)
    shutil.rmtree("pictures/blue")
    assert "top 1: 1.000000" in run_cli("test", "net.cfg", "backup/net_final.weights", "--data", "pictures").stdout
    assert (
        "\nred: "
        in run_cli("classify", "net.cfg", "backup/net_final.weights", "pictures/red/shot0.png", "-t", 1).stdout
    )


def test_names_stay_with_the_weights_that_learned_them():
    make_project("classifier")
    for data in ("pictures", "net.data"):  # in sorted order, and not
        run_cli("train", "net.cfg", "--data", data, "--max-batches", 100, "--seed", 1)
    for weights in ("backup/net_final.weights", "backup/earlier-1/net_final.weights"):
        assert "\nred: " in run_cli("classify", "net.cfg", weights, "pictures/red/shot0.png", "-t", 1).stdout


def test_outputs_never_replace_inputs_or_links(trained):
    trained("detector")
    for name in ("final.weights", "pictures/shot0.png"):
        assert "would be lost" in run_cli("detect", *MODEL, "pictures/shot0.png", "--out", name, status=1).stderr
    Path("link.json").symlink_to("target.json")
    for _ in range(2):  # the second time, predictions/ is inside the folder
        run_cli("detect", *MODEL, ".", "--out", "link.json")
    assert Path("link.json").is_symlink() and len(json.loads(Path("target.json").read_text())) == 24


def test_darknets_stray_flags_pass_and_unknown_ones_are_named(trained):
    trained("detector")
    run_cli("detector", "valid", "net.data", *MODEL, "-letter_box", "-thresh", 0.1, "-dont_show")
    assert "-ext_otput" in run_cli("detector", "map", "net.data", *MODEL, "-ext_otput").stderr
    assert "-ext_otput" in run_cli("test", *MODEL, "-ext_otput", status=2).stderr


def test_detect_finds_the_square_and_reports_it_every_way(trained):
    trained("detector")
    result = run_cli("detector", "test", "net.data", *MODEL, "pictures/shot1.png", "-ext_output", "-out", "result.json")
    truth, ((best, *_),) = (
        np.loadtxt("pictures/shot1.txt"),
        (e["objects"] for e in json.loads(Path("result.json").read_text())),
    )
    assert best["name"] == "green" and list(best["relative_coordinates"].values()) == pytest.approx(truth[1:], abs=0.08)
    assert result.stdout.startswith(" Detection layer: 5 - type = 28 \npictures/shot1.png: Predicted in ")
    assert re.search(
        r"^green: \d+%\t\(left_x: [ \d-]{4}   top_y: [ \d-]{4}   width: [ \d]{4}   height: [ \d]{4}\)$",
        result.stdout,
        re.M,
    )
    assert cv2.imread("predictions.jpg").shape == (40, 48, 3)
    found = Network.load(*MODEL, names=NAMES).detect("pictures/shot1.png")[0]
    assert (found.name, found.confidence) == ("green", pytest.approx(best["confidence"], abs=1e-5))
    report = run_cli("detector", "map", "net.data", *MODEL).stdout
    assert float(re.search(r"\(mAP@0.50\) = ([\d.]+), or", report)[1]) > 0.9


def test_several_images_get_a_folder_and_a_bad_one_loses_nothing(trained):
    trained("detector")
    Path("more").mkdir()
    shutil.copy("pictures/shot2.png", "more/shot1.png")
    Path("more/broken.jpg").write_bytes(b"\xff\xd8 not really")
    result = run_cli("detect", *MODEL, "pictures/shot1.png", "more", "--out", "result.json", status=1)
    assert "broken.jpg" in result.stderr and sorted(os.listdir("predictions")) == ["shot1-2.jpg", "shot1.jpg"]
    assert [entry["objects"][0]["class_id"] for entry in json.loads(Path("result.json").read_text())] == [1, 2]
    assert "among the images" in run_cli("detect", *MODEL, "pictures", "--pictures", "pictures", status=1).stderr


def test_paths_on_stdin(trained):
    trained("detector")
    command = [*PROGRAM, "detector", "test", "net.data", *MODEL, "-dont_show"]
    with Path("list.txt").open() as listed:
        output = subprocess.check_output(command, stdin=listed, text=True)
    assert (output.count("Enter Image Path:  Detection layer"), output[-18:]) == (24, "Enter Image Path: ")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("pictures/shot0.png", file=process.stdin, flush=True)  # answered while the pipe is still open
        assert [process.stdout.readline() for _ in range(3)][2].startswith("red: ")
    piped = subprocess.check_output(command, input="pictures/shot1.png\r\n".encode("utf-16"))
    assert b"green: " in piped and Path("predictions.jpg").exists()


def test_labels_are_not_overwritten_unasked(trained):
    trained("detector")
    label, command = Path("pictures/shot1.txt"), ["detect", *MODEL, "pictures/shot1.png", "-thresh", 0.5]
    before = label.read_text()
    assert "--overwrite-labels" in run_cli(*command, "-save_labels", status=1).stderr and label.read_text() == before
    run_cli(*command, "--overwrite-labels")
    assert re.fullmatch(r"(1( 0\.\d{4}){4}\n)+", written := label.read_text())
    label.unlink()
    run_cli(*command, "-save_labels")
    assert label.read_text() == written


def test_detector_valid_writes_voc_and_coco_results(trained):
    trained("detector")
    run_cli("detector", "valid", "net.data", *MODEL)
    rows = [line.split() for line in Path("results/comp4_det_test_green.txt").read_text().splitlines()]
    best, (_, x, y, w, h) = (
        max((row for row in rows if row[0] == "shot1"), key=lambda row: row[1]),
        np.loadtxt("pictures/shot1.txt"),
    )
    assert np.float32(best[2:]) == pytest.approx(
        np.array([x - w / 2, y - h / 2, x + w / 2, y + h / 2]) * (48, 40, 48, 40) + 1, abs=4
    )
    edit("net.data", "backup =", "eval = coco\nbackup =")
    run_cli("detector", "valid", "net.data", *MODEL)
    entry = max(
        (e for e in json.loads(Path("results/coco_results.json").read_text()) if e["image_id"] == 1),
        key=lambda e: e["score"],
    )
    assert entry["category_id"] == 2 and entry["bbox"][0] == pytest.approx(float(best[2]) - 1, abs=1e-4)


def test_calc_anchors():
    for index, image in enumerate(make_project("detector")):
        image.with_suffix(".txt").write_text(
            f"0 0.5 0.5 {0.5 + index % 2 / 50} 0.4\n1 0.5 0.5 0.1 {0.2 + index % 2 / 50}\n"
        )
    output = run_cli(
        "detector", "calc_anchors", "net.data", "-num_of_clusters", 2, "-width", 100, "-height", 200
    ).stdout
    assert "anchors =  10, 42,  51, 80" in output and Path("anchors.txt").read_text() == " 10, 42,  51, 80"
    assert Path("counters_per_class.txt").read_text() == "counters_per_class = 12, 12, 0"


def test_partial_makes_a_backbone_and_a_fresh_head_starts_low(trained):
    trained("detector")
    run_cli("partial", *MODEL, "cut.weights", 3)
    cut, whole = Path("cut.weights").read_bytes(), Path("final.weights").read_bytes()
    assert cut[12:20] == bytes(8) and cut[20:] == whole[20 : -4 * 17 * 16]
    assert "Loaded 4 of 6 layers" in run_cli(*train_words("cut.weights"), "--set", "learning_rate=0").stderr
    biases = np.fromfile("backup/net_final.weights", "<f4", 16, offset=len(cut)).reshape(2, 8)
    assert (biases[:, 4] < -4).all() and not np.delete(biases, 4, 1).any()
    assert "only the first 4 layers" in run_cli("detect", "net.cfg", "cut.weights", "pictures", status=1).stderr
    run_cli("partial", *MODEL, "final.weights", 3, status=1)


def test_the_shipped_detector_finds_the_shipped_scene():
    from darknet_py.datasets.sample import scene_examples

    result = run_cli("detect", "--out", "result.json", "--thresh", 0.5)
    found, truth = (
        json.loads(Path("result.json").read_text())[0]["objects"],
        scene_examples("valid", 3).truth[1],
    )
    boxes = np.array([list(box["relative_coordinates"].values()) for box in found])
    assert "shipped" in result.stderr and np.abs(boxes[:, None] - truth[:, 1:]).max(2).min(0).max() < 0.03


@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_show_images(kind):
    make_project(kind)
    run_cli(*train_words("--show-images"))
    assert len(os.listdir("augmented")) == 8 and not Path("backup").exists()


def test_optical_flow_is_trained_tested_and_written():
    random, lines = np.random.default_rng(0), []
    for index in range(32):
        first, shift = (
            cv2.GaussianBlur(random.integers(256, size=(16, 24, 3), dtype=np.uint8), (3, 3), 0),
            1 - 2 * (index % 2),
        )
        cv2.imwrite(f"a {index}.png", first), cv2.imwrite(f"b{index}.png", np.roll(first, shift, 1))
        write_flo(Path(f"{index}.flo"), np.broadcast_to(np.float32([shift, 0]), (16, 24, 2)))
        lines.append(f'"a {index}.png" b{index}.png {index}.flo\n')
    Path("pairs.txt").write_text("".join(lines)), Path("net.data").write_text("train=pairs.txt\nvalid=pairs.txt\n")
    block = "[convolutional] filters=24 size=3 pad=1 batch_normalize=1 activation=leaky"
    text = (
        "[net] batch=8 width=24 height=16 channels=6 adam=1 learning_rate=0.01 policy=poly power=1 "
        f"max_batches=300 {block} {block} stride=2"
    )
    write_cfg(
        Path("net.cfg"),
        text + " [convolutional] filters=2 size=3 pad=1 activation=linear [median] [flow_loss] flow_scale=1",
    )
    run_cli(*train_words(), "--seed", 1)
    report = run_cli("test", "net.cfg", "backup/net_final.weights", "--data", "net.data").stdout
    assert (
        float(re.match(r"end-point error: ([\d.]+) pixels over 32 pairs \(a flow of zero gives 1.000000\)", report)[1])
        < 0.5
    )
    run_cli("flow", "net.cfg", "backup/net_final.weights", "a 1.png", "b1.png")
    assert np.median(read_flo(Path("flow.flo")), (0, 1)) == pytest.approx([-1, 0], abs=0.3)
    np.testing.assert_array_equal(cv2.readOpticalFlow("flow.flo"), read_flo(Path("flow.flo")))
    red, green, blue = np.median(read_image(Path("flow.flo.png")), (0, 1))
    assert red < min(green, blue) - 80  # leftwards is cyan
    run_cli("flow", "net.cfg", "backup/net_final.weights", "a 1.png", "b1.png", "--picture", "b1.png", status=1)


def test_check_prints_the_table_without_allocating():
    output = run_cli("check", "cfg/jnet19.cfg").stdout
    assert re.search(r"0 conv +32 +3 x 3/ 1 +224 x 224 x   3 -> 224 x 224 x  32 0.087 BF", output)
    assert "Total BFLOPS 5.582" in output and "Parameters: 20,856,776" in output
    assert re.search(r"Training memory: \d.\d\d GB with 128 images", output)


def test_networks_work_side_by_side_from_several_threads(trained):
    trained("detector")
    networks, inputs = (
        [Network.load(*MODEL), Network.load("net.cfg")],
        np.random.default_rng(0).random((40, 2, 3, 64, 32), np.float32),
    )

    def run(index):
        return networks[index % 2].forward(inputs[index][: 1 + index % 3 // 2], layers=[2])[2]

    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, list(pool.map(run, range(40))), map(run, range(40))))


def test_the_api_refuses_what_it_would_misread():
    network = Network.load("cfg/fashion.cfg", device="cpu")
    for call in (
        lambda: network.forward(np.zeros((1, 28, 28, 1), np.float32)),
        lambda: network.forward(np.zeros((1, 1, 28, 28), np.uint8)),
        lambda: network.forward(np.zeros((1, 1, 28, 28)), layers=[99]),
        lambda: network.classify(np.zeros((28, 28, 3))),
        lambda: network.detect(np.zeros((28, 28, 3), np.uint8)),
    ):
        with pytest.raises(DarknetError):
            call()
