"""Training batches, made ahead of time on other threads. Each is a pure function of the seed and the iteration."""

import functools
import itertools
from collections.abc import Generator
from contextlib import closing
from random import Random
from typing import Any, Protocol

import numpy as np

from darknet_py.datasets.examples import Examples
from darknet_py.layers.settings import Settings
from darknet_py.support.rounding import ceil_div
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import prefetched

Size = tuple[int, int]  # width, height


class Augmenter(Protocol):
    settings: Settings

    def input_size(self, seed: int, iteration: int) -> Size: ...

    def enough_pixels(self) -> Size | None: ...

    def augment(
        self, examples: Examples, index: int, chance: Random, size: Size, iteration: int
    ) -> tuple[np.ndarray, np.ndarray]: ...


class Loader:
    def __init__(self, augmenter: Augmenter, examples: Examples, seed: int) -> None:
        self._augmenter, self._seed = augmenter, seed
        self._examples = examples.shrunk(enough) if (enough := augmenter.enough_pixels()) else examples
        self._order = functools.lru_cache(maxsize=4)(self._shuffle)

    def batches(self, first: int, places: range | None = None) -> Generator[tuple[np.ndarray, list[Any]], None, None]:
        """NHWC bytes and a truth for each image, or those at `places`, for every iteration after the `first` ones."""
        wanted = places or range(self._augmenter.settings.batch)
        threads = max(1, thread_count() - 1)
        size = ceil_div(len(wanted), threads)
        starts = range(0, len(wanted), size)
        parts = (
            (iteration, wanted[at : at + size], images, at)
            for iteration in itertools.count(first)
            for images in [self._empty(iteration, len(wanted))]
            for at in starts
        )
        with closing(prefetched(self._part, parts, 2 * len(starts), threads)) as results:
            while True:
                (images, *_), truths = zip(*itertools.islice(results, len(starts)), strict=True)
                yield images, list(itertools.chain(*truths))

    def _empty(self, iteration: int, count: int) -> np.ndarray:
        width, height = self._augmenter.input_size(self._seed, iteration)
        return np.empty((count, height, width, self._augmenter.settings.channels), np.uint8)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._examples))

    def _part(self, work: tuple[int, range, np.ndarray, int]) -> tuple[np.ndarray, list[Any]]:
        """Fills in some of a batch's images, from the given one on."""
        (iteration, places, images, first), s = work, self._augmenter.settings
        (height, width), truths = images.shape[1:3], []
        for slot, place in enumerate(places, first):
            position = iteration * s.batch + place
            epoch, turn = divmod(position, len(self._examples))
            index, chance = int(self._order(epoch)[turn]), Random(position << 64 | self._seed)
            images[slot], truth = self._augmenter.augment(self._examples, index, chance, (width, height), iteration)
            truths.append(truth)
        return images, truths
