"""The `export` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from darknet_py.cli import options as o
from darknet_py.support.errors import remark


def _with_file_precision(command: click.Command) -> click.Command:
    """The common --precision, which here is that of the file."""
    own = click.Option(
        ["--precision"],
        type=click.Choice(["auto", "fp32", "fp16", "int8"]),
        default="auto",
        help="Of the file. int8 needs --data or --list.  [default: auto, which is fp32]",
    )
    command.params = [own if param.name == own.name else param for param in command.params]
    return command


@_with_file_precision
@click.command()
@o.stack(o.cfg_argument, o.weights_or_next, click.argument("outs", nargs=-1, metavar="MODEL.onnx|MODEL.param"))
@click.option("--nms", is_flag=True, help="Give a detector's final boxes, scores and classes.")
@click.option("--thresh", type=o.FRACTION, help="With --nms: the lowest score.  [default: 0.24]")
@click.option("--nms-thresh", type=o.FRACTION, help="With --nms: the overlap that removes a box.  [default: 0.45]")
@click.option("--max-boxes", type=o.POSITIVE, metavar="N", help="With --nms: for each image.  [default: 300]")
@click.option("--byte-input", is_flag=True, help="Take uint8 images of (height, width, channels).")
@o.one_path("--list", "images", metavar="FILE|FOLDER", help="Images for int8's ranges, instead of those of --data.")
@o.stack(o.data_option, o.names_option, o.fit_options, o.with_common)
def export(
    common: o.Common,
    cfg: Path,
    weights: str | None,
    outs: Sequence[str],
    data: Path | None,
    names: Path | None,
    **options: Any,
) -> None:
    """Write the network as ONNX, or with a name that ends in .param for ncnn, and check it by running it.

    \b
    darknet-py export cells/net.cfg cells/backup/net_best.weights cells.onnx
    darknet-py export cells/net.cfg cells/backup/net_best.weights cells.onnx --nms --precision int8 --data cells
    """
    from darknet_py.cli.loading import load_with_names, weights_and_rest

    own, outs = weights_and_rest(cfg, weights, outs)
    if len(outs) != 1:
        raise click.UsageError("Name one file to write, such as model.onnx.")
    out = Path(outs[0])
    precision = "fp32" if common.precision == "auto" else common.precision
    common = common._replace(device="cpu" if common.device == "auto" else common.device, precision="fp32")
    network = load_with_names(common, cfg, own, names, data)
    difference = network.export(out, precision=precision, data=data, **options).difference
    if difference is None:
        remark(f"Wrote {out}. It was not checked, as onnxruntime is not installed.")
    elif out.suffix.lower() == ".param":
        others = " and ".join(out.with_suffix(suffix).name for suffix in (".bin", ".json"))
        remark(f"Wrote {out}, with {others}. In ncnn it is within {difference:.0e} of our own output.")
    elif precision == "int8":
        remark(f"Wrote {out}. To see what int8 costs, run `darknet-py test` on it with --data.")
    else:
        remark(f"Wrote {out}. In ONNX Runtime it is within {difference:.0e} of our own output.")
