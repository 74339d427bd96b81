"""The classify command."""

from collections.abc import Sequence
from pathlib import Path

import click

from darknet_py.cli.inputs import Images, JsonList, check_outputs, find_names
from darknet_py.cli.options import Setup
from darknet_py.errors import remark
from darknet_py.network import Network


def classify(
    setup: Setup, cfg: Path, weights: Path, images: Sequence[str],
    data: Path | None, names: Path | None, top: int | None, out: Path | None, letter_box: bool | None,
) -> None:  # fmt: skip
    setup.load(engine := setup.engine(cfg), weights)
    engine.layout.require_task("classify")
    source, inputs = find_names(weights, data, names, "classify"), Images(images)
    network = Network(engine, source.names)
    top = top or source.integer("top", 1 if setup.as_darknet else 5)
    if 0 < len(source.names) < engine.layout.classes:
        remark(f"{cfg} has {engine.layout.classes} outputs. Only the {len(source.names)} that have names are ranked.")
    if letter_box is None and setup.as_darknet:  # scripts get the numbers of AlexeyAB's Darknet
        letter_box = False
    check_outputs([out], [cfg, weights, data, names, *inputs.paths])
    with JsonList(out) as entries:
        for path, milliseconds, probabilities in inputs.results(
            lambda pixels: network.probabilities(pixels, letter_box)
        ):
            predictions = network.likeliest(probabilities, top)
            click.echo(f"{path}: Predicted in {milliseconds:f} milli-seconds.")
            click.echo("\n".join(f"{prediction.name}: {prediction.probability:f}" for prediction in predictions))
            classes = [p._replace(probability=round(p.probability, 6))._asdict() for p in predictions]
            entries.append({"frame_id": entries.count + 1, "filename": path, "classes": classes})
    inputs.finish()
