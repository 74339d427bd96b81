"""Darknet's lines about layers and boxes."""

import math
from collections.abc import Iterator, Sequence

from darknet_py.api.files import Detection, by_box
from darknet_py.api.network import Network

# Darknet numbers the kinds of layer in this order. It has no number for ours, which get -1.
_KINDS = """convolutional deconvolutional connected maxpool local_avgpool softmax detection dropout crop route cost lrn
avgpool local shortcut scale_channels sam activation rnn gru lstm conv_lstm history crnn batchnorm network xnor region
yolo Gaussian_yolo iseg reorg3d reorg upsample logistic l2norm empty blank contrastive implicit"""
_TYPE_CODES = {kind: code for code, kind in enumerate(_KINDS.split())}
_HEADS = ("region", "yolo", "Gaussian_yolo")


def head_lines(network: Network) -> list[str]:
    heads = ((index, kind) for index, kind in enumerate(network.layers) if kind in _HEADS)
    return [f" Detection layer: {index} - type = {_TYPE_CODES[kind]} " for index, kind in heads]


def layer_time_lines(network: Network, milliseconds: Sequence[float]) -> Iterator[str]:
    rows = [(took, f"{i} - type: {_TYPE_CODES.get(network.layers[i], -1)}") for i, took in enumerate(milliseconds)]
    yield from (f" fw-layer {layer} - {took:f} ms - avg_time {took:f} ms " for took, layer in rows)
    yield "\nSorted by time (forward):"
    for rank, (took, layer) in enumerate(sorted(rows, key=lambda row: -row[0])):
        yield f"{rank} - fw-sort-layer {layer} - avg_time {took:f} ms "


def _boxes(detections: Sequence[Detection], in_pixels: bool) -> Iterator[tuple[list[str], str]]:
    """From left to right: the scores of each box, and its place."""
    for classes in sorted(by_box(detections), key=lambda classes: classes[0].center_x - classes[0].width / 2):
        (x, y, w, h), (width, height), place = classes[0][3:], classes[0].image_size, ""
        if in_pixels:
            pixels = (x - w / 2) * width, (y - h / 2) * height, w * width, h * height
            rounded = (math.copysign(math.floor(abs(value) + 0.5), value) for value in pixels)
            place = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})".format(*rounded)
        yield [f"{found.name}: {100 * found.confidence:.0f}%" for found in classes], place


def image_lines(detections: Sequence[Detection], in_pixels: bool) -> list[str]:
    """A line for each class of each box."""
    return [score + place for scores, place in _boxes(detections, in_pixels) for score in scores]


def frame_lines(detections: Sequence[Detection], in_pixels: bool) -> list[str]:
    """In a video, a box's classes share a line."""
    return ["Objects:", "", *(f"{' , '.join(scores)} {place}" for scores, place in _boxes(detections, in_pixels))]
