"""What the other commands print."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from darknet_py.cli.box_lines import head_lines
from darknet_py.cli.loading import STDOUT, Paths, load, load_with_names, weights_and_rest
from darknet_py.cli.options import Common
from darknet_py.support.errors import DarknetError, raise_all, remark
from darknet_py.support.quoting import command_line

if TYPE_CHECKING:  # `classify` need not wait for these
    from darknet_py.api.checking import CheckReport
    from darknet_py.api.projects import Project
    from darknet_py.api.tools import Verification


def classify(
    common: Common,
    cfg: Path,
    weights: str | Path | None,
    images: Sequence[str],
    data: Path | None,
    names: Path | None,
    top: int | None,
    out: Path | None,
) -> None:
    own, images = weights_and_rest(cfg, weights, images)
    network, paths = load_with_names(common, cfg, own, names, data), Paths(images, silent=out == STDOUT)
    top = top or network.top or (1 if common.as_darknet else 5)
    for result in paths.to_print(network.classify_files(paths.images, top=top, out=out)):
        click.echo(f"{result.path}: Predicted in {result.milliseconds:f} milli-seconds.")
        click.echo("\n".join(f"{prediction.name}: {prediction.probability:f}" for prediction in result.results))


def test(common: Common, cfg: Path, weights: Path | None, data: Path | None, **options: Any) -> None:
    weights, spare = weights_and_rest(cfg, weights)
    if spare:
        raise click.UsageError(f"Got an unexpected argument, {spare[0]}. Name the images with --data or --list.")
    network = load(common, cfg, weights, data=data if common.as_darknet else None)
    running = common.as_darknet and network.task == "classify"  # Darknet prints a line after every image
    evaluation = network.evaluate(data, top=network.top or 1 if running else None, **options)
    if options["out"] != STDOUT:
        click.echo("\n".join(evaluation.running_lines() if running else [*head_lines(network), evaluation.report()]))


def print_check(report: "CheckReport") -> None:
    click.echo(report.summary)
    click.echo(f"Parameters: {report.parameters:,} ({20 + 4 * report.parameters:,} bytes as .weights)")
    if report.images and not report.faults:
        click.echo("Images: " + ", ".join(f"{count:,} {split}" for split, count in report.images.items()))
    if report.training_bytes:
        passes = f"{report.images_in_a_pass} images a pass on {report.device}"
        click.echo(f"Training memory: {report.training_bytes * 1e-9:.2f} GB with {passes}")
    if report.too_large:
        click.echo(f"Training memory: too much for this machine. {report.too_large}")
    if report.loaded_layers is not None:
        click.echo(f"Weights: {report.loaded_layers} of {report.layers} layers")
    for doubt in report.doubts:
        click.echo(f"Dirty data: {doubt}")
    raise_all(report.faults)
    click.echo(
        "Nothing would stop training, but the data is dirty: see above." if report.doubts else "No faults found."
    )


def print_project(project: "Project") -> None:
    remark(f"{project.account}\nNext:")
    start = [project.weights] if project.weights else []
    click.echo(command_line(["darknet-py", "train", project.cfg, *start, "--data", project.data]))


def print_verifications(rows: Iterable["Verification"]) -> None:
    done: list[Verification] = []
    for row in rows:
        if not done or done[-1].device != row.device:
            click.echo(f"{row.device:<{len(row.case)}}" + "".join(f"{name:>17}" for name in row.errors))
        cells = "".join(f"{'-' if error is None else f'{error:.1e}':>17}" for error in row.errors.values())
        click.echo(f"{row.case}{cells}  {'ok' if row.passed else 'MISS'}")
        done.append(row)
    measure = f"{done[0].tolerance:g} of the largest expected value"
    if misses := sum(not row.passed for row in done):
        raise DarknetError(f"{misses} of {len(done)} cases are off by more than {measure}.")
    click.echo(f"All {len(done)} cases are within {measure}.")
