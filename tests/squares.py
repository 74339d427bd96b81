"""A detector that needs no training: it gives a box for each 16x16 cell that holds pure red, green or blue."""

import struct
from pathlib import Path

import cv2
import numpy as np
from helpers import write_cfg

NET = """[net] batch=2 width=64 height=64 channels=3 max_batches=2 learning_rate=0.0001
[maxpool] size=16 stride=16 padding=0 [convolutional] filters=8 size=1 activation=linear
[yolo] mask=0 anchors=16,16 num=1 classes=3"""
MODEL = "net.cfg", "net.weights"
FILES = "obj.data", *MODEL
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def square(colour, column=0, row=0, size=(64, 64)):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[16 * row :, 16 * column :][:16, :16] = colour
    return pixels


def save(name, pixels):
    assert cv2.imwrite(name, pixels[..., ::-1])


def make_squares(log_width=0.0):
    """Also red.png and blue.png with their labels, and obj.data."""
    write_cfg(Path("net.cfg"), NET)
    values = [0, 0, log_width, 0, *[-12] * 4, *[0] * 12, 24, 24, 24, *(24 * np.eye(3)).ravel()]
    Path("net.weights").write_bytes(struct.pack("<3iQ", 0, 2, 5, 0) + np.float32(values).tobytes())
    save("red.png", square(RED)), save("blue.png", square(BLUE, 3, 2))
    texts = {
        "obj.names": "red\ngreen\nblue\n",
        "obj.data": "classes=3\nnames=obj.names\ntrain=list.txt\nvalid=list.txt\nbackup=backup\n",
        "list.txt": "red.png\nblue.png\n",
        "red.txt": "0 0.125 0.125 0.25 0.25\n",
        "blue.txt": "2 0.875 0.625 0.25 0.25\n",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
