"""The Python interface to a network."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias, overload

import numpy as np

from darknet_py import resizing
from darknet_py.detection.head import Head
from darknet_py.detection.suppression import suppress
from darknet_py.devices import open_backend
from darknet_py.engine.core import Engine
from darknet_py.errors import DarknetError
from darknet_py.formats.cfg import read_cfg
from darknet_py.formats.data import names_beside, read_names
from darknet_py.formats.images import read_image, with_channels
from darknet_py.jit.pool import thread_count
from darknet_py.layers.flow import read_flow_scale
from darknet_py.prefetch import prefetched
from darknet_py.resources import find_cfg

FilePath: TypeAlias = str | PathLike[str]
Image: TypeAlias = FilePath | np.ndarray  # a file, or [height][width][RGB] bytes


class Prediction(NamedTuple):
    class_id: int
    name: str
    probability: float


class Detection(NamedTuple):
    """The box's centre and size are fractions of the image."""

    class_id: int
    name: str
    confidence: float
    center_x: float
    center_y: float
    width: float
    height: float


class Network:
    """A Darknet network with its weights. It is safe to call from several threads."""

    def __init__(self, engine: Engine, names: Sequence[str] = ()) -> None:
        self.engine, self.names = engine, list(names)

    @classmethod
    def load(
        cls,
        cfg: FilePath,
        weights: FilePath | None = None,
        device: str = "auto",
        *,
        precision: str = "fp32",
        names: FilePath | Sequence[str] = (),
        overrides: Mapping[str, object] | None = None,
        seed: int = 0,
    ) -> Self:
        """`names` is a file or a list. `overrides` replace keys of [net]. `seed` is for random weights."""
        engine = Engine(read_cfg(find_cfg(Path(cfg)), overrides), open_backend(device, precision))
        engine.load(None if weights is None else Path(weights), seed=seed)
        names = names or names_beside(None if weights is None else Path(weights)) or ()
        return cls(engine, read_names(Path(names)) if isinstance(names, str | PathLike) else names)

    def save(self, path: FilePath) -> None:
        self.engine.save(Path(path))

    def name_of(self, class_id: int) -> str:
        return self.names[class_id] if class_id < len(self.names) else str(class_id)

    def forward(self, x: np.ndarray, layers: Iterable[int] | None = None) -> dict[int, np.ndarray]:
        """Float NCHW in, and NCHW out for every head and the last layer, or for the layers named."""
        layout, channels, x = self.engine.layout, self.engine.settings.channels, np.asarray(x)
        if x.ndim != 4 or x.shape[1] != channels or x.size == 0 or x.dtype.kind != "f":
            raise DarknetError(
                f"x must be floats of shape (images, {channels}, height, width), not {x.dtype} {x.shape}."
            )
        wanted = list(
            dict.fromkeys([layer.index for layer in (*layout.heads, layout.last)] if layers is None else layers)
        )
        if not all(-len(layout.layers) <= index < len(layout.layers) for index in wanted):
            raise DarknetError(f"layers={wanted}: this network has layers 0 to {len(layout.layers) - 1}.")
        outputs = self.engine.infer(x.astype(np.float32, copy=False).transpose(0, 2, 3, 1), wanted, activated=True)
        return {
            index: (head.activate_on_host(y) if (head := layout.layers[index].head) else y).transpose(0, 3, 1, 2)
            for index, y in zip(wanted, outputs, strict=True)
        }

    @overload
    def classify(self, image: Image, top: int = 5) -> list[Prediction]: ...
    @overload
    def classify(self, image: list[Image], top: int = 5) -> list[list[Prediction]]: ...
    def classify(self, image: Image | list[Image], top: int = 5) -> list[Prediction] | list[list[Prediction]]:
        """The `top` likeliest classes, best first; for a list of images, a list of those."""
        results = [self.likeliest(row, top) for row in self.probabilities(_listed(image))]
        return results if _several(image) else results[0]

    @overload
    def detect(self, image: Image, thresh: float = 0.25, nms: float = 0.45) -> list[Detection]: ...
    @overload
    def detect(self, image: list[Image], thresh: float = 0.25, nms: float = 0.45) -> list[list[Detection]]: ...
    def detect(
        self, image: Image | list[Image], thresh: float = 0.25, nms: float = 0.45
    ) -> list[Detection] | list[list[Detection]]:
        """Each box and class that scores above `thresh`, best first; for a list of images, a list of those."""
        results = [self.detections(rows) for _, rows in self.boxes(_listed(image), thresh, nms)]
        return results if _several(image) else results[0]

    def flow(self, first: Image, second: Image) -> np.ndarray:
        """[height][width][u, v]: how many pixels each pixel of the first image moves to reach the second."""
        self.engine.layout.require_task("flow")
        self.engine.layout.require_pictures()
        layer = [layer for layer in self.engine.layout.layers if layer.kind == "flow_loss"][-1]
        width, height = self._size
        pair = [_pixels(image, self.engine.settings.channels // 2) for image in (first, second)]
        if pair[0].shape != pair[1].shape:
            raise DarknetError(f"The two images differ in size: {pair[0].shape[1::-1]} and {pair[1].shape[1::-1]}.")
        (output,) = self._infer(resizing.stretch(np.concatenate(pair, -1), width, height)[None], [layer.index])
        to_pixels = np.divide(pair[0].shape[1::-1], self._size) / read_flow_scale(layer.section)
        return np.asarray(resizing.stretch_floats(output[0], *pair[0].shape[1::-1]) * to_pixels, np.float32)

    def likeliest(self, probabilities: np.ndarray, top: int) -> list[Prediction]:
        """Outputs beyond the named classes are left out."""
        order = np.argsort(-probabilities[: len(self.names) or None], kind="stable")[:top].tolist()
        return [Prediction(k, self.name_of(k), float(probabilities[k])) for k in order]

    def detections(self, rows: np.ndarray) -> list[Detection]:
        found = [
            Detection(int(k), self.name_of(k), float(rows[row, 5 + k]), *rows[row, :4].tolist())
            for row, k in np.argwhere(rows[:, 5:])
        ]
        return sorted(found, key=lambda detection: -detection.confidence)

    def probabilities(self, images: Iterable[Image], letter_box: bool | None = None) -> Iterator[np.ndarray]:
        """The last layer's output for each image, as it becomes ready.

        By default an image's centre is cropped, except for weights from 2016: their Darknet showed them all of it.
        """
        whole = self.engine.weights_from_2016 if letter_box is None else letter_box
        fit = resizing.letterbox if whole else resizing.centre_crop
        self.engine.layout.require_task("classify")
        for _, (output,) in self._stream(images, fit, [self.engine.layout.last.index]):
            yield output.transpose(2, 0, 1).ravel()

    def boxes(
        self, images: Iterable[Image], thresh: float, nms: float, letter_box: bool = False, nms_in_pixels: bool = False,
        on_raw: Callable[[np.ndarray, Sequence[np.ndarray]], None] | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:  # fmt: skip
        """For each image as it becomes ready: its pixels, and rows of x, y, w, h, objectness and class scores.

        `on_raw` is first shown the pixels and each head's raw input.
        """
        heads: list[Head] = [layer.head for layer in self.engine.layout.layers if layer.head]
        self.engine.layout.require_task("detect")
        letter_box = letter_box or self.engine.settings.letter_box
        fit = resizing.letterbox if letter_box else resizing.stretch
        for pixels, outputs in self._stream(images, fit, [head.index for head in heads]):
            if on_raw:
                on_raw(pixels, outputs)
            rows = np.concatenate([head.candidates(raw, thresh) for head, raw in zip(heads, outputs, strict=True)])
            if letter_box:
                resizing.undo_letterbox(rows, (pixels.shape[1], pixels.shape[0]), self._size)
            unit = np.tile(pixels.shape[1::-1], 2) if nms_in_pixels else 1
            rows[:, :4] *= unit
            suppress(rows, nms, heads[-1].nms_kind, heads[-1].beta_nms)
            rows[:, :4] /= unit
            yield pixels, rows[rows[:, 5:].any(1)]

    @property
    def _size(self) -> tuple[int, int]:
        return self.engine.settings.width, self.engine.settings.height

    def _infer(self, batch: np.ndarray, layers: list[int]) -> list[np.ndarray]:
        outputs = self.engine.infer(batch, layers)
        if not all(np.isfinite(output).all() for output in outputs):
            raise DarknetError(
                "The network's output is NaN or infinite: the weights are damaged, or from a run that diverged."
            )
        return outputs

    def _stream(
        self, images: Iterable[Image], fit: Callable[[np.ndarray, int, int], np.ndarray], layers: list[int]
    ) -> Iterator[tuple[np.ndarray, Sequence[np.ndarray]]]:
        """Each image's pixels and outputs. Other threads decode the next batch while this one runs."""

        def prepare(image: Image) -> tuple[np.ndarray, np.ndarray]:
            pixels = _pixels(image, 3)
            return pixels, fit(with_channels(pixels, self.engine.settings.channels), *self._size)

        self.engine.layout.require_pictures()
        if isinstance(images, Sequence) and len(images) == 1:
            pixels, x = prepare(images[0])
            yield pixels, [output[0] for output in self._infer(x[None], layers)]
            return
        size = min(self.engine.batch_size, 16)
        prepared = prefetched(prepare, images, size, thread_count())
        while batch := list(islice(prepared, size)):
            outputs = self._infer(np.stack([x for _, x in batch]), layers)
            yield from zip((pixels for pixels, _ in batch), zip(*outputs, strict=True), strict=True)


def _several(image: Image | list[Image]) -> bool:
    return isinstance(image, list | tuple)


def _listed(image: Image | list[Image]) -> list[Image]:
    return list(image) if isinstance(image, list | tuple) else [image]


def _pixels(image: Image, channels: int) -> np.ndarray:
    if isinstance(image, str | PathLike):
        return read_image(Path(image), channels)
    pixels = np.atleast_3d(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        raise DarknetError(
            f"An image must be a path or a uint8 array (height, width, RGB), not {pixels.dtype} {pixels.shape}."
        )
    return with_channels(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3], channels)
