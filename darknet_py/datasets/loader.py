"""Training batches, made ahead of time on other threads. Each is a pure function of the seed and the iteration."""

import functools
import itertools
from collections.abc import Generator
from contextlib import closing
from random import Random
from typing import Any

import cv2
import numpy as np

from darknet_py.datasets.augment_classifier import classifier_example
from darknet_py.datasets.augment_detector import DetectorAugmenter
from darknet_py.datasets.colour import random_factor, recoloured
from darknet_py.datasets.examples import Examples
from darknet_py.engine.core import Engine
from darknet_py.jit.pool import thread_count
from darknet_py.prefetch import prefetched

RESIZE_PERIOD, LARGEST_AT_END = 10, 100  # iterations


def input_size(engine: Engine, seed: int, iteration: int) -> tuple[int, int]:
    """Width and height after `iteration` iterations. With `random` they change, and are largest first and last."""
    s, head = engine.settings, engine.layout.last_head
    if not (head and head.random):
        return s.width, s.height
    limit, step, start = (
        1.4 if head.random == 1 else head.random,
        s.augmentation.resize_step,
        iteration - iteration % RESIZE_PERIOD,
    )
    largest = start == 0 or start > s.schedule.max_batches - LARGEST_AT_END
    factor = max(limit, 1 / limit) if largest else random_factor(Random(f"size {seed} {start}"), limit)
    width, height = (int(factor * side / step + 1.5) * step for side in (s.width, s.height))
    return (s.width, s.height) if factor < 1 and (width > s.width or height > s.height) else (width, height)


class Loader:
    def __init__(self, engine: Engine, examples: Examples, seed: int) -> None:
        self._engine, self._examples, self._seed = engine, examples, seed
        self._order = functools.lru_cache(maxsize=4)(self._shuffle)

    def batches(self, first: int) -> Generator[tuple[np.ndarray, list[Any]], None, None]:
        """NHWC bytes and a truth for each image, for every iteration after the `first` completed ones."""
        batch, threads = self._engine.settings.batch, max(1, thread_count() - 1)
        size = -(-batch // threads)
        starts = range(0, batch, size)
        shares = (
            (iteration, range(at, min(batch, at + size))) for iteration in itertools.count(first) for at in starts
        )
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
        stretched = [cv2.resize(image, (width, height)).reshape(height, width, -1) for image in pair]
        both = np.concatenate(np.split(recoloured(np.concatenate(stretched), s.augmentation, chance), 2), -1)
        gains = [width / flow.shape[1], height / flow.shape[0]]
        flow = cv2.resize(flow, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        if s.augmentation.flip and chance.random() < 0.5:
            both, flow, gains[0] = both[:, ::-1], flow[:, ::-1], -gains[0]
        return both, flow * np.array(gains, np.float32)
