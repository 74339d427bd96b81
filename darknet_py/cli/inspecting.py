"""The check command, and Darknet's layer table."""

from pathlib import Path

import click

from darknet_py.cli.options import Setup
from darknet_py.engine.core import Engine
from darknet_py.errors import raise_all, remark
from darknet_py.plan.tensor import Tensor

_SHORT_NAMES = {
    "convolutional": "conv",
    "dilated_convolutional": "diconv",
    "deconvolutional": "deconv",
    "maxpool": "max",
}


def layer_table(engine: Engine) -> str:
    def shape(tensor: Tensor) -> str:
        return f"{tensor.shape[2]:4d} x{tensor.shape[1]:4d} x{tensor.channels:4d}"

    lines = ["   layer   filters  size/strd(dil)      input                output"]
    for layer in engine.layout.layers:
        title = f"{_SHORT_NAMES.get(layer.kind, layer.kind):<6} {layer.summary}"
        cost = f" {layer.operations * 1e-9:5.3f} BF" if layer.operations else ""
        lines.append(
            f"{layer.index:4d} {title:<30}{'' if layer.kind == 'route' else shape(layer.x):16} ->{shape(layer.y)}{cost}"
        )
    return "\n".join([*lines, f"Total BFLOPS {sum(layer.operations for layer in engine.layout.layers) * 1e-9:5.3f} "])


def check(setup: Setup, cfg: Path, weights: Path | None, data: Path | None, backup: Path | None, clear: bool) -> None:
    from darknet_py.training import preflight

    faults, memory_faults = list[str](), list[str]()
    engine = setup.engine(cfg, faults)
    s, layout = engine.settings, engine.layout
    click.echo(layer_table(engine))
    count = sum(parameter.tensor.size for parameter in layout.parameters)
    click.echo(f"Parameters: {count:,} ({20 + 4 * count:,} bytes as .weights)")
    if data:
        job = preflight.prepare(engine, data, weights, backup, clear, True, faults)
        click.echo("Images: " + ", ".join(f"{len(found):,} {split}" for split, found in job.examples.items()))
    elif not layout.has_loss:
        remark(f"{cfg} has no loss, so it can be run but not trained.")
    else:
        # Without data the question is whether the cfg is sound, not whether this machine is large enough.
        preflight.check_network(engine, faults, memory_faults)
    if layout.has_loss and not faults and not memory_faults:
        passes = f"{s.batch // s.subdivisions} images a pass on {engine.backend.name}"
        click.echo(f"Training memory: {preflight.training_memory(engine) * 1e-9:.2f} GB with {passes}")
    for fault in memory_faults:
        click.echo(f"Training memory: too much for this machine. {fault}")
    with preflight.collecting(faults):
        if weights and not layout.faults:
            click.echo(f"Weights: {preflight.check_weights(engine, weights)} of {len(layout.layers)} layers")
    raise_all(faults)
    click.echo("No faults found.")
