"""Small tools: sample, partial, calc_anchors and verify-dilated."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.api.ranges import require_ranges
from darknet_py.api.setup import Setup, as_path
from darknet_py.datasets.sample import garment_examples, scene_examples
from darknet_py.datasets.source import open_source
from darknet_py.datasets.survey import survey
from darknet_py.engine import verification
from darknet_py.engine.devices import open_backend
from darknet_py.formats.images import encode_image
from darknet_py.formats.labels import boxes_text
from darknet_py.formats.paths import FilePath
from darknet_py.formats.weights import open_weights
from darknet_py.layers.heads import MOST_CLASSES
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, raise_all, remark
from darknet_py.support.outputs import Outputs, starts_like
from darknet_py.support.resources import shipped
from darknet_py.tasks.detect.anchors import find_anchors
from darknet_py.tasks.detect.examples import BoxReader

SAMPLE_SCENES = 1000


def sample(folder: FilePath, *, boxes: bool = False) -> Path:
    """Writes the embedded sample out as class folders or, with `boxes`, as scenes with YOLO labels."""
    if (folder := Path(folder)).exists():
        raise DarknetError(f"{folder} exists. Choose a new name.")
    names = open_source(None, by_class=True).names
    with storage.new_folder(folder) as draft:
        for split in ("train", "valid"):
            examples = (scene_examples if boxes else garment_examples)(split, 3)
            for index, truth in enumerate(examples.truth[: SAMPLE_SCENES if boxes else None]):
                path = draft / split / (f"{index}.jpg" if boxes else f"{names[truth]}/{index}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(encode_image(path, examples.load(index)))
                if boxes:
                    path.with_suffix(".txt").write_text(boxes_text(truth))
        if boxes:
            shutil.copyfile(shipped("data") / "fashion.names", draft / "classes.txt")
        shutil.copyfile(shipped("data") / "LICENSE.txt", draft / "LICENSE.txt")
    remark(f"Wrote {folder}/.")
    return folder


def partial(cfg: FilePath, weights: FilePath, out: FilePath, layers: int) -> Path:
    """Keeps the first `layers` layers of the weights, as a backbone to train from."""
    setup, out = Setup("cpu"), Path(out)
    engine = setup.task(setup.read(cfg)).engine
    if not 0 < layers <= len(engine.model.layers):
        raise DarknetError(f"{cfg} has {len(engine.model.layers)} layers, so N cannot be {layers}.")
    engine.load(Path(weights), needed=layers)
    content = b"".join(engine.weights_file(engine.read_values(), seen=0, layers=layers))
    # The same cut of other weights is set aside, as it may be a published backbone. Anything else is refused.
    same_cut = out.is_file() and out.stat().st_size == len(content) and not open_weights(out).seen
    outputs = Outputs([engine.model.cfg.path, Path(weights)])
    outputs.claim(out, lambda path: same_cut and path.read_bytes() == content, set_aside=same_cut)
    outputs.make_room()
    storage.write_atomically(out, [content])
    remark(f"Saving weights to {out}")
    return out


class Anchors(NamedTuple):
    sizes: list[tuple[float, float]]  # width and height in pixels, by ascending area
    mean_iou: float
    class_counts: list[int]
    anchors_text: str  # these two are for the cfg
    counters_text: str


def calc_anchors(data: FilePath, count: int, width: int, height: int, *, write: bool = False) -> Anchors:
    """For the training boxes, at a network of this size. With `write`, also into Darknet's two .txt files."""
    require_ranges(count=count, width=width, height=height)
    source, faults = open_source(Path(data), by_class=False), list[str]()
    classes = source.integer("classes", len(source.names))
    examples = survey(BoxReader(source.listing("train"), 3, classes or MOST_CLASSES, source.rows), False, faults)
    raise_all(faults)
    sizes, overlap = find_anchors(np.concatenate(examples.truth)[:, 3:] * (width, height), count)
    pairs = ", ".join(f"{w:2.4f},{h:2.4f}" if width <= 32 else f"{w:3.0f},{h:3.0f}" for w, h in sizes)
    counts = examples.class_counts(classes).tolist()
    counters = "counters_per_class = " + ", ".join(map(str, counts))
    if write:
        outputs, texts = Outputs(source.files), {Path("anchors.txt"): pairs, Path("counters_per_class.txt"): counters}
        for path in texts:
            outputs.claim(path, starts_like(rb"(counters_per_class =)?[\d.,\s]+$"), set_aside=True)
        outputs.make_room()
        for path, text in texts.items():
            storage.write_atomically(path, [text.encode()])
    return Anchors([(w, h) for w, h in sizes.tolist()], overlap, counts, pairs, counters)


class Verification(NamedTuple):
    """One geometry on one device. Errors are fractions of the largest expected value, or None if not checked."""

    device: str
    case: str
    errors: dict[str, float | None]
    tolerance: float

    @property
    def passed(self) -> bool:
        return all(error is None or error <= self.tolerance for error in self.errors.values())


def verify_dilated(
    *,
    dumps: FilePath | None = None,
    only: str | None = None,
    geometry: Mapping[str, int] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[Verification]:
    """Checks dilated convolution against float64 or Caffe's `dumps`: in 49 cases, or in the one of `geometry`."""
    dumps, passes = as_path(dumps), ("forward", "backprop")
    precision = "fp32" if precision == "auto" else precision  # what is checked is the method, not its rounding
    tolerance = verification.INT16_TOLERANCE if precision == "int16" else verification.TOLERANCE
    if dumps and precision != "fp32":
        raise DarknetError(f"Rounding to {precision} would hide a real difference from the dumps. Use fp32.")
    if only and not dumps:
        raise DarknetError("--only picks among dumps. Name their folder with --dumps.")
    present = tuple(name for name in passes if dumps and (name == only if only else any(dumps.glob(f"caffe_{name}_*"))))
    if dumps and not present:
        raise DarknetError(f"{dumps}: holds no caffe_forward_*.txt or caffe_backprop_*.txt files.")
    cases = [verification.Case(**geometry or {})] if dumps or geometry else list(verification.standard_cases())
    for backend in dict.fromkeys([*[open_backend("cpu")] * (device == "auto"), open_backend(device, precision)]):
        for case in cases:
            case.check()
            if dumps:
                errors = verification.errors_against_dumps(backend, case, dumps, present)
            else:
                errors = verification.errors_against_reference(backend, case)
            named = dict(zip(verification.RESULTS, errors, strict=True))
            yield Verification(backend.name, str(case), named, tolerance)
