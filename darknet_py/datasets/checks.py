"""Whether a network and its data fit each other. Every fault is collected, so that they can be mended at once."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from darknet_py.datasets.examples import Examples
from darknet_py.datasets.sample import sample_examples
from darknet_py.datasets.source import Source, read_listing
from darknet_py.datasets.survey import Needs, survey
from darknet_py.engine.core import Engine
from darknet_py.errors import DarknetError, remark


def _check_classes(engine: Engine, source: Source) -> list[str]:
    layout, faults, count = engine.layout, [], len(source.labels)
    if layout.task == "flow":
        return []
    names = "the embedded sample" if source.is_sample else source.names_file or "the data folder"
    if layout.task == "classify":
        if source.data and not count:
            raise source.data.fault("labels", "missing. Name a file with one class on each line.")
        if count > layout.classes:
            faults.append(
                f"{names} has {count} classes, but {engine.cfg.path} has {layout.classes} outputs. Raise its last filters."
            )
        elif count < layout.classes:
            remark(
                f"{engine.cfg.path} has {layout.classes} outputs, and {names} has {count} classes: the rest stay unused."
            )
        if repeated := [label for label, times in Counter(source.labels).items() if times > 1]:
            faults.append(
                f"{source.data and source.data.text('labels') or names}: {repeated[0]!r} is listed twice. Give each class its own label."
            )
    elif count and count != layout.classes and not (source.is_sample and count < layout.classes):
        faults.append(layout.heads[-1].section.describe("classes", f"{names} has {count} classes. Make the two agree."))
    if source.data and source.data.integer("classes", count or layout.classes) != (count or layout.classes):
        faults.append(
            source.data.describe(
                "classes", f"{names if count else engine.cfg.path} has {count or layout.classes}. Make the two agree."
            )
        )
    return faults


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
    faults += _check_classes(engine, source)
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
    faults[:] = dict.fromkeys(faults)  # one list may be both splits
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
