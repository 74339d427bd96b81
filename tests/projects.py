"""Tiny projects on disk, in the working directory, for tests of the commands."""

from pathlib import Path

import cv2
import numpy as np
from helpers import write_cfg

from darknet_py import Network

NAMES = ["red", "green", "blue"]
NET = "[net] batch=8 subdivisions=2 width=32 height=32 channels=3 max_batches=4 hue=0.01 exposure=1.2 max_crop=40"
BODY = """[convolutional] filters=12 size=3 stride=2 pad=1 batch_normalize=1 activation=leaky [maxpool] size=2 stride=2
[convolutional] filters=16 size=3 pad=1 batch_normalize=1 activation=leaky [dropout] probability=0.05"""
CFGS = {
    "classifier": f"{NET} learning_rate=0.05 {BODY} [avgpool] [connected] output=3 activation=linear [softmax]",
    "detector": f"""{NET} learning_rate=0.01 mosaic=1 {BODY}
        [convolutional] filters=16 size=1 stride=1 pad=1 activation=linear
        [yolo] mask=0,1 anchors=10,10,15,12 num=2 classes=3 jitter=0.1""",
}


def make_project(kind, count=12):
    """Squares in the colour of their class, with net.cfg, net.data, list.txt, net.names and start.weights."""
    random, images = np.random.default_rng(0), []
    for index in range(count):
        label, (x, y), side = index % 3, random.integers(4, 20, 2), random.integers(12, 20)
        path = Path("pictures", NAMES[label] if kind == "classifier" else "", f"shot{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(60, size=(40, 48, 3), dtype=np.uint8)
        pixels[y : y + side, x : x + side, 2 - label] = 250
        cv2.imwrite(str(path), pixels)
        if kind == "detector":
            path.with_suffix(".txt").write_text(
                f"{label} {(x + side / 2) / 48} {(y + side / 2) / 40} {side / 48} {side / 40}\n"
            )
        images.append(path)
    Path("list.txt").write_text("".join(f"{image}\n" for image in images))
    Path("net.names").write_text("\n".join(NAMES) + "\n")
    Path("net.data").write_text("classes = 3\ntrain = list.txt\nvalid = list.txt\nnames = net.names\nbackup = backup\n")
    Network.load(write_cfg(Path("net.cfg"), CFGS[kind]), device="cpu").save("start.weights")
    return images


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))


def train_words(*more):
    return ["train", "net.cfg", *more, "--data", "net.data", "--device", "cpu"]
