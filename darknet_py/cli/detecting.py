"""The detect command: Darknet's lines, pictures, JSON and label files."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
import numpy as np

from darknet_py import storage
from darknet_py.cli.inputs import Images, JsonList, check_outputs, find_names
from darknet_py.cli.options import Setup
from darknet_py.cli.pictures import FOLDER, Gallery, Painter, scored_classes
from darknet_py.cli.video import VIDEO_SUFFIXES, Video, VideoWriter
from darknet_py.errors import remark
from darknet_py.formats.labels import boxes_text, find_labels, label_places
from darknet_py.network import Network
from darknet_py.resources import shipped
from darknet_py.signals import deferred_signals

NMS_THRESH = 0.45
_TYPE_CODES = {"region": 27, "yolo": 28, "Gaussian_yolo": 29}  # Darknet's


def head_lines(network: Network) -> list[str]:
    heads = (layer for layer in network.engine.layout.heads if layer.kind in _TYPE_CODES)
    return [f" Detection layer: {layer.index} - type = {_TYPE_CODES[layer.kind]} " for layer in heads]


def detect(
    setup: Setup, cfg: Path | None, weights: Path | None, images: Sequence[str], data: Path | None, names: Path | None,
    thresh: float, out: Path | None, pictures: Path | None, no_pictures: bool, ext_output: bool,
    save_labels: bool, overwrite_labels: bool, letter_box: bool,
    video: Path | None, camera: int | None, time_limit: int | None,
) -> None:  # fmt: skip
    if cfg is None:
        sample, on_sample = shipped("data"), camera is None
        remark(f"No network given: running the shipped Fashion-MNIST detector{' on the shipped picture' * on_sample}.")
        cfg = shipped("cfg") / "fashion-detector.cfg"
        weights = sample / "fashion-detector.weights"
        images, names = [str(sample / "scene.png")] * on_sample, sample / "fashion.names"
        save_labels = overwrite_labels = False
    if weights is None:
        raise click.UsageError("Missing argument 'WEIGHTS'. Give CFG WEIGHTS IMAGE...")
    demo = click.get_current_context().command.name == "demo"
    moving = demo or camera is not None or any(Path(image).suffix.lower() in VIDEO_SUFFIXES for image in images)
    if moving and (len(images) + (camera is not None) > 1 or save_labels or overwrite_labels):
        raise click.UsageError("Give one video or camera at a time, without images or --save-labels.")
    setup.load(engine := setup.engine(cfg), weights)
    engine.layout.require_task("detect")
    source, classes = find_names(weights, data, names, "detect"), engine.layout.classes
    network = Network(engine, source.names)
    hidden = [5 + k for k, name in enumerate(source.names[:classes]) if name.startswith("dont_show")]
    if source.names and len(source.names) != classes:
        remark(
            f"{source.names_file} has {len(source.names)} names, but {cfg} has classes={classes}. Is it the right file?"
        )

    def find(all_pixels: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for pixels, rows in network.boxes(all_pixels, thresh, NMS_THRESH, letter_box):
            rows[:, hidden] = 0
            yield pixels, rows[rows[:, 5:].any(1)]

    if moving:
        film = None if no_pictures else video or pictures or Path("predictions.mp4")
        out = out or Path("predictions.json")
        check_outputs((film, out), [cfg, weights, data, names, *images])
        _detect_in_video(network, find, Video(images[0] if images else camera or 0), film, out, time_limit)
        return
    inputs = Images(images, pictures or FOLDER)
    check_outputs([out], [cfg, weights, data, names, *inputs.paths])
    gallery = None if no_pictures else Gallery(pictures, inputs)
    with JsonList(out) as entries, Painter(network) as painter:
        for path, milliseconds, (pixels, rows) in inputs.results(find):
            heading = [*head_lines(network), f"{path}: Predicted in {milliseconds:f} milli-seconds."]
            click.echo("\n".join([*heading, *_box_lines(network, rows, pixels.shape if ext_output else None)]))
            if out:
                entries.append({"frame_id": entries.count + 1, "filename": path, "objects": _objects(network, rows)})
            if save_labels or overwrite_labels:
                inputs.failures += not _save_labels(path, rows, overwrite_labels)
            if gallery:
                painter.paint(pixels, rows, gallery.writer_for(Path(path)))
    if gallery:
        gallery.announce()
    inputs.finish()


def _detect_in_video(
    network: Network, find: Callable[[Iterable[np.ndarray]], Iterable[tuple[np.ndarray, np.ndarray]]],
    video: Video, film: Path | None, out: Path, time_limit: int | None,
) -> None:  # fmt: skip
    """Ctrl-C finishes the frames in hand and closes both files, since that is how a camera is stopped."""
    writer = film and VideoWriter(film, video.rate)
    deadline = time.monotonic() + (time_limit or math.inf)
    with deferred_signals() as signals, JsonList(out) as entries, writer or nullcontext(), Painter(network) as painter:
        for pixels, rows in find(video.frames(lambda: bool(signals) or time.monotonic() > deadline)):
            frame = {"frame_id": entries.count + 1, "filename": video.name}
            entries.append(
                frame | {"seconds": round(entries.count / video.rate, 3), "objects": _objects(network, rows)}
            )
            if writer:
                painter.paint(pixels, rows, writer.write)
    remark(f"Wrote {entries.count} frames to {f'{film} and ' if film else ''}{out}.")
    if signals and not video.is_camera:
        sys.exit(128 + signals[0])


def _box_lines(network: Network, rows: np.ndarray, shape: tuple[int, ...] | None) -> Iterator[str]:
    for row in rows[np.argsort(rows[:, 0] - rows[:, 2] / 2, kind="stable")]:
        place = ""
        if shape:
            pixels = np.array([*(row[:2] - row[2:4] / 2), *row[2:4]]) * (shape[1::-1] * 2)
            rounded = (math.copysign(math.floor(abs(value) + 0.5), value) for value in pixels)
            place = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})".format(*rounded)
        yield from (f"{network.name_of(k)}: {100 * row[5 + k]:.0f}%{place}" for k in scored_classes(row))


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
    text = boxes_text(np.column_stack([rows[:, 5:].argmax(1), (low + high) / 2, high - low]), decimals=4)
    path = Path(existing or next(label_places(image)))
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, [text.encode()])
    return True
