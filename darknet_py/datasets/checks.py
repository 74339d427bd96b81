"""Whether a network and its data fit each other. Every fault is collected, so that they can be mended at once."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.sample import sample_examples
from darknet_py.datasets.source import Source, read_listing
from darknet_py.datasets.survey import Needs, survey
from darknet_py.engine.core import Engine
from darknet_py.errors import DarknetError, remark


def _class_faults(engine: Engine, source: Source) -> Iterator[str]:
    cfg = engine.cfg.path
    outputs = engine.layout.classes
    count = len(source.labels)
    data = source.data
    names = "the embedded sample" if source.is_sample else source.names_file or "the data folder"
    if engine.layout.task == "classify":
        if data and not count:
            raise data.fault("labels", "missing. Name a file with one class on each line.")
        if count > outputs:
            yield f"{names} has {count} classes, but {cfg} has {outputs} outputs. Raise its last filters."
        elif count < outputs:
            remark(f"{cfg} has {outputs} outputs, and {names} has {count} classes: the rest stay unused.")
        if 0 < len(source.names) < count:
            yield f"{names} has {len(source.names)} names for {count} labels. Give each class a name."
        for label, times in Counter(source.labels).items():
            if times > 1:
                yield f"{data.file('labels', 'names') if data else names}: {label!r} is listed twice. Rename one."
    elif count and count != outputs and not (source.is_sample and count < outputs):
        yield engine.layout.heads[-1].section.describe("classes", f"{names} has {count} classes. Make the two agree.")
    if data and data.integer("classes", count or outputs) != (count or outputs):
        yield data.describe("classes", f"{names if count else cfg} has {count or outputs}. Make the two agree.")


def open_examples(
    engine: Engine,
    source: Source,
    splits: dict[str, Path | None],
    decode: bool,
    faults: list[str],
    optional: Collection[str] = (),
) -> dict[str, Examples]:
    """The examples of each split, from the list given or else the source's own. Adds what is wrong to `faults`.

    An `optional` split will not be read again, so what is wrong with it is only remarked on.
    """
    layout, found = engine.layout, {}
    layout.require_pictures()
    needs = Needs(layout.task, engine.settings.channels, layout.classes)
    faults += _class_faults(engine, source) if layout.task != "flow" else ()
    for split, path in splits.items():
        own: list[str] = []
        try:
            if source.is_sample and not path:
                found[split] = sample_examples(split, needs)
            else:
                listing = read_listing(path or source.location(split), by_class_folder=layout.task == "classify")
                found[split] = survey(listing, needs, source.labels, decode, own)
        except DarknetError as error:
            own.append(str(error))
        if split not in optional:
            faults += own
        elif own and not faults:
            remark(f"The {split} list, which this run does not use, has {len(own)} faults. The first: {own[0]}")
    if "train" in found and not faults:
        _remark_on_coverage(found, source, needs)
    return found


def _remark_on_coverage(found: dict[str, Examples], source: Source, needs: Needs) -> None:
    if "valid" in found:
        trained = set(map(os.path.abspath, found["train"].paths))
        if both := [path for path in found["valid"].paths if os.path.abspath(path) in trained]:
            remark(
                f"{len(both)} images, such as {both[0]}, are in both the train and valid lists. Scores will flatter."
            )
    if needs.task != "flow":
        names = source.names or [str(k) for k in range(needs.classes)]
        counts = found["train"].class_counts(len(names))
        if unseen := [name for name, count in zip(names, counts, strict=False) if not count]:
            remark(f"No training example has these classes: {', '.join(unseen[:10])}{', ...' * (len(unseen) > 10)}.")
