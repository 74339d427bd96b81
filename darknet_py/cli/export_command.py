"""The `export` command."""

from pathlib import Path

import click

from darknet_py.cli import options as o
from darknet_py.support.errors import remark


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
