"""`detector valid`: detections in the formats that the VOC and COCO tools read. It needs no labels."""

import os
import re
from pathlib import Path

import numpy as np
from tqdm import tqdm

from darknet_py import storage
from darknet_py.cli.inputs import JsonList
from darknet_py.cli.options import Setup
from darknet_py.datasets.source import open_source, read_listing
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.text import resolve
from darknet_py.network import Network

THRESH, NMS_THRESH = 0.001, 0.6
COCO_IDS = [k for k in range(1, 91) if k not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def write_results(setup: Setup, data: Path, cfg: Path, weights: Path, out: str | None) -> None:
    setup.load(engine := setup.engine(cfg), weights)
    source, classes = open_source(data, "detect"), engine.layout.classes
    assert source.data
    network = Network(engine, source.names)
    folder = source.data.folder("results", "results")
    as_coco = source.data.choice("eval", "voc", ("voc", "coco")) == "coco"
    listing = read_listing(source.location("valid"), by_class_folder=False)
    paths = [resolve(name, listing.origin) for _, name in listing.entries]
    if missing := [
        f"{listing.place(line)}: {name}"
        for (line, name), p in zip(listing.entries, paths, strict=True)
        if not os.path.isfile(p)
    ]:
        raise DarknetError(f"{missing[0]}: no such file. Mend the path, or remove the line.")
    folder.mkdir(parents=True, exist_ok=True)

    entries, lines = [], [list[str]() for _ in range(classes)]
    results = network.boxes(paths, THRESH, NMS_THRESH, nms_in_pixels=True)
    for path, (pixels, rows) in zip(paths, tqdm(results, total=len(paths), leave=False, disable=None), strict=True):
        size, name = np.array(pixels.shape[1::-1]), Path(path).stem
        numbers = re.findall(r"^\d+", name) or re.findall(
            r"\d+", name
        )  # else the last, as in COCO_val2014_000000000042
        low, high = ((rows[:, :2] + side * rows[:, 2:4]) * size for side in (-0.5, 0.5))
        for row, k in np.argwhere(rows[:, 5:]).tolist():
            score = float(rows[row, 5 + k])
            if as_coco:
                corner = low[row].clip(0, size)
                entries.append({
                    "image_id": int(numbers[-1]) if numbers else name,
                    "category_id": COCO_IDS[k] if classes == len(COCO_IDS) else k + 1,
                    "bbox": np.round([*corner, *(high[row].clip(0, size) - corner)], 6).tolist(),
                    "score": round(score, 6),
                })  # fmt: skip
            else:
                corners = " ".join(f"{value:f}" for edge in (low, high) for value in (edge[row] + 1).clip(1, size))
                lines[k].append(f"{name} {score:f} {corners}\n")
    if as_coco:
        with JsonList(folder / f"{out or 'coco_results'}.json") as written:
            for entry in entries:
                written.append(entry)
    files: dict[Path, list[str]] = {}
    for k in () if as_coco else range(classes):
        name = re.sub(r"[/\\]", "_", network.name_of(k))
        files.setdefault(folder / f"{out or 'comp4_det_test_'}{name}.txt", []).extend(lines[k])
    for file, content in files.items():
        storage.write_atomically(file, ["".join(content).encode(errors="surrogateescape")])
    remark(f"Wrote the detections in {len(paths)} images to {folder}/.")
