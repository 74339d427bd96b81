"""The functions of AlexeyAB's darknet.py, with its arguments and results: `from darknet_py import darknet`.

Memory is Python's, so the functions that free it do nothing.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_void_p, pointer  # noqa: F401 (scripts take these from here)
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from darknet_py.api.stepwise import Stepwise
from darknet_py.formats.data import DataFile, read_names
from darknet_py.support.errors import DarknetError
from darknet_py.tasks import resizing
from darknet_py.tasks.detect.suppression import suppress
from darknet_py.tasks.drawing import class_colour
from darknet_py.tasks.inference import Inferred, pixels_of

type _Name = str | bytes | os.PathLike[str]
type _Box = tuple[float, float, float, float]  # centre x, centre y, width, height
_device = "auto"


class IMAGE(ctypes.Structure):
    """Planes of floats from 0 to 1."""

    _fields_ = (("w", c_int), ("h", c_int), ("c", c_int), ("data", POINTER(c_float)))


class BOX(NamedTuple):
    x: float
    y: float
    w: float
    h: float


class DETECTION(NamedTuple):
    bbox: BOX
    classes: int
    prob: list[float]
    objectness: float


class DETNUMPAIR(NamedTuple):
    num: int
    dets: list[DETECTION]


class METADATA(NamedTuple):
    classes: int
    names: list[bytes]


class _Network(Stepwise):
    latest: Inferred | None = None  # from `predict_image`, for `get_network_boxes`


class _Output(Sequence[float]):
    """The last layer's values. Few callers want a detector's, so they are computed on first use."""

    def __init__(self, compute: Callable[[], list[float]]) -> None:
        self._values = functools.cache(compute)

    def __getitem__(self, index: Any) -> Any:
        return self._values()[index]

    def __len__(self) -> int:
        return len(self._values())


# Networks.


def set_gpu(index: int) -> None:
    """For the networks that are loaded next. Scripts ask for GPU 0 on machines without one too."""
    global _device
    _device = "cpu" if index < 0 else f"cuda:{index}" if index else "auto"


def load_net_custom(cfg: _Name, weights: _Name, clear: int = 0, batch: int = 1) -> _Network:
    """As in Darknet's bindings, the function that predicts chooses the fit, whatever the cfg says."""
    return _Network.load(os.fsdecode(cfg), os.fsdecode(weights), _device, overrides={"letter_box": 0})


def load_net(cfg: _Name, weights: _Name, clear: int = 0) -> _Network:
    return load_net_custom(cfg, weights)


def load_meta(data_file: _Name) -> METADATA:
    data = DataFile(Path(os.fsdecode(data_file)))
    if not (file := data.file("names", "labels")):
        raise data.fault("names", "missing. Add a line such as names = obj.names.")
    names = read_names(file, data.integer("classes", 0))
    return METADATA(len(names), [name.encode() for name in names])


def load_network(
    config_file: _Name, data_file: _Name, weights: _Name, batch_size: int = 1
) -> tuple[_Network, list[str], dict[str, tuple[int, int, int]]]:
    (network := load_net_custom(config_file, weights)).use_names_of(os.fsdecode(data_file))
    names = network.names or [str(number) for number in range(network.classes)]
    return network, names, class_colors(names)


def network_width(net: _Network) -> int:
    return net.size[0]


def network_height(net: _Network) -> int:
    return net.size[1]


def _free(*_: object) -> None:
    pass


free_image = free_detections = free_batch_detections = free_network_ptr = free_ptrs = _free

# Images.


def _planes(image: IMAGE, count: int = 1) -> np.ndarray:
    """A view: [image][channel][row][column]."""
    return np.ctypeslib.as_array(image.data, (count, image.c, image.h, image.w))


def _image_of(values: np.ndarray) -> IMAGE:
    """From [row][column][channel] floats."""
    image = make_image(values.shape[1], values.shape[0], values.shape[2])
    _planes(image)[0] = values.transpose(2, 0, 1)
    return image


def _pixels(planes: np.ndarray) -> np.ndarray:
    return np.atleast_3d(cv2.merge([cv2.convertScaleAbs(plane, alpha=255) for plane in planes]))


def make_image(w: int, h: int, c: int) -> IMAGE:
    return IMAGE(w, h, c, (c_float * (w * h * c))())


def copy_image_from_bytes(image: IMAGE, data: bytes | c_char_p) -> None:
    """From [row][column][channel] bytes."""
    count = image.w * image.h * image.c
    values = np.frombuffer(ctypes.string_at(data, count) if isinstance(data, c_char_p) else data, np.uint8)
    if len(values) < count:
        raise DarknetError(f"A {image.w}x{image.h}x{image.c} image needs {count} bytes, not {len(values)}. Resize it.")
    np.divide(values[:count].reshape(image.h, image.w, -1).transpose(2, 0, 1), np.float32(255), out=_planes(image)[0])


def load_image(filename: _Name, w: int = 0, h: int = 0) -> IMAGE:
    pixels = pixels_of(os.fsdecode(filename))
    return _image_of(resizing.stretch(pixels, *((w, h) if w and h else pixels.shape[1::-1])))


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    return _image_of(resizing.letterbox(_pixels(_planes(image)[0]), w, h))


def rgbgr_image(image: IMAGE) -> None:
    _planes(image)[0] = _planes(image)[0, ::-1].copy()


# Detecting, a step at a time.


