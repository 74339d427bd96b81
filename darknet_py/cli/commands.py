"""darknet-py's own commands."""

from pathlib import Path
from typing import Any

import click

import darknet_py
from darknet_py.cli import options as o
from darknet_py.cli import project_commands
from darknet_py.cli.export_command import export
from darknet_py.support.errors import remark


@click.command()
@o.stack(o.cfg_argument, o.optional_weights, o.data_option, o.training_options, o.scoring_options, o.with_common)
def train(common: o.Common, **arguments: Any) -> None:
    """Train a network from WEIGHTS, else from its project's start.weights, else from random weights.

    Without --data it trains on the embedded sample. Ctrl-C saves and stops.

    \b
    darknet-py train cfg/jnet19.cfg --data photos/
    darknet-py train yolo.cfg backup/yolo_last.weights --data obj.data --patience 5
    """
    from darknet_py.cli import training

    training.train(common, **arguments)


@click.command()
@o.stack(o.cfg_argument, o.weights_or_next, click.argument("images", nargs=-1))
@o.stack(o.data_option, o.names_option, o.classify_options, o.with_common)
def classify(common: o.Common, **arguments: Any) -> None:
    """Name the likeliest classes of images, folders, or paths on stdin.

    \b
    darknet-py classify tiny.cfg tiny.weights eagle.jpg --names imagenet.names
    """
    from darknet_py.cli import reports

    reports.classify(common, **arguments)


@click.command()
@o.stack(click.argument("cfg", type=o.PATH, required=False), o.weights_or_next, click.argument("images", nargs=-1))
@o.stack(o.data_option, o.names_option, o.detect_options(thresh=0.24), o.with_common)
def detect(common: o.Common, **arguments: Any) -> None:
    """Find objects in images, folders, a video, a stream, a camera, or paths on stdin.

    With no arguments it runs a small shipped detector on a shipped picture. CFG may be a name from `models`, or an
    exported .onnx file, without WEIGHTS.

    \b
    darknet-py detect yolov4-tiny dog.jpg
    darknet-py detect yolo.cfg yolo.weights photos/ --names coco.names --out result.json
    darknet-py detect yolo.cfg yolo.weights street.mp4 --names coco.names --video boxes.mp4
    """
    from darknet_py.cli import detecting

    detecting.detect(common, detecting.Arguments(**arguments))


@click.command()
@o.stack(o.cfg_argument, o.weights_argument, click.argument("pair", nargs=2, type=o.PATH, metavar="FIRST SECOND"))
@click.option("--out", type=o.PATH, default="flow.flo", show_default=True, help="The flow, in Middlebury's format.")
@click.option("--picture", type=o.PATH, help="The flow in colour.  [default: --out with .png added]")
@o.with_common
def flow(common: o.Common, cfg: Path, weights: Path, pair: tuple[Path, Path], out: Path, picture: Path | None) -> None:
    """Predict the optical flow from one image to the next.

    \b
    darknet-py flow cfg/flownet-small.cfg flow.weights a.png b.png --out motion.flo
    """
    from darknet_py.cli.loading import load

    picture = picture or out.with_name(f"{out.name}.png")
    load(common, cfg, weights).flow(*pair, out=out, picture=picture)
    remark(f"Wrote {out} and {picture}.")


@click.command()
@o.stack(o.cfg_argument, o.optional_weights, o.data_option, o.backup_option, o.clear_option, o.with_common)
def check(common: o.Common, **arguments: Any) -> None:
    """Print a network's layers and memory, and every fault that would stop it training.

    \b
    darknet-py check yolo.cfg yolo.conv.29 --data obj.data
    """
    from darknet_py.cli.reports import print_check

    print_check(
        darknet_py.check(device=common.device, precision=common.precision, overrides=common.overrides, **arguments)
    )


_GEOMETRY = {"batch": 100, "channels": 32, "height": 8, "width": 8, "filters": 64, "size": 5, "stride": 1, "groups": 1}


@click.command("verify-dilated")
@click.option("--dumps", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A folder of caffe_*.txt.")
@click.option(
    "--only", type=click.Choice(["forward", "backprop"]), help="Check one set of dumps.  [default: all present]"
)
@o.stack(
    *(click.option(f"--{name}", f"{name}_", type=o.POSITIVE, help=f"[default: {n}]") for name, n in _GEOMETRY.items())
)
@click.option("--dilation", "--dilate-rate", "dilation_", type=o.POSITIVE, help="[default: 2]")
@click.option("--padding", "padding_", type=click.IntRange(0, 4096), help="[default: 4]")
@o.with_common
def verify_dilated(common: o.Common, dumps: Path | None, only: str | None, **given: int | None) -> None:
    """Check dilated convolution and its gradients on every backend at hand.

    The reference is a float64 computation, or Caffe's dumps. The options give one geometry. Exits with 1 on a miss.

    \b
    darknet-py verify-dilated
    darknet-py verify-dilated --dumps dumps/ --batch 10 --dilation 3 --padding 6
    """
    from darknet_py.cli.reports import print_verifications

    common.refuse("is for commands that read a cfg.", set=common.overrides or None)
    geometry = {name.rstrip("_"): value for name, value in given.items() if value is not None}
    print_verifications(
        darknet_py.verify_dilated(
            dumps=dumps, only=only, geometry=geometry, device=common.device, precision=common.precision
        )
    )


@click.command()
@click.argument("folder", type=o.PATH, metavar="DIR")
@click.option("--boxes", is_flag=True, help="Scenes with YOLO labels, instead of class folders.")
@o.quiet_option
def sample(**arguments: Any) -> None:
    """Write the embedded sample of Fashion-MNIST out as pictures, to try things on.

    \b
    darknet-py sample clothes
    """
    darknet_py.sample(**arguments)


ALL = [sample, *project_commands.ALL, train, export, classify, detect, flow, check, verify_dilated]
