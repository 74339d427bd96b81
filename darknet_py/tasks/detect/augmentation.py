"""A detector's training examples: a jittered window, flip, colour, blur and noise, perhaps as a mosaic or a blend."""

from dataclasses import dataclass
from random import Random

import cv2
import numpy as np

from darknet_py.datasets.colour import blended, blurred, noisy, random_cut, recoloured
from darknet_py.datasets.examples import Examples
from darknet_py.heads.head import Head
from darknet_py.layers.settings import Settings
from darknet_py.tasks.detect.tiles import Window, truth_in

Region = tuple[slice, slice]  # rows and columns of the network's input
AROUND_AN_OBJECT = 0.75  # the share of tiles. The others lie anywhere
LEAST_SHOWN = 0.3  # of a box that a tile cuts, or it is not asked for


@dataclass
class DetectorAugmenter:
    examples: Examples
    settings: Settings
    head: Head  # the last, which has jitter and resize
    chance: Random
    width: int
    height: int

    def __post_init__(self) -> None:
        self.options = self.settings.augmentation

    def example(self, index: int, iteration: int) -> tuple[np.ndarray, np.ndarray]:
        """The image, and rows of class, cx, cy, w, h."""
        a = self.options
        chance = self.chance
        whole = (slice(0, self.height), slice(0, self.width))
        mixed = (a.mosaic or a.mixup) and not 0 < a.mosaic_until <= iteration and chance.random() < 0.5
        if mixed and a.mosaic:
            regions = random_cut(chance, self.width, self.height)
            indices = [index, *(self._other() for _ in range(3))]
            parts = [
                self._view(i, region, quadrant)
                for quadrant, (i, region) in enumerate(zip(indices, regions, strict=True))
            ]
            image = np.empty((self.height, self.width, parts[0][0].shape[2]), np.uint8)
            for region, (pixels, _) in zip(regions, parts, strict=True):
                image[region] = pixels
        else:
            parts = [self._view(i, whole) for i in ([index, self._other()] if mixed else [index])]
            image = blended(parts[0][0], parts[1][0]) if mixed else parts[0][0]
        boxes = np.concatenate([boxes for _, boxes in parts])
        return image, boxes[chance.sample(range(len(boxes)), len(boxes))]

    def _other(self) -> int:
        return self.chance.randrange(len(self.examples))

    def _insets(self, size: np.ndarray) -> np.ndarray:
        """[left and top, right and bottom][x, y] in pixels of the image. A negative inset extends it."""
        chance, jitter, resize = self.chance, self.head.jitter, self.head.resize
        low, high = ((1 - resize) / 2, (1 - 1 / resize) / 2) if resize > 1 else ((1 - 1 / resize) / 2, 0)
        zooms = chance.uniform(low, high), chance.uniform(low, high)
        insets = np.trunc([[zoom + chance.uniform(-jitter, jitter) for _ in "xy"] for zoom in zooms] * size)
        if self.settings.letter_box:
            network = np.array([self.width, self.height])
            insets -= (network * (size / network).max() - size) / 2
        return np.asarray(insets - np.maximum(0, insets.sum(0) - 0.9 * size) / 2)  # a tenth of the image at least

    def _tile(self, image: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A window of the network's size, most often around an object, and what it shows of the boxes."""
        chance, size = self.chance, np.array(image.shape[1::-1])
        extent, place = np.minimum(size, (self.width, self.height)), np.array([chance.random(), chance.random()])
        corner = place * (size - extent)
        if len(boxes) and chance.random() < AROUND_AN_OBJECT:
            corner = boxes[chance.randrange(len(boxes)), 1:3] * size - place * extent
        (left, top), (width, height) = corner.clip(0, size - extent).round().astype(int), extent
        window = Window(np.divide((left, top), size), extent / size, level=0)
        rows = truth_in(window, boxes)
        shown = (rows[:, 3:] * window.size).prod(1) / np.maximum(boxes[:, 3:].prod(1), 1e-12)
        rows = rows[(shown > 0) & ((shown >= LEAST_SHOWN) | (rows[:, 3:].max(1) > 0.5))]  # or is too large for a tile
        return image[top : top + height, left : left + width], rows

    def _view(self, index: int, region: Region, quadrant: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """What `region` shows of an augmented image, and its boxes. A quadrant shows the image's opposite corner."""
        image = self.examples.load(index)
        boxes = self.examples.truth[index]
        if self.settings.tiles:
            image, boxes = self._tile(image, boxes)
        network = np.array([self.width, self.height])
        size = np.array(image.shape[1::-1])
        corner = np.array([region[1].start, region[0].start])
        extent = np.array([region[1].stop, region[0].stop]) - corner
        insets = self._insets(size)
        scale = network / (size - insets.sum(0))
        start = -insets[0] * scale  # where the image's top left corner lands, before any flip
        if quadrant is not None:
            before_cut = np.array([quadrant % 2 == 0, quadrant < 2])
            if self.chance.random() < 0.5:  # the insets go to the outer sides
                start = np.where(before_cut, network - size * scale, 0)
            # The window moves inward past any border at the cut, as far as the augmented image allows.
            border = np.clip(np.where(before_cut, network - start - size * scale, start), 0, network - extent)
            start = start + np.where(before_cut, extent - network + border, corner - border)
        if self.options.flip and self.chance.random() < 0.5:
            start[0], scale[0] = start[0] + size[0] * scale[0], -scale[0]

        shift = start - corner + (scale - 1) / 2  # between pixel centres
        matrix = np.array([[scale[0], 0, shift[0]], [0, scale[1], shift[1]]])
        ground = cv2.mean(image[::8, ::8])
        pixels = cv2.warpAffine(image, matrix, extent.clip(1).tolist(), borderValue=ground).reshape(
            -1, max(extent[0], 1), image.shape[2]
        )
        edges = np.sort([(boxes[:, 1:3] + side * boxes[:, 3:]) * size * scale + start for side in (-0.5, 0.5)], 0)
        visible = ((edges[1] > corner) & (edges[0] < corner + extent)).all(1)
        edges = edges.clip(*((corner, corner + extent) if self.options.mosaic_bound else (0, network)))
        kept = visible & (edges[1] - edges[0] >= 1).all(1)
        edges = edges[:, kept]
        moved = np.column_stack([boxes[kept, 0], edges.mean(0) / network, (edges[1] - edges[0]) / network])
        return self._retouch(pixels, edges - corner)[: extent[1], : extent[0]], moved.astype(np.float32)

    def _retouch(self, pixels: np.ndarray, edges: np.ndarray) -> np.ndarray:
        a, pixels = self.options, recoloured(pixels, self.options, self.chance)
        blur = self.chance.choice((0, 1, a.blur)) if a.blur else 0
        if blur == 1:  # the background only
            sharp, pixels = pixels, blurred(pixels, 17)
            for left, top, right, bottom in np.hstack([*edges]).clip(0).round().astype(int):
                pixels[top:bottom, left:right] = sharp[top:bottom, left:right]
        elif blur:
            pixels = blurred(pixels, int(min(blur, (edges[1] - edges[0]).min(initial=8 * blur) / 8)))
        if a.gaussian_noise and self.chance.random() < 0.5:
            pixels = noisy(pixels, min(a.gaussian_noise, 127), self.chance)
        return pixels
