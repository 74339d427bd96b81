"""Options that several commands share."""

import functools
import logging
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from darknet_py.support.errors import remark
from darknet_py.support.threads import MOST_THREADS, set_threads

Command = Callable[..., None]
PATH = click.Path(path_type=Path)
POSITIVE = click.IntRange(1, 2**31 - 1)
_ALWAYS_SO = ("-dont_show", "-dontuse_opencv")  # no window ever opens


class _Fraction(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        value = str(value).replace(",", ".")
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("is not a number from 0 to 1.", param, ctx)
        return number


class _Port(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return None if str(value) in ("0", "-1") else super().convert(value, param, ctx)  # Darknet's words for none


FRACTION, PORT = _Fraction(0, 1), _Port(1, 65535)


class Common(NamedTuple):
    """The options that most commands have."""

    device: str
    precision: str
    overrides: dict[str, object]
    as_darknet: bool  # the command was spelled Darknet's way, and prints what Darknet does while it loads
    gpus: tuple[int, ...]  # if -gpus named several
    fit: str | None  # if a flag named one
    quiet: bool

    def refuse(self, reason: str, **given: object) -> None:
        """Options that cannot be obeyed. Darknet would ignore them, so in its spelling they only get a remark."""
        for name in (name for name, value in given.items() if value not in (None, False)):
            if not self.as_darknet:
                raise click.UsageError(f"--{name.replace('_', '-')} {reason}")
            remark(f"--{name.replace('_', '-')} {reason} It is ignored.")


def stack(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def ignored(*flags: str) -> Callable[[Command], Command]:
    """Darknet's flags that change nothing here, and say so. One that ends in "=" takes a value."""

    def say(ctx: click.Context, param: click.Parameter, value: object) -> None:
        if value and param.opts[0] not in _ALWAYS_SO:
            remark(f"{param.opts[0]} has no effect on `{ctx.command.name}`, and is ignored.")

    def option(flag: str) -> Callable[[Command], Command]:
        return click.option(flag.rstrip("="), is_flag=flag[-1] != "=", hidden=True, expose_value=False, callback=say)

    return stack(*map(option, flags))


def one_path(*names: str, **attributes: Any) -> Callable[[Command], Command]:
    """An option whose second use would otherwise drop the first in silence."""

    def only(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> Path | None:
        if len(set(paths)) > 1:
            raise click.BadParameter("can be given only once here.", ctx, param)
        return paths[0] if paths else None

    return click.option(*names, type=PATH, multiple=True, callback=only, **attributes)


def _be_quiet(ctx: click.Context, param: click.Parameter, quiet: bool) -> None:
    if quiet:
        logging.getLogger("darknet_py").setLevel(logging.ERROR)


quiet_option = click.option(
    "--quiet",
    "-q",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_be_quiet,
    help="Only results and errors.",
)


def _overrides(settings: list[str], flags: dict[str, object]) -> dict[str, object]:
    if not all(all(setting.partition("=")) for setting in settings):
        raise click.BadParameter("write KEY=VALUE, as in learning_rate=0.01.", param_hint="--set")
    overrides = {key: value for key, _, value in (setting.replace(" ", "").partition("=") for setting in settings)}
    for key, value in flags.items():
        if value is not None and overrides.setdefault(key, str(value)) != str(value):
            raise click.UsageError(f"--set {key}={overrides[key]} contradicts another option, which gives {value}.")
    return {**overrides}


def _device(device: str, gpu: str | None, nogpu: bool) -> tuple[str, tuple[int, ...]]:
    """With Darknet's flags. Also the GPUs, if there are several."""
    if gpu and not re.fullmatch(r"-?[0-9]+(,[0-9]+)*", gpu):
        raise click.BadParameter("write the numbers of GPUs, as in 0,1.", param_hint="-i/-gpus")
    gpus = tuple(map(int, gpu.split(","))) if gpu else (0,)
    # Scripts say -i 0 on machines without a GPU too.
    wanted = "cpu" if nogpu or gpus[0] < 0 else f"cuda:{gpus[0]}" if gpus != (0,) else device
    if device not in ("auto", wanted, wanted.partition(":")[0]):
        raise click.UsageError(f"--device {device} contradicts Darknet's flag, which gives {wanted}.")
    return wanted, gpus if len(gpus) > 1 and wanted != "cpu" else ()


def with_common(command: Command) -> Command:
    """Adds the common options, and passes them on as a first argument, with those that override keys of [net]."""

    @click.option("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="Where to compute.  [default: auto]")
    @click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "int16", "bf16", "fp16"]),
        default="auto",
        help="int16 is for a CPU, and the last two for a GPU.  [default: auto]",
    )
    @click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of [net].")
    @click.option("--threads", type=click.IntRange(1, MOST_THREADS), metavar="N", help="[default: all cores]")
    @click.option("--arch", metavar="LIST", help="GPU architectures, as for nvcc's -gencode.  [default: the GPU's]")
    @click.option("-i", "-gpus", "gpu", hidden=True)
    @click.option("-nogpu", is_flag=True, hidden=True)
    @quiet_option
    @functools.wraps(command)
    def run(**given: Any) -> None:
        context, (device, gpus) = click.get_current_context(), _device(*map(given.pop, ("device", "gpu", "nogpu")))
        if gpus and context.command.name != "train":
            remark(f"Only training uses several GPUs. This runs on GPU {gpus[0]}.")
        if threads := given.pop("threads"):
            set_threads(threads)
        if arch := given.pop("arch"):
            os.environ["DARKNET_PY_ARCH"] = arch
        if len(fits := [name for name in ("letterbox", "centre_crop", "stretch") if given.pop(name, False)]) > 1:
            raise click.UsageError("Give one of --letter-box, --centre-crop and --stretch.")
        flags = {key: given.pop(key, None) for key in ("max_batches", "batch")}
        flags["letter_box"] = int("letterbox" in fits) if fits else None
        flags["tiles"] = None if (tiles := given.pop("tiles", None)) is None else int(tiles)
        common = Common(
            device=device,
            precision=given.pop("precision"),
            overrides=_overrides(given.pop("settings"), flags),
            as_darknet=context.find_root().invoked_subcommand in ("detector", "classifier"),
            gpus=gpus,
            fit=fits[0] if fits else None,
            quiet=not logging.getLogger("darknet_py").isEnabledFor(logging.WARNING),
        )
        command(common, **given)

    return run


cfg_argument = click.argument("cfg", type=PATH)
weights_argument = click.argument("weights", type=PATH)
weights_or_next = click.argument("weights", required=False)  # see weights_and_rest. As a Path, an address would change
optional_weights = click.argument("weights", type=PATH, required=False)
data_option = one_path("--data", metavar="FILE|FOLDER", help="A .data file, a project, or a folder of class folders.")
names_option = one_path("--names", metavar="FILE", help="Class names, one on each line.")
backup_option = one_path("--backup", metavar="DIR", help="Where to save.  [default: from --data, or backup]")
clear_option = click.option("--clear", "-clear", is_flag=True, help="Start a new run from WEIGHTS instead of resuming.")
max_batches_option = click.option("--max-batches", type=POSITIVE, metavar="N", help="The last iteration.")
letter_box_option = click.option(
    "--letter-box", "-letter_box", "letterbox", is_flag=True, help="Show the network the whole image, unstretched."
)
fit_options = stack(
    letter_box_option,
    click.option("--centre-crop", is_flag=True, help="A classifier's default, unless the cfg has letter_box=1."),
    click.option("--stretch", is_flag=True, help="A detector's default, likewise."),
    click.option(
        "--tiles/--no-tiles", default=None, help="Detect at the image's own resolution.  [default: the cfg's tiles]"
    ),
)
picture_port_options = stack(
    click.option("--mjpeg-port", "-mjpeg_port", type=PORT, help="Show the video, or a run's chart, to browsers."),
    click.option("--listen", default="127.0.0.1", metavar="HOST", help="The ports' address.  [default: loopback]"),
)
scoring_options = stack(
    click.option("--thresh", "-thresh", type=FRACTION, help="Score above which a box is counted.  [default: 0.25]"),
    click.option("--iou-thresh", "-iou_thresh", type=FRACTION, help="Overlap of a right box.  [default: 0.5]"),
    click.option("--points", "-points", type=click.IntRange(0, 10001), help="Recall points.  [default: 0, for all]"),
)
training_options = stack(
    backup_option,
    max_batches_option,
    click.option("--batch", type=POSITIVE, metavar="N", help="Images in an iteration."),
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
    click.option("--map-epochs", "-mAP_epochs", type=POSITIVE, metavar="N", help="Epochs between.  [default: 4]"),
    click.option("--show-images", "-show_imgs", is_flag=True, help="Draw a batch of augmented images, and stop."),
    letter_box_option,
    picture_port_options,
    ignored("-dont_show", "-dontuse_opencv", "-chart="),
)
testing_options = stack(
    one_path("--list", "images", metavar="FILE|FOLDER", help="Images to use instead of `valid`."),
    one_path("--out", "-out", metavar="FILE|-", help="Write the figures as JSON too, or with -, alone to stdout."),
    one_path("--plot", metavar="FILE.png", help="Draw precision-recall curves, or a confusion matrix."),
    click.option("--coco", is_flag=True, help="Also give COCO's AP50:95."),
    fit_options,
    ignored("-dont_show"),
)
_JSON_HELP = "Write the results as JSON too, or with -, alone to stdout."
classify_options = stack(
    click.option("--top", "-t", type=POSITIVE, metavar="N", help="Classes to print.  [default: from --data, or 5]"),
    one_path("--out", "-out", metavar="FILE|-", help=_JSON_HELP),
    fit_options,
)


def detect_options(thresh: float) -> Callable[[Command], Command]:
    return stack(
        click.option("--thresh", "-thresh", type=FRACTION, default=thresh, show_default=True, help="The lowest score."),
        one_path("--out", "-out", "-json_file_output", metavar="FILE|-", help=_JSON_HELP),
        click.option("--classes", multiple=True, metavar="LIST", help="Only these, as in person,car or 0,5-8."),
        click.option("--skip-classes", multiple=True, metavar="LIST", help="All but these."),
        click.option("--agnostic", is_flag=True, help="Of boxes that overlap keep the best, whatever their classes."),
        one_path("--json-lines", metavar="FILE|-", help="Write a line for each frame of a video as it is done."),
        one_path("--pictures", metavar="PATH", help="[default: predictions.jpg, or predictions/]"),
        one_path("--video", "-out_filename", metavar="FILE", help="[default: predictions.mp4]"),
        click.option("--camera", "-c", type=click.IntRange(0, 255), metavar="N", help="Read this camera until Ctrl-C."),
        click.option(
            "--time-limit",
            "-time_limit_sec",
            type=click.IntRange(0, 2**31),
            metavar="S",
            help="Stop a video after S seconds.",
        ),
        click.option("--prefix", "-prefix", metavar="NAME", help="Save a video's frames as NAME_00000001.jpg and on."),
        click.option("--no-boxes", "-dontdraw_bbox", is_flag=True, help="Leave a video's frames as they are."),
        click.option("--json-port", "-json_port", type=PORT, help="Send each frame's JSON to whoever connects."),
        picture_port_options,
        click.option("--benchmark", "-benchmark", is_flag=True, help="Time a video's first frame, until stopped."),
        click.option("--benchmark-layers", "-benchmark_layers", is_flag=True, help="First print each layer's time."),
        click.option("--no-pictures", is_flag=True, help="Draw nothing."),
        click.option("--ext-output", "-ext_output", is_flag=True, help="Print each box in pixels."),
        click.option("--save-labels", "-save_labels", is_flag=True, help="Write a YOLO label file for each image."),
        click.option("--overwrite-labels", is_flag=True, help="The same, even where there is one."),
        fit_options,
    )
