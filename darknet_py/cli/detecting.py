"""The detect command, and Darknet's lines about boxes."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from darknet_py.api.files import Detection, by_box, is_video
from darknet_py.api.network import Network
from darknet_py.cli.loading import STDOUT, Paths, load_with_names
from darknet_py.cli.options import Common
from darknet_py.support.errors import remark
from darknet_py.support.resources import shipped
from darknet_py.support.signals import deferred_signals

_TYPE_CODES = {"region": 27, "yolo": 28, "Gaussian_yolo": 29}  # Darknet's


@dataclass(frozen=True)
class Arguments:
    cfg: Path | None
    weights: Path | None
    images: Sequence[str]
    data: Path | None
    names: Path | None
    thresh: float
    out: Path | None
    pictures: Path | None
    no_pictures: bool
    ext_output: bool
    save_labels: bool
    overwrite_labels: bool
    video: Path | None
    camera: int | None
    time_limit: int | None


def head_lines(network: Network) -> list[str]:
    heads = ((index, kind) for index, kind in enumerate(network.layers) if kind in _TYPE_CODES)
    return [f" Detection layer: {index} - type = {_TYPE_CODES[kind]} " for index, kind in heads]


def _box_lines(detections: Sequence[Detection], in_pixels: bool) -> Iterator[str]:
    for classes in sorted(by_box(detections), key=lambda classes: classes[0].center_x - classes[0].width / 2):
        (x, y, w, h), (width, height), place = classes[0][3:], classes[0].image_size, ""
        if in_pixels:
            pixels = (x - w / 2) * width, (y - h / 2) * height, w * width, h * height
            rounded = (math.copysign(math.floor(abs(value) + 0.5), value) for value in pixels)
            place = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})".format(*rounded)
        yield from (f"{found.name}: {100 * found.confidence:.0f}%{place}" for found in classes)


def _with_shipped_detector(common: Common, a: Arguments) -> Arguments:
    common.refuse("needs images of your own.", save_labels=a.save_labels, overwrite_labels=a.overwrite_labels)
    sample, on_sample = shipped("data"), a.camera is None
    remark(f"No network given: running the shipped Fashion-MNIST detector{' on the shipped picture' * on_sample}.")
    return replace(
        a,
        cfg=shipped("cfg") / "fashion-detector.cfg",
        weights=sample / "fashion-detector.weights",
        images=[str(sample / "scene.png")] * on_sample,
        names=a.names or (None if a.data else sample / "fashion.names"),
    )


def detect(common: Common, a: Arguments) -> None:
    a = a if a.cfg else _with_shipped_detector(common, a)
    if a.cfg is None or a.weights is None:
        raise click.UsageError("Missing argument 'WEIGHTS'. Give CFG WEIGHTS IMAGE...")
    moving = click.get_current_context().command.name == "demo" or a.camera is not None or any(map(is_video, a.images))
    if moving and (len(a.images) + (a.camera is not None) > 1 or a.save_labels or a.overwrite_labels):
        raise click.UsageError("Give one video or camera at a time, without images or --save-labels.")
    if sum(map(bool, (a.no_pictures, a.pictures, moving and a.video))) > 1:
        raise click.UsageError("Give only one of --pictures, --video and --no-pictures.")
    if not moving:
        common.refuse("is for a video or a camera.", video=a.video, time_limit=a.time_limit)
    if a.out == STDOUT:
        common.refuse("prints lines, and --out - prints JSON alone.", ext_output=a.ext_output)
    network = load_with_names(common, a.cfg, a.weights, a.names, a.data)
    (_detect_in_video if moving else _detect_in_images)(network, a)


def _detect_in_images(network: Network, a: Arguments) -> None:
    paths, heads = Paths(a.images, silent=a.out == STDOUT), head_lines(network)
    results = network.detect_files(
        paths.images,
        thresh=a.thresh,
        out=a.out,
        pictures=a.pictures or not a.no_pictures,
        save_labels=a.save_labels,
        overwrite_labels=a.overwrite_labels,
    )
    for result in paths.to_print(results):
        heading = f"{result.path}: Predicted in {result.milliseconds:f} milli-seconds."
        click.echo("\n".join([*heads, heading, *_box_lines(result.results, a.ext_output)]))


def _detect_in_video(network: Network, a: Arguments) -> None:
    """Ctrl-C finishes the frames in hand and closes both files, since that is how a camera is stopped."""
    deadline = time.monotonic() + (a.time_limit or math.inf)
    with deferred_signals() as signals:
        for frame in network.detect_video(
            a.images[0] if a.images else a.camera or 0,
            thresh=a.thresh,
            out=a.out or True,
            annotated=a.video or a.pictures or not a.no_pictures,
            stop=lambda: bool(signals) or time.monotonic() > deadline,
        ):
            if a.ext_output and a.out != STDOUT:
                click.echo("\n".join(["Objects:", "", *_box_lines(frame.detections, True), ""]))
    if signals and a.images:
        sys.exit(128 + signals[0])
