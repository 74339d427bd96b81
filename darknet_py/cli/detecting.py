"""The detect command: Darknet's lines, pictures, JSON and label files."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from darknet_py import storage
from darknet_py.cli.inputs import Images, check_output, find_names, json_entries
from darknet_py.cli.options import Setup
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.images import write_image
from darknet_py.formats.labels import find_labels, label_places
from darknet_py.network import Network
from darknet_py.resources import shipped

NMS_THRESH = 0.45
PICTURE, FOLDER = Path("predictions.jpg"), Path("predictions")
_TYPE_CODES = {"region": 27, "yolo": 28, "Gaussian_yolo": 29}  # Darknet's


def head_lines(network: Network) -> list[str]:
    heads = (layer for layer in network.engine.layout.heads if layer.kind in _TYPE_CODES)
    return [f" Detection layer: {layer.index} - type = {_TYPE_CODES[layer.kind]} " for layer in heads]


def detect(
    setup: Setup, cfg: Path | None, weights: Path | None, images: Sequence[str], data: Path | None, names: Path | None,
    thresh: float, out: Path | None, pictures: Path | None, no_pictures: bool, ext_output: bool,
    save_labels: bool, overwrite_labels: bool, letter_box: bool,
) -> None:  # fmt: skip
    if cfg is None:
        remark("No network given: running the shipped Fashion-MNIST detector on the shipped picture.")
        cfg, sample = shipped("cfg") / "fashion-detector.cfg", shipped("data")
        weights, images, names = (
            sample / "fashion-detector.weights",
            [str(sample / "scene.png")],
            sample / "fashion.names",
        )
        save_labels = overwrite_labels = False
    if weights is None:
        raise click.UsageError("Missing argument 'WEIGHTS'. Give CFG WEIGHTS IMAGE...")
    setup.load(engine := setup.engine(cfg), weights)
    engine.layout.require_task("detect")
    source, inputs = find_names(weights, data, names, "detect"), Images(images, pictures or FOLDER)
    network = Network(engine, source.names)
    if source.names and len(source.names) != engine.layout.classes:
        remark(
            f"{source.names_file} has {len(source.names)} names, "
            f"but {cfg} has classes={engine.layout.classes}. Is it the right file?"
        )
    hidden = [5 + k for k, name in enumerate(source.names[: engine.layout.classes]) if name.startswith("dont_show")]
    check_output(out, [cfg, weights, data, names, *inputs.paths])
    gallery = None if no_pictures else _Gallery(network, pictures, inputs)
    with json_entries(out) as entries:
        for path, milliseconds, (pixels, rows) in inputs.results(
            lambda all_: network.boxes(all_, thresh, NMS_THRESH, letter_box)
        ):
            rows[:, hidden] = 0
            rows = rows[rows[:, 5:].any(1)]
            heading = [*head_lines(network), f"{path}: Predicted in {milliseconds:f} milli-seconds."]
            click.echo("\n".join([*heading, *_box_lines(network, rows, pixels.shape if ext_output else None)]))
            if out:
                entries.append({"frame_id": len(entries) + 1, "filename": path, "objects": _objects(network, rows)})
            if save_labels or overwrite_labels:
                inputs.failures += not _save_labels(path, rows, overwrite_labels)
            if gallery:
                gallery.add(Path(path), pixels, rows)
    if gallery:
        gallery.close()
    inputs.finish()


def _classes(row: np.ndarray) -> list[int]:
    """The best first, and then the others in their order."""
    best = int(row[5:].argmax())
    return [best, *(k for k in np.flatnonzero(row[5:]).tolist() if k != best)]


def _box_lines(network: Network, rows: np.ndarray, shape: tuple[int, ...] | None) -> Iterator[str]:
    for row in rows[np.argsort(rows[:, 0] - rows[:, 2] / 2, kind="stable")]:
        place = ""
        if shape:
            pixels = np.array([*(row[:2] - row[2:4] / 2), *row[2:4]]) * (shape[1::-1] * 2)
            rounded = (math.copysign(math.floor(abs(value) + 0.5), value) for value in pixels)
            place = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})".format(*rounded)
        yield from (f"{network.name_of(k)}: {100 * row[5 + k]:.0f}%{place}" for k in _classes(row))


def _objects(network: Network, rows: np.ndarray) -> list[dict[str, Any]]:
    return [
        {
            "class_id": found.class_id,
            "name": found.name,
            "relative_coordinates": {
                key: round(getattr(found, key), 6) for key in ("center_x", "center_y", "width", "height")
            },
            "confidence": round(found.confidence, 6),
        }
        for found in network.detections(rows)
        if found.confidence > 0.005
    ]


def _save_labels(image: str, rows: np.ndarray, overwrite: bool) -> bool:
    """Boxes are clipped to the image, so that the file can be trained on."""
    if (existing := find_labels(image)) and not overwrite:
        remark(f"Error: {existing} exists, and was kept. --overwrite-labels replaces it.")
        return False
    low, high = (np.clip(rows[:, :2] + side * rows[:, 2:4], 0, 1) for side in (-0.5, 0.5))
    boxes = zip(rows[:, 5:].argmax(1), np.hstack([(low + high) / 2, high - low]), strict=True)
    text = "".join("{} {:2.4f} {:2.4f} {:2.4f} {:2.4f}\n".format(label, *box) for label, box in boxes)
    path = Path(existing or next(label_places(image)))
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, [text.encode()])
    return True


class _Gallery:
    """Draws and writes pictures on another thread. Several images get a folder, and no two share a name in it."""

    def __init__(self, network: Network, place: Path | None, inputs: Images) -> None:
        self._network, self._place = network, place or (FOLDER if inputs.several else PICTURE)
        self._latest_too = inputs.interactive and not place  # where a script that feeds Darknet looks
        self._folder = inputs.several or self._place.is_dir() or not self._place.suffix
        self._painter, self._waiting, self._taken = ThreadPoolExecutor(1), deque[Future[None]](), set[str]()
        if not self._folder:
            check_output(self._place, inputs.paths)

    def add(self, image: Path, pixels: np.ndarray, rows: np.ndarray) -> None:
        path, copy = self._place / f"{image.stem}.jpg" if self._folder else self._place, 1
        while path.name.casefold() in self._taken:
            path = self._place / f"{image.stem}-{(copy := copy + 1)}.jpg"
        if self._folder and self._place.is_dir() and self._place.samefile(image.parent):
            raise DarknetError(
                f"{path} would be written among the images being read. Choose another place with --pictures."
            )
        self._taken.add(path.name.casefold())
        self._waiting.append(self._painter.submit(self._paint, path, pixels, rows))
        if len(self._waiting) > 4:
            self._waiting.popleft().result()

    def _paint(self, path: Path, pixels: np.ndarray, rows: np.ndarray) -> None:
        from darknet_py.drawing import draw_boxes

        boxes = [
            (
                _classes(row)[0],
                ", ".join(f"{self._network.name_of(k)} {100 * row[5 + k]:.0f}%" for k in _classes(row)[:3]),
                row[:4].tolist(),
            )
            for row in rows[np.argsort(-rows[:, 5:].max(1))]
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = draw_boxes(pixels, boxes)
        for place in (path, PICTURE) if self._latest_too else (path,):
            write_image(place, picture)

    def close(self) -> None:
        for future in self._waiting:
            future.result()
        if self._taken:
            remark(f"Drew the boxes in {self._place}{'/' * self._folder}")
