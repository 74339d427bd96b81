"""darknet-py's own commands."""

from pathlib import Path
from typing import Any

import click

from darknet_py.cli import options as o


@click.command()
@o.stack(o.cfg_argument, o.optional_weights, o.data_option, o.training_options, o.with_setup)
def train(setup: o.Setup, **arguments: Any) -> None:
    """Train a network from WEIGHTS, else from its project's start.weights, else from random weights.

    Without --data it trains on the embedded sample. Ctrl-C saves and stops.

    \b
    darknet-py train cfg/jnet19.cfg --data photos/
    darknet-py train yolo.cfg backup/yolo_last.weights --data obj.data --patience 5
    """
    from darknet_py.cli import training

    training.train(setup, **arguments)


@click.command()
@o.stack(o.cfg_argument, o.weights_argument, o.data_option, o.testing_options, o.with_setup)
def test(setup: o.Setup, **arguments: Any) -> None:
    """Measure top-k accuracy, mAP or end-point error.

    \b
    darknet-py test yolo.cfg yolo.weights --data obj.data --coco
    """
    from darknet_py.cli import scoring

    scoring.test(setup, **arguments)


@click.command()
@o.stack(o.cfg_argument, o.weights_argument, click.argument("images", nargs=-1))
@o.stack(o.data_option, o.names_option, o.classify_options, o.with_setup)
def classify(setup: o.Setup, **arguments: Any) -> None:
    """Name the likeliest classes of images, folders, or paths on stdin.

    \b
    darknet-py classify tiny.cfg tiny.weights eagle.jpg --names imagenet.names
    """
    from darknet_py.cli import classifying

    classifying.classify(setup, **arguments)


@click.command()
@o.stack(click.argument("cfg", type=o.PATH, required=False), o.optional_weights, click.argument("images", nargs=-1))
@o.stack(o.data_option, o.names_option, o.detect_options(thresh=0.24), o.with_setup)
def detect(setup: o.Setup, **arguments: Any) -> None:
    """Find objects in images, folders, a video, a camera, or paths on stdin.

    With no arguments it runs a small shipped detector on a shipped picture.

    \b
    darknet-py detect yolo.cfg yolo.weights photos/ --names coco.names --out result.json
    darknet-py detect yolo.cfg yolo.weights street.mp4 --names coco.names --video boxes.mp4
    """
    from darknet_py.cli import detecting

    detecting.detect(setup, **arguments)


@click.command()
@o.stack(o.cfg_argument, o.weights_argument, click.argument("pair", nargs=2, type=o.PATH, metavar="FIRST SECOND"))
@click.option("--out", type=o.PATH, default="flow.flo", show_default=True, help="The flow, in Middlebury's format.")
@click.option("--picture", type=o.PATH, help="The flow in colour.  [default: --out with .png added]")
@o.with_setup
def flow(setup: o.Setup, cfg: Path, weights: Path, pair: tuple[Path, Path], out: Path, picture: Path | None) -> None:
    """Predict the optical flow from one image to the next.

    \b
    darknet-py flow cfg/flownet-small.cfg flow.weights a.png b.png --out motion.flo
    """
    from darknet_py.cli.inputs import check_outputs
    from darknet_py.drawing import flow_picture
    from darknet_py.formats.flo import write_flo
    from darknet_py.formats.images import write_image
    from darknet_py.network import Network

    if out.suffix.lower() != ".flo":
        raise click.BadParameter("must end in .flo. Name the picture with --picture.", param_hint="--out")
    setup.load(engine := setup.engine(cfg), weights)
    vectors = Network(engine).flow(*pair)
    picture = picture or out.with_name(f"{out.name}.png")
    check_outputs((out, picture), [*pair, cfg, weights])
    write_flo(out, vectors)
    write_image(picture, flow_picture(vectors))
    click.echo(f"Wrote {out} and {picture}.", err=True)


@click.command()
@o.stack(o.cfg_argument, o.optional_weights, o.data_option, o.backup_option, o.clear_option, o.with_setup)
def check(setup: o.Setup, **arguments: Any) -> None:
    """Print a network's layers and memory, and every fault that would stop it training.

    \b
    darknet-py check yolo.cfg yolo.conv.29 --data obj.data
    """
    from darknet_py.cli import inspecting

    inspecting.check(setup, **arguments)


_GEOMETRY = {"batch": 100, "channels": 32, "height": 8, "width": 8, "filters": 64, "size": 5, "stride": 1, "groups": 1}


@click.command("verify-dilated")
@click.option("--dumps", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A folder of caffe_*.txt.")
@click.option(
    "--only", type=click.Choice(["forward", "backprop"]), help="Check one set of dumps.  [default: all present]"
)
@o.stack(*(click.option(f"--{name}", type=o.POSITIVE, default=n, show_default=True) for name, n in _GEOMETRY.items()))
@click.option("--dilation", "--dilate-rate", "dilation", type=o.POSITIVE, default=2, show_default=True)
@click.option("--padding", type=click.IntRange(0, 4096), default=4, show_default=True)
@o.with_setup
def verify_dilated(setup: o.Setup, dumps: Path | None, only: str | None, **geometry: int) -> None:
    """Check dilated convolution and its gradients on every backend at hand.

    The reference is a float64 computation, or Caffe's dumps with the geometry given as options. Exits with 1 on a miss.

    \b
    darknet-py verify-dilated
    darknet-py verify-dilated --dumps dumps/ --batch 10 --dilation 3 --padding 6
    """
    from darknet_py.cli import verifying

    verifying.verify_dilated(setup, dumps, only, geometry)


@click.command()
@click.argument("folder", type=o.PATH, metavar="DIR")
@click.option("--like", type=o.PATH, required=True, metavar="CFG", help="The network to start from.")
@click.option("--weights", type=o.PATH, metavar="FILE", help="Its pretrained weights.")
@click.option("--data", type=o.PATH, required=True, metavar="SOURCE", help="The labelled pictures.")
@click.option("--max-batches", type=o.POSITIVE, metavar="N", help="Iterations.  [default: by the amount of data]")
@o.with_setup
def new(setup: o.Setup, **arguments: Any) -> None:
    """Make a project that is ready to train, and print the next command.

    SOURCE is a .data file, class folders, or images with YOLO, Pascal VOC or COCO labels. It is never changed.

    \b
    darknet-py new pets --like cfg/classifier-small.cfg --data photos/
    darknet-py new cells --like yolov4-tiny.cfg --weights yolov4-tiny.weights --data voc/
    """
    from darknet_py.cli import deploying

    deploying.new(setup, **arguments)


@click.command()
@o.stack(o.cfg_argument, o.weights_argument, click.argument("out", type=o.PATH, metavar="MODEL.onnx"))
@o.stack(o.data_option, o.names_option, o.with_setup)
def export(setup: o.Setup, **arguments: Any) -> None:
    """Write the network as ONNX, and check it in ONNX Runtime if that is installed.

    \b
    darknet-py export cells/net.cfg cells/backup/net_best.weights cells.onnx
    """
    from darknet_py.cli import deploying

    deploying.export(setup, **arguments)


@click.command()
@click.argument("folder", type=o.PATH, metavar="DIR")
@click.option("--boxes", is_flag=True, help="Scenes with YOLO labels, instead of class folders.")
def sample(**arguments: Any) -> None:
    """Write the embedded sample of Fashion-MNIST out as pictures, to try things on.

    \b
    darknet-py sample clothes
    """
    from darknet_py.cli import tools

    tools.write_sample(**arguments)


ALL = [sample, new, train, test, export, classify, detect, flow, check, verify_dilated]
