"""A checked list of images with their truth."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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
        return Examples(paths, truth, lambda index: self.load(indices[index]), self.on_disk)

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
