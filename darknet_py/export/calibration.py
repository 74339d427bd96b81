"""The images that int8 takes its ranges from."""

from pathlib import Path
from random import Random

import numpy as np

from darknet_py.datasets.source import Listing, read_listing
from darknet_py.formats.images import read_image
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import prefetched
from darknet_py.tasks.detect.tiles import cut
from darknet_py.tasks.task import FITS, Task

MOST_IMAGES, FEW_IMAGES = 100, 20


def _listing(task: Task, data: Path | None, images: Path | None) -> Listing:
    if images:
        return read_listing(images)
    source = task.open_source(data, task.names)
    if source.has("train") or not source.has("valid"):
        return source.listing("train")
    remark(f"{data} has no training images, so int8 takes its ranges from the validation images. Scores may flatter.")
    return source.listing("valid")


def calibration_images(task: Task, data: Path | None, images: Path | None) -> list[np.ndarray]:
    """As the network takes them, from all over the list. They need no labels."""
    task.require_pictures()
    listing, threads = _listing(task, data, images), thread_count()
    if not (count := len(listing.entries)):
        raise DarknetError(f"{listing.origin}: lists no images.")
    if count < FEW_IMAGES:
        remark(f"{listing.origin} has only {count} images. int8 cuts off values beyond theirs, so give it more.")

    chosen = np.linspace(0, count - 1, min(count, MOST_IMAGES)).round().astype(int).tolist()

    def views(index: int) -> list[np.ndarray]:
        pixels = read_image(Path(listing.locator(listing.entries[index][1])), task.settings.channels)
        if not task.settings.tiles:
            return [FITS[task.fit](pixels, *task.size)]
        tiles = [tile for _, tile in cut(pixels, task.size)]
        return [FITS[task.fit](tile, *task.size) for tile in Random(index).sample(tiles, min(len(tiles), each))]

    each = MOST_IMAGES // len(chosen)
    return [view for own in prefetched(views, chosen, threads, threads) for view in own]
