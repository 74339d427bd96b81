"""A checked list of images with their truth."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from darknet_py.datasets.shelf import LARGE_PHOTO, Shelf

CACHE_BYTES = 512 << 20


@dataclass
class Examples:
    paths: Sequence[str]  # for a flow, of the first images
    truth: Sequence[Any]  # for each: a class, rows of boxes, or the paths of the second image and the .flo
    decode: Callable[[int], Any]  # its pixels; for a flow, both images and the flow
    on_disk: bool = False
    # These are known once every image has been decoded.
    total_bytes: int = 0
    sizes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))  # [image][width, height]
    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of each one's pixels
    shelf: Shelf | None = None  # for the network's inputs from large photos, if they will be wanted again
    _decoded: dict[int, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int) -> Any:
        """A set that fits in CACHE_BYTES is decoded once. Callers must not change what they get."""
        if index in self._decoded:
            return self._decoded[index]
        pixels = self.decode(index)
        if 0 < self.total_bytes <= CACHE_BYTES:
            self._decoded[index] = pixels
        return pixels

    def part(self, indices: range) -> "Examples":
        paths, truth = (values[indices.start : indices.stop] for values in (self.paths, self.truth))
        return Examples(paths, truth, lambda index: self.load(indices[index]), self.on_disk, shelf=self.shelf)

    def shrunk(self, enough: tuple[int, int]) -> "Examples":
        """Its large photos are decoded once, and brought down until a side meets `enough` (width, height).

        The pixels are the same whether or not they could be kept, so runs stay repeatable.
        """
        shelf = Shelf()

        def load(index: int) -> np.ndarray:
            if (pixels := shelf.get(index)) is not None:
                return pixels
            height, width, channels = (pixels := np.asarray(self.load(index))).shape
            if width * height > LARGE_PHOTO:
                if (factor := max(enough[0] / width, enough[1] / height)) < 1:
                    # Not averaged: inference samples a photo too, and the network should meet the same grain.
                    size = round(width * factor), round(height * factor)
                    pixels = cv2.resize(pixels, size).reshape(size[1], size[0], channels)
                shelf.put(index, pixels)
            return pixels

        return Examples(self.paths, self.truth, load, self.on_disk)

    def class_counts(self, classes: int) -> np.ndarray:
        labels = np.concatenate(self.truth)[:, 0] if np.ndim(self.truth[0]) else np.array(self.truth)
        return np.bincount(labels.astype(int), minlength=classes)

    def fingerprint(self) -> str:
        """Changes with the images, their order and their truth, but not when the files move."""
        whole = hashlib.sha256(self.digests.tobytes())
        if isinstance(self.truth[0], np.ndarray):
            whole.update(np.concatenate(self.truth).tobytes() + np.array(list(map(len, self.truth))).tobytes())
        elif isinstance(self.truth[0], int):
            whole.update(np.array(self.truth).tobytes())
        return whole.hexdigest()[:16]
