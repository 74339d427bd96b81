"""Some of a project's images with their labels, in which a misreading shows at once."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import batched, chain, islice, zip_longest
from pathlib import Path

import cv2
import numpy as np

from darknet_py.formats.images import read_image, write_picture
from darknet_py.projects.gathering import Item
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import Attic, is_signed
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import prefetched
from darknet_py.tasks.drawing import draw_boxes, draw_caption
from darknet_py.tasks.resizing import letterbox_size

SHEET = "labels.jpg"
MOST_TILES, WIDTH, HEIGHT, CAPTION, GAP, GROUND = 20, 380, 285, 22, 6, 40


def _varied(items: Sequence[Item]) -> list[int]:
    """A misreading goes with a folder, a turn or a class, so each of those gets its turn."""
    groups = defaultdict[object, list[int]](list)
    for index in sorted(range(len(items)), key=lambda index: items[index].picture.digest):
        item = items[index]
        first_class = item.boxes[0].name if item.boxes else item.class_name
        groups[item.picture.header.orientation, os.path.dirname(item.image), first_class].append(index)
    turned_first = sorted(groups.values(), key=lambda group: items[group[0]].picture.header.orientation == 1)
    return sorted(islice((i for i in chain.from_iterable(zip_longest(*turned_first)) if i is not None), MOST_TILES))


def _tile(item: Item, side: str, classes: Mapping[str, int]) -> np.ndarray:
    tile = np.full((HEIGHT + CAPTION + GAP, WIDTH + GAP, 3), GROUND, np.uint8)
    try:
        pixels = read_image(Path(item.image))
    except DarknetError:  # the check before training reports it
        pixels = tile
    width, height = letterbox_size(pixels.shape[1], pixels.shape[0], WIDTH, HEIGHT)
    boxes = [
        (classes[name], name, ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0))
        for name, (x0, y0, x1, y1), _ in item.boxes
    ]
    boxes += [(classes[item.class_name], item.class_name, (0.5, 0.5, 1, 1))] if item.class_name else []
    shrunk = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    tile[GAP + (HEIGHT - height) // 2 :, (GAP + WIDTH - width) // 2 :][:height, :width] = draw_boxes(shrunk, boxes)
    draw_caption(tile[GAP + HEIGHT :], f"{side}: {'/'.join(Path(item.image).parts[-2:])[-42:]}")
    return tile


def draw_sheet(folder: Path, items: Sequence[Item], sides: Sequence[str], classes: Mapping[str, int]) -> None:
    tiles = list(
        prefetched(lambda index: _tile(items[index], sides[index], classes), _varied(items), 4, thread_count())
    )
    columns = math.ceil(math.sqrt(len(tiles)))
    tiles += [np.full_like(tiles[0], GROUND)] * (-len(tiles) % columns)
    if (path := folder / SHEET).exists() and not is_signed(path):
        Attic().take(path)
    write_picture(path, np.vstack([np.hstack(row) for row in batched(tiles, columns)]))
