"""Darknet's spellings, with its order of arguments, so that a script only changes the program's name."""

from pathlib import Path
from typing import Any

import click

import darknet_py
from darknet_py.cli import commands, project_commands
from darknet_py.cli import options as o

_data, _images = click.argument("data", type=o.PATH), click.argument("images", nargs=-1)
_network = o.stack(_data, o.cfg_argument, o.weights_argument)
_detecting = o.stack(_network, _images, o.names_option, o.detect_options(thresh=0.25))
_training = o.stack(_data, o.cfg_argument, o.optional_weights, o.training_options)


def _alias(group: click.Group, name: str, command: click.Command, parameters: Any) -> None:
    """The same callback behind other parameters."""
    described = parameters(o.with_common(lambda: None))
    last = {"predict": " a.jpg", "test": " a.jpg", "demo": " a.mp4"}.get(name, "")
    example = f"darknet-py {group.name} {name} obj.data net.cfg net.weights{last}"
    help_text = f"`darknet-py {command.name}`, with DATA first.\n\n\b\n{example}"
    group.add_command(
        click.Command(name, callback=command.callback, params=described.__click_params__[::-1], help=help_text)
    )


@click.group()
def classifier() -> None:
    """Darknet's spelling: train, valid, predict.

    \b
    darknet-py classifier train obj.data net.cfg
    """


@click.group()
def detector() -> None:
    """Darknet's spelling: train, test, map, valid, recall, demo, calc_anchors.

    \b
    darknet-py detector train obj.data yolo.cfg yolo.conv.29 -map
    """


_alias(classifier, "train", commands.train, _training)
_alias(classifier, "valid", project_commands.test, o.stack(_network, o.testing_options))
_alias(classifier, "predict", commands.classify, o.stack(_network, _images, o.names_option, o.classify_options))
_alias(detector, "train", commands.train, o.stack(_training, o.scoring_options))
_alias(detector, "map", project_commands.test, o.stack(_network, o.testing_options, o.scoring_options))
_alias(detector, "test", commands.detect, _detecting)
_alias(detector, "demo", commands.detect, _detecting)


@detector.command()
@o.stack(_network, click.option("-out", help="The results' name."), o.fit_options, o.with_common)
def valid(common: o.Common, data: Path, cfg: Path, weights: Path, out: str | None) -> None:
    """Write detections in the format of VOC's or COCO's tools, by `eval` in DATA.

    \b
    darknet-py detector valid coco.data yolo.cfg yolo.weights
    """
    from darknet_py.cli.loading import load

    load(common, cfg, weights).write_submission(data, out)


@detector.command()
@o.stack(_network, o.fit_options, o.with_common)
def recall(common: o.Common, data: Path, cfg: Path, weights: Path) -> None:
    """Count the true boxes that some proposal finds, whatever its class.

    \b
    darknet-py detector recall obj.data yolo.cfg yolo.weights
    """
    from darknet_py.cli.loading import load

    for r in load(common, cfg, weights, data=data).running_recall(data):
        shares = f"IOU: {100 * r.summed_iou / max(r.truths, 1):.2f}%\tRecall:{100 * r.found / max(r.truths, 1):.2f}%"
        click.echo(f"{r.images - 1:5d} {r.found:5d} {r.truths:5d}\tRPs/Img: {r.proposals / r.images:.2f}\t{shares}")


@detector.command("calc_anchors")
@o.stack(_data, click.option("-num_of_clusters", "count", type=o.POSITIVE, default=5, show_default=True))
@o.stack(*(click.option(name, type=o.POSITIVE, required=True) for name in ("-width", "-height")))
@o.quiet_option
def calc_anchors(**arguments: Any) -> None:
    """Find anchors for the training boxes, in pixels of a network of this size.

    \b
    darknet-py detector calc_anchors obj.data -num_of_clusters 6 -width 416 -height 416
    """
    found = darknet_py.calc_anchors(**arguments, write=True)
    click.echo(f"{found.counters_text}\n\n avg IoU = {100 * found.mean_iou:2.2f} % \n")
    click.echo(f"Saving anchors to the file: anchors.txt \nanchors = {found.anchors_text}")


@click.command()
@o.stack(
    o.cfg_argument,
    o.weights_argument,
    click.argument("out", type=o.PATH),
    click.argument("layers", type=o.POSITIVE, metavar="N"),
)
@o.quiet_option
def partial(**arguments: Any) -> None:
    """Keep the first N layers of WEIGHTS, as a backbone to train from.

    \b
    darknet-py partial yolov4-tiny.cfg yolov4-tiny.weights yolov4-tiny.conv.29 29
    """
    darknet_py.partial(**arguments)


ALL = [classifier, detector, partial]
