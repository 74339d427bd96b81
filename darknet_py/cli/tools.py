"""Small tools: partial, calc_anchors and sample."""

import shutil
from pathlib import Path

import click
import numpy as np

from darknet_py import storage
from darknet_py.cli.inputs import check_outputs
from darknet_py.cli.options import Setup
from darknet_py.datasets.anchors import find_anchors
from darknet_py.datasets.sample import sample_examples
from darknet_py.datasets.source import open_source, read_listing
from darknet_py.datasets.survey import Needs, survey
from darknet_py.errors import DarknetError, raise_all, remark
from darknet_py.formats.images import encode_image
from darknet_py.formats.labels import boxes_text
from darknet_py.layers.heads import MOST_CLASSES
from darknet_py.resources import shipped

SAMPLE_SCENES = 1000


def write_sample(folder: Path, boxes: bool) -> None:
    if folder.exists():
        raise DarknetError(f"{folder} exists. Choose a new name.")
    names = open_source(None, "classify").names
    for split in ("train", "valid"):
        examples = sample_examples(split, Needs("detect" if boxes else "classify", 3, len(names)))
        for index, truth in enumerate(examples.truth[: SAMPLE_SCENES if boxes else None]):
            path = folder / split / (f"{index}.jpg" if boxes else f"{names[truth]}/{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_image(path, examples.load(index)))
            if boxes:
                path.with_suffix(".txt").write_text(boxes_text(truth))
    if boxes:
        shutil.copyfile(shipped("data") / "fashion.names", folder / "classes.txt")
    shutil.copyfile(shipped("data") / "LICENSE.txt", folder / "LICENSE.txt")
    remark(f"Wrote {folder}/.")


def partial(cfg: Path, weights: Path, out: Path, n: int) -> None:
    engine = Setup("cpu", "fp32", {}, False).engine(cfg)
    if n > len(engine.layout.layers):
        raise DarknetError(f"{cfg} has {len(engine.layout.layers)} layers, so N cannot be {n}.")
    check_outputs([out], [cfg, weights], spared=False)
    engine.load(weights, needed=n)
    storage.write_atomically(out, engine.weights_file(engine.read_values(), seen=0, layers=n))
    remark(f"Saving weights to {out}")


def calc_anchors(data: Path, count: int, width: int, height: int) -> None:
    source, faults = open_source(data, "detect"), list[str]()
    classes = source.integer("classes", len(source.names))
    listing = read_listing(source.location("train"), by_class_folder=False)
    examples = survey(listing, Needs("detect", 3, classes or MOST_CLASSES), [], False, faults)
    raise_all(faults)
    anchors, overlap = find_anchors(np.concatenate(examples.truth)[:, 3:] * (width, height), count)
    pairs = ", ".join(f"{w:2.4f},{h:2.4f}" if width <= 32 else f"{w:3.0f},{h:3.0f}" for w, h in anchors)
    counters = "counters_per_class = " + ", ".join(map(str, examples.class_counts(classes)))
    storage.write_atomically(Path("anchors.txt"), [pairs.encode()])
    storage.write_atomically(Path("counters_per_class.txt"), [counters.encode()])
    click.echo(
        f"{counters}\n\n avg IoU = {100 * overlap:2.2f} % \n\nSaving anchors to the file: anchors.txt "
        f"\nanchors = {pairs}"
    )