def predict_image(network: _Network, image: IMAGE) -> Sequence[float]:
    pixels = _pixels(_planes(image)[0])
    if network.task == "detect":
        [network.latest] = network.infer([pixels])

    def last_output() -> list[float]:
        x = resizing.stretch(pixels_of(pixels, network.channels), *network.size)
        return [*network.forward(x.transpose(2, 0, 1)[None]).values()][-1].ravel().tolist()

    return _Output(last_output)


def predict_image_letterbox(network: _Network, image: IMAGE) -> Sequence[float]:
    return predict_image(network, letterbox_image(image, *network.size))


def _detections(
    network: _Network, inferred: Inferred, size: tuple[int, int], thresh: float, relative: int, letter: int
) -> list[DETECTION]:
    rows = network.candidates(inferred, thresh)
    if letter:
        resizing.undo_letterbox(rows, size, network.size)
    if not relative:
        rows[:, :4] *= size * 2
    return [DETECTION(BOX(*row[:4]), network.classes, row[5:], row[4]) for row in rows.tolist()]


def get_network_boxes(
    network: _Network,
    w: int,
    h: int,
    thresh: float,
    hier_thresh: float,
    class_map: object,
    relative: int,
    pnum: Any,
    letter: int = 0,
) -> list[DETECTION]:
    """Of the latest `predict_image`. Their count goes to the pointer `pnum`."""
    if network.latest is None:
        raise DarknetError("get_network_boxes needs a detector, on which predict_image has been called.")
    detections = _detections(network, network.latest, (w, h), thresh, relative, letter)
    if pnum is not None:
        ctypes.cast(pnum, POINTER(c_int))[0] = len(detections)
    return detections


def network_predict_batch(
    network: _Network,
    images: IMAGE,
    batch_size: int,
    w: int,
    h: int,
    thresh: float,
    hier_thresh: float,
    class_map: object,
    relative: int,
    letter: int,
) -> list[DETNUMPAIR]:
    """`images` has the size of one image, and the data of all."""
    results = network.infer(list(map(_pixels, _planes(images, batch_size))))
    found = (_detections(network, inferred, (w, h), thresh, relative, letter) for inferred in results)
    return [DETNUMPAIR(len(detections), detections) for detections in found]


def do_nms_sort(detections: Sequence[DETECTION], num: int, classes: int, thresh: float) -> None:
    """Zeroes each score that a better box of its class overlaps."""
    if own := detections[:num]:
        rows = np.array([(*found.bbox, found.objectness, *found.prob[:classes]) for found in own], np.float32)
        suppress(rows, thresh)
        for found, scores in zip(own, rows[:, 5:].tolist(), strict=True):
            found.prob[:classes] = scores


def do_nms_obj(detections: Sequence[DETECTION], num: int, classes: int, thresh: float) -> None:
    """Zeroes all the scores of a box that one with more objectness overlaps."""
    as_one_class = [found._replace(prob=[found.objectness]) for found in detections[:num]]
    do_nms_sort(as_one_class, num, 1, thresh)
    for found, verdict in zip(detections, as_one_class, strict=False):
        if not verdict.prob[0]:
            found.prob[:] = [0.0] * len(found.prob)


def remove_negatives(
    detections: Sequence[DETECTION], class_names: Sequence[str], num: int
) -> list[tuple[str, float, _Box]]:
    scored = (
        (name, score, found.bbox)
        for found in detections[:num]
        for name, score in zip(class_names, found.prob, strict=False)
    )
    return [(name, score, (box.x, box.y, box.w, box.h)) for name, score, box in scored if score > 0]


def decode_detection(detections: Iterable[tuple[str, float, _Box]]) -> list[tuple[str, str, _Box]]:
    """Scores become percentages, as text."""
    return [(str(name), str(round(100 * score, 2)), box) for name, score, box in detections]


def detect_image(
    network: _Network,
    class_names: Sequence[str],
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[tuple[str, str, _Box]]:
    """(name, percentage, box in the image's pixels) in the order of the percentages' text, as in Darknet."""
    [inferred] = network.infer([_pixels(_planes(image)[0])])
    found = _detections(network, inferred, inferred.size, thresh, relative=0, letter=0)
    if nms:
        do_nms_sort(found, len(found), len(class_names), nms)
    return sorted(decode_detection(remove_negatives(found, class_names, len(found))), key=lambda item: item[1])


# Showing results.


def bbox2points(bbox: _Box) -> tuple[int, int, int, int]:
    """Left, top, right and bottom."""
    x, y, w, h = map(float, bbox)
    return round(x - w / 2), round(y - h / 2), round(x + w / 2), round(y + h / 2)


def class_colors(names: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    """Darknet's are random. These are the same in every run."""
    return {name: class_colour(number) for number, name in enumerate(names)}


def print_detections(detections: Iterable[tuple[str, str, _Box]], coordinates: bool = False) -> None:
    """As in Darknet, what it calls left_x and top_y are the centre."""
    place = "    (left_x: {:.0f}   top_y:  {:.0f}   width:   {:.0f}   height:  {:.0f})" * bool(coordinates)
    print("\n".join(["\nObjects:", *(f"{name}: {percent}%{place.format(*box)}" for name, percent, box in detections)]))


def draw_boxes(
    detections: Iterable[tuple[str, str, _Box]], image: np.ndarray, colors: Mapping[str, Sequence[int]]
) -> np.ndarray:
    """On the array itself, which is returned."""
    for name, percent, box in detections:
        corners, caption = np.clip(bbox2points(box), -(1 << 20), 1 << 20).tolist(), f"{name} [{float(percent):.2f}]"
        cv2.rectangle(image, corners[:2], corners[2:], colors[name])
        cv2.putText(image, caption, (corners[0], corners[1] - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colors[name], 2)
    return image
