"""`from darknet_py import darknet`, used as scripts use AlexeyAB's darknet.py."""

import ctypes
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT
from squares import BLUE, MODEL, RED, make_squares, save, square

from darknet_py import DarknetError, Network, darknet

BOTH = square((140, 0, 0)) + square(BLUE, 3, 2)
RED_PERCENT = str(round(100 / (1 + np.exp(12 - 24 * 140 / 255)) ** 2, 2))


@pytest.fixture(autouse=True)
def loaded(here):
    make_squares()
    return darknet.load_network("net.cfg", "obj.data", "net.weights", batch_size=1)


def image_of(pixels):
    darknet.copy_image_from_bytes(image := darknet.make_image(*pixels.shape[1::-1], 3), pixels.tobytes())
    return image


def test_detect_image_and_what_shows_its_results(loaded, capsys):
    network, names, colours = loaded
    found = darknet.detect_image(network, names, image_of(BOTH))
    assert found == [("blue", "100.0", (56, 40, 16, 16)), ("red", RED_PERCENT, (8, 8, 16, 16))]  # in the order of text
    darknet.print_detections(found[:1], coordinates=True)
    assert (
        capsys.readouterr().out == "\nObjects:\nblue: 100.0%    (left_x: 56   top_y:  40   width:   16   height:  16)\n"
    )
    assert darknet.draw_boxes(found, canvas := np.zeros_like(BOTH), colours) is canvas
    assert darknet.bbox2points(found[0][2]) == (48, 32, 64, 48) and tuple(canvas[48, 56]) == colours["blue"]
    with pytest.raises(DarknetError, match="needs 12288 bytes"):
        darknet.copy_image_from_bytes(image_of(BOTH), bytes(100))


def test_the_manuals_script_gives_the_pixels_of_the_file(capsys):
    save("dog.jpg", cv2.resize(square(BLUE, 3, 2), (256, 128), interpolation=cv2.INTER_NEAREST))
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/scripts.md").read_text(), re.S)[1], {})
    assert "blue: 100.0%    (left_x: 224   top_y:  80   width:   64   height:  32)" in capsys.readouterr().out


def test_the_steps_with_a_letterbox_and_suppression():
    make_squares(log_width=np.log(4))  # neighbours then have an IoU of 0.6
    network, meta = darknet.load_net_custom(*map(str.encode, MODEL), 0, 1), darknet.load_meta(b"obj.data")
    wide = square(RED, 1, size=(64, 32)) + square((200, 0, 0), 2, size=(64, 32))
    darknet.predict_image_letterbox(network, image_of(wide))
    for suppress in (darknet.do_nms_sort, darknet.do_nms_obj):
        count = darknet.pointer(darknet.c_int(0))
        found = darknet.get_network_boxes(network, 640, 320, 0.6, 0.5, None, 0, count, 1)
        suppress(found, count[0], meta.classes, 0.45)
        [(name, _, box)] = darknet.remove_negatives(found, meta.names, count[0])
        assert (count[0], name, box) == (2, b"red", pytest.approx((240, 80, 640, 160)))


def test_a_batch_in_the_callers_own_memory(loaded):
    planes = np.ascontiguousarray(np.stack([square(RED), square(BLUE, 3, 2)]).transpose(0, 3, 1, 2) / 255, np.float32)
    images = darknet.IMAGE(64, 64, 3, planes.ctypes.data_as(ctypes.POINTER(ctypes.c_float)))
    batch = darknet.network_predict_batch(loaded[0], images, 2, 128, 128, 0.5, 0.5, None, 0, 0)
    assert [(own.num, own.dets[0].bbox.x, np.argmax(own.dets[0].prob)) for own in batch] == [(1, 16, 0), (1, 112, 2)]


def test_a_classifiers_scores():
    Path("a.cfg").write_text("[net]\nwidth=64\nheight=64\nchannels=3\n[avgpool]\n[softmax]\n")
    Network.load("a.cfg").save("a.weights")
    darknet.rgbgr_image(image := darknet.load_image(b"red.png", 0, 0))
    powers = np.exp([0, 0, 1 / 16])
    assert list(darknet.predict_image(darknet.load_net("a.cfg", "a.weights", 0), image)) == pytest.approx(
        powers / powers.sum()
    )
