"""darknet-py's own commands."""

from pathlib import Path
from typing import Any

import click

import darknet_py
from darknet_py.cli import options as o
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
@o.stack(o.cfg_argument, o.weights_argument, o.data_option, o.testing_options, o.scoring_options, o.with_common)
def test(common: o.Common, **arguments: Any) -> None:
    """Measure top-k accuracy, mAP or end-point error.

    \b
    darknet-py test yolo.cfg yolo.weights --data obj.data --coco
    """
    from darknet_py.cli import reports

    reports.test(common, **arguments)


@click.command()
@o.stack(o.cfg_argument, o.weights_argument, click.argument("images", nargs=-1))
@o.stack(o.data_option, o.names_option, o.classify_options, o.with_common)
def classify(common: o.Common, **arguments: Any) -> None:
    """Name the likeliest classes of images, folders, or paths on stdin.

    \b
    darknet-py classify tiny.cfg tiny.weights eagle.jpg --names imagenet.names
    """
    from darknet_py.cli import reports

    reports.classify(common, **arguments)


@click.command()
@o.stack(click.argument("cfg", type=o.PATH, required=False), o.optional_weights, click.argument("images", nargs=-1))
@o.stack(o.data_option, o.names_option, o.detect_options(thresh=0.24), o.with_common)
def detect(common: o.Common, **arguments: Any) -> None:
    """Find objects in images, folders, a video, a camera, or paths on stdin.

    With no arguments it runs a small shipped detector on a shipped picture.

    \b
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
@click.option("--like", type=o.PATH, required=True, metavar="CFG", help="The network to start from.")
@o.one_path("--weights", metavar="FILE", help="Its pretrained weights.")
@o.one_path("--weights-names", metavar="FILE", help="Their classes.  [default: the .names file beside them]")
@click.option(
    "--data", type=o.PATH, required=True, multiple=True, metavar="SOURCE", help="Labelled pictures. May be repeated."
)
@click.option("--max-batches", type=o.POSITIVE, metavar="N", help="Iterations.  [default: by the amount of data]")
@o.one_path("--names", metavar="FILE", help="The classes that YOLO labels count.  [default: the nearest]")
@click.option("--format", type=click.Choice(["yolo", "voc", "coco", "labelme", "cvat"]), help="Read only these labels.")
@click.option("--rows", type=click.Choice(["polygons", "keypoints", "boxes"]), help="What long YOLO rows are.")
@click.option("--exif", type=click.Choice(["upright", "stored"]), help="How turned photos were shown when labelled.")
@click.option(
    "--sizes", type=click.Choice(["declared", "actual"]), help="Whose pixels the boxes count, if those differ."
)
@click.option("--unlabelled", type=click.Choice(["background", "skip"]), help="What images without labels are for.")
@click.option("--skip-missing", is_flag=True, help="Leave out labels whose image is absent.")
@o.with_common
def new(common: o.Common, **arguments: Any) -> None:
    """Make a project that is ready to train, and print the next command.

    SOURCE is a .data file, class folders, or images with YOLO, Pascal VOC, COCO, LabelMe or CVAT labels. It is never
    changed. The options for reading it are needed only where `new` asks for one.

    \b
    darknet-py new pets --like cfg/classifier-small.cfg --data photos/
    darknet-py new cells --like yolov4-tiny.cfg --weights yolov4-tiny.weights --data voc/ --data more/
    """
    from darknet_py.cli.reports import print_project

    print_project(
        darknet_py.new(device=common.device, precision=common.precision, overrides=common.overrides, **arguments)
    )


@click.command()
@o.stack(o.cfg_argument, o.weights_argument, click.argument("out", type=o.PATH, metavar="MODEL.onnx"))
@o.stack(o.data_option, o.names_option, o.fit_options, o.with_common)
def export(common: o.Common, cfg: Path, weights: Path, out: Path, data: Path | None, names: Path | None) -> None:
    """Write the network as ONNX, and check it in ONNX Runtime if that is installed.

    \b
    darknet-py export cells/net.cfg cells/backup/net_best.weights cells.onnx
    """
    from darknet_py.cli.loading import load_with_names

    if common.precision not in ("auto", "fp32"):
        raise click.UsageError(f"--precision {common.precision} is for running here. A model is exported in fp32.")
    common = common._replace(device="cpu") if common.device == "auto" else common
    difference = load_with_names(common, cfg, weights, names, data).export(out).difference
    if difference is None:
        remark(f"Wrote {out}. It was not checked, as onnxruntime is not installed.")
    else:
        remark(f"Wrote {out}. In ONNX Runtime it is within {difference:.0e} of our own output.")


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


ALL = [sample, new, train, test, export, classify, detect, flow, check, verify_dilated]
