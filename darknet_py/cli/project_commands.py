"""The commands that make a project and judge it."""

from pathlib import Path
from typing import Any

import click

import darknet_py
from darknet_py.cli import options as o
from darknet_py.support.errors import remark


@click.command()
@click.argument("folder", type=o.PATH, metavar="DIR")
@click.option("--like", type=o.PATH, metavar="MODEL|CFG", help="The network to start from.  [default: by the data]")
@o.one_path("--weights", metavar="FILE", help="Its pretrained weights.")
@o.one_path("--weights-names", metavar="FILE", help="Their classes.  [default: the .names file beside them]")
@click.option(
    "--data", type=o.PATH, required=True, multiple=True, metavar="SOURCE", help="Labelled pictures. May be repeated."
)
@click.option("--max-batches", type=o.POSITIVE, metavar="N", help="Iterations.  [default: by the amount of data]")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), metavar="N", help="Fit the run to this time here.")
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
    darknet-py new pets --data photos/
    darknet-py new cells --like yolov4-tiny --data voc/ --data more/ --minutes 10
    """
    from darknet_py.cli.reports import print_project

    print_project(
        darknet_py.new(device=common.device, precision=common.precision, overrides=common.overrides, **arguments)
    )


@click.command()
@o.stack(o.cfg_argument, o.optional_weights, o.data_option, o.testing_options, o.scoring_options)
@o.one_path("--report", metavar="DIR", help="Write a page that shows the mistakes, and JSON that lists them.")
@o.with_common
def test(common: o.Common, **arguments: Any) -> None:
    """Measure top-k accuracy, mAP or end-point error.

    \b
    darknet-py test yolo.cfg yolo.weights --data obj.data --coco
    """
    from darknet_py.cli import reports

    reports.test(common, **arguments)


@click.command()
def models() -> None:
    """List the published models that can be named in place of a cfg and its weights.

    \b
    darknet-py models
    darknet-py detect yolo-fastest dog.jpg
    darknet-py new pets --like timm/efficientnet_b0 --data photos/
    """
    for model in darknet_py.models():
        click.echo(f"{model.name:<45}{model.task:<9}{model.megabytes:>4} MB  {model.licence:<15}{model.about}")
    remark("timm's other ResNet, MobileNetV2, mobilenetv4_conv and EfficientNet weights go by their whole names too.")


@click.command()
@click.argument("runs", nargs=-1, required=True, type=o.PATH)
@click.option("--plot", type=o.PATH, default="compare.png", show_default=True, metavar="FILE.png")
@o.quiet_option
def compare(runs: tuple[Path, ...], plot: Path) -> None:
    """Overlay the curves of RUNS: logs, backup folders or projects.

    \b
    darknet-py compare pets pets-2 old/backup/yolo_log.jsonl
    """
    for run in darknet_py.compare(runs, plot=plot):
        scores = (
            f", {run.measure} {run.last:.4f} at the end, best {run.best:.4f} at {run.best_at}" if run.measure else ""
        )
        click.echo(f"{run.log}: {run.iterations} iterations in {run.minutes:.1f} min{scores}")
    remark(f"Wrote {plot}.")


ALL = [new, test, models, compare]
