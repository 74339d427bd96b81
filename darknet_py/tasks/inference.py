"""Takes users' images through a network: decoding and fitting them ahead, in batches, with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import batched, chain, islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from darknet_py.datasets.shelf import LARGE_PHOTO, Shelf
from darknet_py.engine.core import Engine
from darknet_py.engine.inference_plan import Outputs, all_finite
from darknet_py.formats.images import as_bytes, read_image, with_channels, without_alpha
from darknet_py.formats.paths import FilePath
from darknet_py.support.errors import DarknetError
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import prefetched

if TYPE_CHECKING:
    import PIL.Image

type Image = FilePath | np.ndarray | PIL.Image.Image  # an array is [height][width][RGB] bytes
Fit = Callable[[np.ndarray, int, int], np.ndarray]
OnError = Callable[[DarknetError], None]

LONGEST_BATCH = 16  # images, on a CPU. As many again are prepared meanwhile
HELD_BYTES = 128 << 20  # of the images in one batch


class Inferred(NamedTuple):
    source: Image
    size: tuple[int, int]  # width, height
    held: np.ndarray | None  # its pixels, if they were wanted and are small enough to keep
    outputs: Sequence[Any] = ()  # an array for each layer, or Slots; or with tiles, the Tiles

    def pixels(self) -> np.ndarray:
        return pixels_of(self.source) if self.held is None else self.held


def held_if_small(pixels: np.ndarray) -> np.ndarray | None:
    return pixels if pixels.nbytes <= HELD_BYTES // LONGEST_BATCH else None


def pixels_of(image: Image, channels: int = 3) -> np.ndarray:
    if isinstance(image, str | PathLike):
        return read_image(Path(image), channels)
    if not isinstance(image, np.ndarray) and hasattr(image, "getexif"):  # Pillow's, known without importing it
        image = _from_pillow(image)
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        raise DarknetError(
            "An image must be a path, a Pillow image or a uint8 array (height, width, RGB), "
            f"not {pixels.dtype} {pixels.shape}."
        )
    pixels = pixels.repeat(3, 2) if pixels.shape[2] == 1 else without_alpha(pixels) if pixels.shape[2] == 4 else pixels
    return with_channels(pixels, channels)


def _from_pillow(image: "PIL.Image.Image") -> np.ndarray:
    """As its file would be read."""
    from PIL import ImageOps

    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):
        values = np.asarray(upright)
        deep = values.dtype.kind != "f" and 0 <= values.min() <= values.max() < 1 << 16
        return as_bytes(np.atleast_3d(values.astype(np.uint16) if deep else values), "The Pillow image")
    return np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))


def finite(outputs: Outputs) -> Outputs:
    if not all_finite(outputs):
        raise DarknetError(
            "The network's output is NaN or infinite: the weights are damaged, or from a run that diverged."
        )
    return outputs


def stream(
    engine: Engine,
    images: Iterable[Image],
    fit: Fit,
    layers: Sequence[int],
    hold_pixels: bool = False,
    on_error: OnError | None = None,
    shelf: Shelf | None = None,
    thresh: float | None = None,
) -> Iterator[Inferred]:
    """In order, as each becomes ready. With `on_error`, an image that cannot be read goes there and is skipped.

    A `shelf` keeps the inputs of large photos under their paths, for the next time. No box under `thresh` is wanted.
    """
    s = engine.settings

    def prepare(image: Image) -> tuple[Inferred, np.ndarray] | DarknetError:
        if shelf and (x := shelf.get(image)) is not None and (sides := shelf.get((image, "size"))) is not None:
            return Inferred(image, tuple(sides.tolist()), None), x
        try:
            pixels = pixels_of(image)
        except DarknetError as error:
            return error
        held = held_if_small(pixels) if hold_pixels else None
        size = pixels.shape[1], pixels.shape[0]
        x = fit(with_channels(pixels, s.channels), s.width, s.height)
        if shelf and size[0] * size[1] > LARGE_PHOTO:
            shelf.put(image, x)
            shelf.put((image, "size"), np.array(size))
        return Inferred(image, size, held), x

    def begin(prepared: Iterable[tuple[Inferred, np.ndarray] | DarknetError]) -> Iterable[Inferred]:
        batch = []
        for item in prepared:
            if not isinstance(item, DarknetError):
                batch.append(item)
            elif on_error:
                on_error(item)
            else:
                raise item
        if not batch:
            return ()
        wait = engine.begin(np.stack([x for _, x in batch]) if batch[1:] else batch[0][1][None], layers, False, thresh)
        return _answered([item for item, _ in batch], wait)

    if isinstance(images, Sequence) and len(images) <= 1:
        yield from begin(map(prepare, images))
        return
    rest = iter(images)
    first = list(islice(rest, 1))
    # Arrays that are made as they are asked for, such as a video's frames, are held until they are done.
    frame_bytes = 1 if isinstance(images, Sequence) or not first else getattr(first[0], "nbytes", 1)
    apart, under_way = engine.backend.apart, deque[Iterable[Inferred]]()
    count = max(1, min(engine.batch_size, engine.batch_size if apart else LONGEST_BATCH, HELD_BYTES // frame_bytes))
    with closing(prefetched(prepare, chain(first, rest), count, thread_count())) as ready:
        for part in batched(ready, count):
            under_way.append(begin(part))
            if len(under_way) > apart:  # a GPU has the next batch to work on meanwhile
                yield from under_way.popleft()
    yield from chain(*under_way)


def _answered(batch: list[Inferred], wait: Callable[[], Outputs]) -> Iterator[Inferred]:
    yield from (item._replace(outputs=own) for item, *own in zip(batch, *finite(wait()), strict=True))
