"""Training batches, made ahead of time on other threads. Each is a pure function of the seed and the iteration."""

import functools
import itertools
from collections.abc import Generator
from contextlib import closing
from random import Random
from typing import Any

import numpy as np

from darknet_py.datasets.augment_classifier import classifier_example
from darknet_py.datasets.augment_detector import DetectorAugmenter
from darknet_py.datasets.colour import random_factor, recoloured
from darknet_py.datasets.examples import Examples
from darknet_py.engine.core import Engine
from darknet_py.jit.pool import thread_count
from darknet_py.prefetch import prefetched
from darknet_py.resizing import stretch, stretch_floats
from darknet_py.rounding import ceil_div

RESIZE_PERIOD, LARGEST_AT_END = 10, 100  # iterations


def _largest_factor(engine: Engine) -> float:
    """Of `random` in the last head; 0 without it."""
    random = engine.layout.last_head.random if engine.layout.last_head else 0
    return 1.4 if random == 1 else random and max(random, 1 / random)


def _scaled_size(engine: Engine, factor: float) -> tuple[int, int]:
    s, step = engine.settings, engine.settings.augmentation.resize_step
    width, height = (int(factor * side / step + 1.5) * step for side in (s.width, s.height))
    return (s.width, s.height) if factor < 1 and (width > s.width or height > s.height) else (width, height)


def possible_sizes(engine: Engine) -> list[tuple[int, int]]:
    """Those that `random` can draw."""
    limit = _largest_factor(engine)
    return sorted({_scaled_size(engine, factor) for factor in np.linspace(1 / limit, limit, 500)}) if limit else []


def input_size(engine: Engine, seed: int, iteration: int) -> tuple[int, int]:
    """Width and height after `iteration` iterations. With `random` they change, and are largest first and last."""
    s = engine.settings
    limit = _largest_factor(engine)
    start = iteration - iteration % RESIZE_PERIOD
    if not limit:
        return s.width, s.height
    largest = start == 0 or start > s.schedule.max_batches - LARGEST_AT_END
    return _scaled_size(engine, limit if largest else random_factor(Random(f"size {seed} {start}"), limit))


class Loader:
    def __init__(self, engine: Engine, examples: Examples, seed: int) -> None:
        self._engine, self._examples, self._seed = engine, examples, seed
        self._order = functools.lru_cache(maxsize=4)(self._shuffle)

    def batches(self, first: int, places: range | None = None) -> Generator[tuple[np.ndarray, list[Any]], None, None]:
        """NHWC bytes and a truth for each image, or those at `places`, for every iteration after the `first` ones."""
        wanted = places or range(self._engine.settings.batch)
        threads = max(1, thread_count() - 1)
        size = ceil_div(len(wanted), threads)
        starts = range(0, len(wanted), size)
        shares = ((iteration, wanted[at : at + size]) for iteration in itertools.count(first) for at in starts)
        with closing(prefetched(self._share, shares, 2 * len(starts), threads)) as results:
            while True:
                images, truths = zip(*itertools.islice(results, len(starts)), strict=True)
                yield images[0] if len(images) == 1 else np.concatenate(images), list(itertools.chain(*truths))

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._examples))

    def _share(self, work: tuple[int, range]) -> tuple[np.ndarray, list[Any]]:
        (iteration, places), s = work, self._engine.settings
        width, height = input_size(self._engine, self._seed, iteration)
        images, truths = np.empty((len(places), height, width, s.channels), np.uint8), []
        for slot, place in enumerate(places):
            position = iteration * s.batch + place
            epoch, turn = divmod(position, len(self._examples))
            images[slot], truth = self._example(
                int(self._order(epoch)[turn]), Random(position << 64 | self._seed), width, height
            )
            truths.append(truth)
        return images, truths

    def _example(self, index: int, chance: Random, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
        layout, s = self._engine.layout, self._engine.settings
        if head := layout.last_head:
            return DetectorAugmenter(self._examples, s.augmentation, head, s.letter_box, chance, width, height).example(
                index
            )
        if layout.task == "classify":
            return classifier_example(self._examples, index, s.augmentation, chance, width, height, layout.classes)

        *pair, flow = self._examples.load(index)
        gains = [width / flow.shape[1], height / flow.shape[0]]
        if gains != [1, 1]:  # with the resize of inference, since a flow depends on fine detail
            pair = [(stretch(image, width, height) * 255 + 0.5).astype(np.uint8) for image in pair]
            flow = stretch_floats(flow, width, height)
        both = np.concatenate(np.split(recoloured(np.concatenate(pair), s.augmentation, chance), 2), -1)
        if s.augmentation.flip and chance.random() < 0.5:
            both, flow, gains[0] = both[:, ::-1], flow[:, ::-1], -gains[0]
        return both, flow * np.array(gains, np.float32)
