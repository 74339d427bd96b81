"""The detect command."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from darknet_py.api.files import is_video
from darknet_py.api.network import Filters, Network
from darknet_py.cli.box_lines import head_lines, image_lines, layer_time_lines
from darknet_py.cli.loading import STDOUT, Paths, load_with_names, weights_and_rest
from darknet_py.cli.options import Common
from darknet_py.cli.watching import detect_in_video
from darknet_py.support.errors import remark
from darknet_py.support.resources import shipped

_FOR_VIDEO = ("video", "time_limit", "json_lines", "prefix", "no_boxes", "json_port", "mjpeg_port", "benchmark")
_OUTPUTS = ("out", "json_lines", "video", "pictures", "prefix", "json_port", "mjpeg_port")


@dataclass(frozen=True)
class Arguments:
    cfg: Path | None
    weights: str | Path | None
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
    classes: Sequence[str]
    skip_classes: Sequence[str]
    agnostic: bool
    json_lines: Path | None
    prefix: str | None
    no_boxes: bool
    json_port: int | None
    mjpeg_port: int | None
    listen: str
    benchmark: bool
    benchmark_layers: bool

    def filters(self) -> Filters:
        return {"classes": self.classes or None, "skip_classes": self.skip_classes, "agnostic": self.agnostic}

    def some(self, *names: str) -> dict[str, object]:
        return {name: getattr(self, name) for name in names}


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
    assert a.cfg
    cfg, (weights, images) = a.cfg, weights_and_rest(a.cfg, a.weights, a.images)
    a = replace(a, images=images)
    is_demo = click.get_current_context().command.name == "demo"
    moving = is_demo or a.camera is not None or any(map(is_video, a.images))
    if common.as_darknet and a.images and a.camera is not None:
        common.refuse("is for when no file is named.", camera=True)
        a, moving = replace(a, camera=None), is_demo or any(map(is_video, a.images))
    if moving and len(a.images) + (a.camera is not None) > 1:
        raise click.UsageError("Give one video or camera at a time, without images.")
    if sum(map(bool, (a.no_pictures, a.pictures, moving and a.video))) > 1:
        raise click.UsageError("Give only one of --pictures, --video and --no-pictures.")
    if not moving:
        common.refuse("is for a video or a camera.", **a.some(*_FOR_VIDEO))
    else:
        common.refuse("is for images.", **a.some("save_labels", "overwrite_labels"))
    if moving and a.benchmark:
        common.refuse("is an output, and --benchmark has none.", **a.some(*_OUTPUTS))
    if a.out == a.json_lines == STDOUT:
        raise click.UsageError("Only one of --out and --json-lines can have stdout.")
    if json_alone := STDOUT in (a.out, a.json_lines):
        common.refuse("prints lines, and - is for JSON alone.", **a.some("ext_output", "benchmark_layers"))
    network = load_with_names(common, cfg, weights, a.names, a.data)
    if a.benchmark_layers and not json_alone:
        click.echo("\n".join(layer_time_lines(network, network.layer_milliseconds())))
    (detect_in_video if moving else _detect_in_images)(common, network, a)


def _detect_in_images(common: Common, network: Network, a: Arguments) -> None:
    paths, heads = Paths(a.images, silent=a.out == STDOUT), head_lines(network)
    results = network.detect_files(
        paths.images,
        thresh=a.thresh,
        out=a.out,
        pictures=a.pictures or not a.no_pictures,
        save_labels=a.save_labels,
        overwrite_labels=a.overwrite_labels,
        like_darknet=common.as_darknet,
        **a.filters(),
    )
    for result in paths.to_print(results):
        heading = f"{result.path}: Predicted in {result.milliseconds:f} milli-seconds."
        click.echo("\n".join([*heads, heading, *image_lines(result.results, a.ext_output)]))
