"""The commands that make a project and judge it."""

from typing import Any

import click

import darknet_py
from darknet_py.cli import options as o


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
@o.stack(o.cfg_argument, o.weights_argument, o.data_option, o.testing_options, o.scoring_options, o.with_common)
def test(common: o.Common, **arguments: Any) -> None:
    """Measure top-k accuracy, mAP or end-point error.

    \b
    darknet-py test yolo.cfg yolo.weights --data obj.data --coco
    """
    from darknet_py.cli import reports

    reports.test(common, **arguments)


ALL = [new, test]
