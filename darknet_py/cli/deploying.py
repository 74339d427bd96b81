"""The new and export commands: the way in from other tools, and the way out."""

import importlib.util
import shlex
from pathlib import Path

import click

from darknet_py import storage
from darknet_py.cli.inputs import check_outputs, find_names
from darknet_py.cli.options import Setup
from darknet_py.errors import DarknetError, remark
from darknet_py.network import Network


def new(setup: Setup, folder: Path, like: Path, weights: Path | None, data: Path, max_batches: int | None) -> None:
    from darknet_py.projects.creation import create_project

    made = create_project(folder, setup.engine(like), weights, data, max_batches)
    s, names = made.engine.settings, made.collection.names
    images = ", ".join(f"{count} {split}" for split, count in sorted(made.images.items()))
    remark(
        f"Read {made.collection.kind}: {images} images in {len(names)} classes "
        f"({', '.join(names[:8])}{', ...' * (len(names) > 8)})."
    )
    if weights:
        remark(
            f"Kept {made.kept_layers} of {sum(bool(layer.parameters) for layer in made.engine.layout.layers)} "
            "layers of weights."
        )
    remark(
        f"Wrote {folder}/, for {s.schedule.max_batches} iterations of {s.batch} images at a rate of "
        f"{s.schedule.learning_rate:g}. Next:"
    )
    start = [folder / "start.weights"] if weights else []
    click.echo(shlex.join(map(str, ["darknet-py", "train", folder / "net.cfg", *start, "--data", folder / "net.data"])))


def export(setup: Setup, cfg: Path, weights: Path, out: Path, data: Path | None, names: Path | None) -> None:
    if not importlib.util.find_spec("onnx"):
        raise DarknetError("Export needs the onnx package. Install it with: pip install onnx onnxruntime")
    from darknet_py.export import model

    check_outputs([out], [cfg, weights, data, names])
    setup.load(engine := setup._replace(device="cpu", precision="fp32").engine(cfg), weights)
    listed = [] if engine.layout.task == "flow" else find_names(weights, data, names, engine.layout.task).names
    if engine.layout.heads and listed and len(listed) != engine.layout.classes:
        raise DarknetError(
            f"There are {len(listed)} names, but {cfg} has classes={engine.layout.classes}. Check --names."
        )
    content = model.to_onnx(Network(engine, listed))
    verdict = "It was not checked, as onnxruntime is not installed."
    if importlib.util.find_spec("onnxruntime"):
        if not (difference := model.difference_in_onnxruntime(engine, content)) <= model.TOLERANCE:
            raise DarknetError(
                f"In ONNX Runtime the model differs from ours by {difference:.1e}, so {out} was not written. "
                "Are the weights sound?"
            )
        verdict = f"In ONNX Runtime it is within {difference:.0e} of our own output."
    storage.write_atomically(out, [content])
    remark(f"Wrote {out}. {verdict}")
