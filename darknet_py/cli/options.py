"""Options that several commands share."""

import functools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from darknet_py.team import ALONE, Team

if TYPE_CHECKING:
    from darknet_py.engine.core import Engine

Command = Callable[..., None]
PATH = click.Path(path_type=Path)
POSITIVE = click.IntRange(1, 2**31 - 1)


class _Fraction(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        value = str(value).replace(",", ".")
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("is not a number from 0 to 1.", param, ctx)
        return number


FRACTION = _Fraction(0, 1)


class Setup(NamedTuple):
    """The common options."""

    device: str
    precision: str
    overrides: dict[str, object]
    as_darknet: bool  # the command was spelled Darknet's way, and prints what Darknet does while it loads
    gpus: tuple[int, ...] = ()  # if -gpus named several

    def engine(self, cfg: Path, faults: list[str] | None = None, team: Team = ALONE, **overrides: object) -> "Engine":
        from darknet_py.cli.inspecting import layer_table
        from darknet_py.cli.ranks import share_subdivisions
        from darknet_py.devices import open_backend
        from darknet_py.engine.core import Engine
        from darknet_py.formats.cfg import read_cfg
        from darknet_py.resources import find_cfg

        given = {key: value for key, value in overrides.items() if value is not None}
        parsed, device = read_cfg(find_cfg(cfg), self.overrides | given), self.device
        if team.size > 1:
            share_subdivisions(parsed.net, team)
        if self.gpus and device != "cpu":
            device = f"cuda:{self.gpus[team.local_rank % len(self.gpus)]}"
        engine = Engine(parsed, open_backend(device, self.precision, team.local_rank), faults)
        if self.as_darknet and team.leads:
            click.echo(layer_table(engine), err=True)
        return engine

    def load(self, engine: "Engine", weights: Path) -> None:
        covered = engine.load(weights)
        if self.as_darknet:
            click.echo(f"Loading weights from {weights}...Done! Loaded {covered} layers from weights-file ", err=True)


def stack(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def ignored(*flags: str) -> Callable[[Command], Command]:
    """Darknet's flags that change nothing here. One that ends in "=" takes a value."""
    return stack(
        *(click.option(f.rstrip("="), is_flag=not f.endswith("="), hidden=True, expose_value=False) for f in flags)
    )


def with_setup(command: Command) -> Command:
    """Adds the common options, and passes them on as a first argument."""

    @click.option("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="Where to compute.  [default: auto]")
    @click.option(
        "--precision", type=click.Choice(["fp32", "bf16", "fp16"]), default="fp32", help="On a GPU.  [default: fp32]"
    )
    @click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of [net].")
    @click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="CPU threads.  [default: all cores]")
    @click.option("--arch", metavar="LIST", help="GPU architectures, as for nvcc's -gencode.  [default: the GPU's]")
    @click.option("-i", "-gpus", "gpu", hidden=True)
    @click.option("-nogpu", is_flag=True, hidden=True)
    @functools.wraps(command)
    def run(
        device: str,
        precision: str,
        settings: list[str],
        threads: int | None,
        arch: str | None,
        gpu: str | None,
        nogpu: bool,
        **rest: Any,
    ) -> None:
        if not all(all(setting.partition("=")) for setting in settings):
            raise click.BadParameter("write KEY=VALUE, as in learning_rate=0.01.", param_hint="--set")
        if gpu and not re.fullmatch(r"-?[0-9]+(,[0-9]+)*", gpu):
            raise click.BadParameter("write the numbers of GPUs, as in 0,1.", param_hint="-i/-gpus")
        gpus = tuple(map(int, gpu.split(","))) if gpu else (0,)
        if nogpu or gpus[0] < 0:
            device = "cpu"
        elif len(gpus) == 1 and gpus[0] > 0:  # scripts say -i 0 on machines without a GPU too
            device = f"cuda:{gpus[0]}"
        os.environ.update({key: str(v) for key, v in (("DARKNET_PY_THREADS", threads), ("DARKNET_PY_ARCH", arch)) if v})
        overrides = {key: value for key, _, value in (setting.replace(" ", "").partition("=") for setting in settings)}
        as_darknet = click.get_current_context().find_root().invoked_subcommand in ("detector", "classifier")
        command(Setup(device, precision, {**overrides}, as_darknet, gpus if len(gpus) > 1 else ()), **rest)

    return run


cfg_argument = click.argument("cfg", type=PATH)
weights_argument = click.argument("weights", type=PATH)
optional_weights = click.argument("weights", type=PATH, required=False)
data_option = click.option(
    "--data", type=PATH, metavar="FILE|FOLDER", help="A .data file, or a folder of class folders."
)
names_option = click.option("--names", type=PATH, metavar="FILE", help="Class names, one on each line.")
backup_option = click.option(
    "--backup", type=PATH, metavar="DIR", help="Where to save.  [default: from --data, or backup]"
)
clear_option = click.option("--clear", "-clear", is_flag=True, help="Start a new run from WEIGHTS instead of resuming.")

scoring_options = stack(
    click.option(
        "--thresh", "-thresh", type=FRACTION, default=0.25, help="Score above which mAP's report counts a box."
    ),
    click.option("--iou-thresh", "-iou_thresh", type=FRACTION, default=0.5, help="Overlap above which a box is right."),
    click.option("--points", "-points", type=click.IntRange(0, 10001), default=0, help="Recall points; 0 for all."),
)
training_options = stack(
    backup_option,
    click.option("--max-batches", type=POSITIVE, metavar="N", help="The last iteration.  [default: the cfg's]"),
    click.option("--batch", type=POSITIVE, metavar="N", help="Images in an iteration.  [default: the cfg's]"),
    click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="Makes the run repeatable."),
    clear_option,
    click.option(
        "--map/--no-map",
        "-map",
        "-topk",
        "validate",
        default=None,
        help="Validate during the run, and keep _best.  [default: if there is a validation list]",
    ),
    click.option("--patience", type=POSITIVE, metavar="N", help="Stop after N validations with no better score."),
    click.option(
        "--map-epochs", "-mAP_epochs", "epochs", type=POSITIVE, default=4, metavar="N", help="Epochs between."
    ),
    click.option("--show-images", "-show_imgs", is_flag=True, help="Draw a batch of augmented images, and stop."),
    scoring_options,
    ignored("-dont_show", "-dontuse_opencv", "-chart=", "-mjpeg_port="),
)
testing_options = stack(
    click.option("--list", "listing", type=PATH, metavar="FILE|FOLDER", help="Images to use instead of `valid`."),
    click.option("--out", type=PATH, metavar="FILE", help="Also write the figures as JSON."),
    click.option("--plot", type=PATH, metavar="FILE.png", help="Draw precision-recall curves, or a confusion matrix."),
    click.option("--coco", is_flag=True, help="Also give COCO's AP50:95."),
    scoring_options,
    ignored("-dont_show", "-letter_box"),  # as in Darknet, the cfg decides
)
classify_options = stack(
    click.option("--top", "-t", type=POSITIVE, metavar="N", help="Classes to print.  [default: from --data, or 5]"),
    click.option("--out", "-out", type=PATH, metavar="FILE", help="Also write the results as JSON."),
    click.option(
        "--letter-box/--centre-crop",
        "-letter_box",
        "letter_box",
        default=None,
        help="Show the network the whole image, or its centre.  [default: the centre; all for weights from 2016]",
    ),
    ignored("-dont_show"),
)


def detect_options(thresh: float) -> Callable[[Command], Command]:
    return stack(
        click.option("--thresh", "-thresh", type=FRACTION, default=thresh, show_default=True, help="The lowest score."),
        click.option(
            "--out", "-out", "-json_file_output", type=PATH, metavar="FILE", help="Also write Darknet's JSON."
        ),
        click.option("--pictures", type=PATH, metavar="PATH", help="[default: predictions.jpg, or predictions/]"),
        click.option("--video", "-out_filename", type=PATH, metavar="FILE", help="[default: predictions.mp4]"),
        click.option("--camera", "-c", type=click.IntRange(0, 255), metavar="N", help="Read this camera until Ctrl-C."),
        click.option(
            "--time-limit", "-time_limit_sec", type=POSITIVE, metavar="S", help="Stop a video after S seconds."
        ),
        click.option("--no-pictures", is_flag=True, help="Draw nothing."),
        click.option("--ext-output", "-ext_output", is_flag=True, help="Print each box in pixels."),
        click.option("--save-labels", "-save_labels", is_flag=True, help="Write a YOLO label file for each image."),
        click.option("--overwrite-labels", is_flag=True, help="The same, even where there is one."),
        click.option("--letter-box", "-letter_box", is_flag=True, help="Keep the aspect ratio instead of stretching."),
        ignored("-dont_show", "-hier="),
    )
