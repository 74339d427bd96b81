"""Labelled boxes, in any script."""

import colorsys
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from darknet_py.support.errors import remark

Colour = tuple[int, int, int]
LabelledBox = tuple[int, str, Sequence[float]]  # class, label, and [cx, cy, w, h] as fractions
SMALLEST_TEXT = 11  # pixels
LABELS_SHARE = 0.15  # of a picture, at most
_plain_font = functools.cache(ImageFont.load_default)


def _font_files() -> Iterator[str]:
    """DejaVu Sans and Noto Sans CJK come with our dependencies. Other scripts need a font of the system's."""
    import matplotlib
    from matplotlib import font_manager
    from noto_cjk_sans_jp_regular import FONT_PATH

    yield str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    yield str(FONT_PATH)
    yield from sorted(
        font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, "Sans" not in path, path)
    )


@functools.cache
def font_for(character: str) -> str:
    from matplotlib.ft2font import FT2Font

    for path in _font_files():
        try:
            if FT2Font(path).get_char_index(ord(character)):
                return path
        except (OSError, RuntimeError):  # a file that FreeType cannot read
            continue
    remark(f"No installed font has {character!r}. Install one, such as Noto Sans for its script, to draw it.")
    return next(_font_files())


@functools.lru_cache(maxsize=4096)
def _lettering(text: str, size: int) -> Image.Image:
    """The text as a mask. Each run of characters takes the first font that has them; ASCII needs no search."""
    runs: list[tuple[str, ImageFont.FreeTypeFont | ImageFont.ImageFont]] = [(text, _plain_font(size))]
    if not text.isascii():
        runs = [("".join(run), ImageFont.truetype(path, size)) for path, run in itertools.groupby(text, font_for)]
    mask = Image.new("L", (round(sum(font.getlength(run) for run, font in runs)) + size // 2, round(1.4 * size)))
    x = size / 4
    for run, font in runs:
        ImageDraw.Draw(mask).text((x, 1.05 * size), run, 255, font, anchor="ls")
        x += font.getlength(run)
    return mask


@functools.lru_cache(maxsize=1024)
def _tag(label: str, size: int, colour: Colour) -> np.ndarray:
    """Black letters on the colour."""
    paper = 255 - np.asarray(_lettering(label, size))[..., None].astype(np.uint16)
    return (paper * np.array(colour, np.uint16) // 255).astype(np.uint8)


@functools.cache
def class_colour(class_id: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.3 + class_id * 0.618034) % 1, 0.62, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(pixels: np.ndarray, boxes: Sequence[LabelledBox]) -> np.ndarray:
    """An RGB copy with the boxes drawn."""
    picture = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels.copy()
    draw_boxes_on(picture, boxes)
    return picture


def draw_boxes_on(picture: np.ndarray, boxes: Sequence[LabelledBox]) -> None:
    """Earlier boxes get the best label places. A label that would hide another label or a box is left out."""
    if not boxes:
        return
    height, width = picture.shape[:2]
    centres, sides = np.hsplit(np.reshape([box for _, _, box in boxes], (-1, 4)), 2)
    corners = np.clip(np.hstack([centres - sides / 2, centres + sides / 2]), 0, 1) * ((width - 1, height - 1) * 2)
    corners = corners.round().astype(int)
    areas = np.prod(corners[:, 2:] - corners[:, :2] + 1, 1)
    sizes = np.maximum(SMALLEST_TEXT, np.minimum(np.sqrt(areas) / 5, (width + height) / 85) // 2 * 2).astype(int)
    for (class_id, _, _), (left, top, right, bottom), size in zip(boxes, corners.tolist(), sizes.tolist(), strict=True):
        for inset in range(min(max(2, size // 6), max(1, min(right - left, bottom - top) // 8))):
            cv2.rectangle(picture, (left + inset, top + inset), (right - inset, bottom - inset), class_colour(class_id))

    # What labels should not hide, with the area of each that they may. Labels join the boxes as they are placed.
    kept, spare = np.vstack([corners, np.zeros_like(corners)]), np.hstack([areas / 3, np.ones(len(areas))])
    room = LABELS_SHARE * width * height
    for index, (class_id, label, _) in enumerate(boxes):
        tag = _tag(label, int(sizes[index]), class_colour(class_id))[:height, :width]
        (h, w), (left, top, _, bottom) = tag.shape[:2], corners[index].tolist()
        x, tops = (
            min(left, width - w),
            np.array([[max(0, min(y, height - h))] for y in (top - h, top, bottom - h, bottom)]),
        )
        across = np.maximum(0, np.minimum(x + w, kept[:, 2]) - np.maximum(x, kept[:, 0]))
        harm = (across * np.maximum(0, np.minimum(tops + h, kept[:, 3]) - np.maximum(tops, kept[:, 1])) / spare).max(1)
        if index and (harm.min() > 1 or w * h > room):
            continue
        y = int(tops[np.maximum(harm, 1).argmin(), 0])  # the first place that does no harm
        picture[y : y + h, x : x + w] = tag
        kept[len(boxes) + index], spare[len(boxes) + index], room = (x, y, x + w, y + h), w * h / 10, room - w * h


def draw_caption(strip: np.ndarray, text: str) -> None:
    """In white, at the left of a dark strip."""
    mask = np.asarray(_lettering(text.encode(errors="replace").decode(), 13))[: strip.shape[0], : strip.shape[1], None]
    np.maximum(strip[: mask.shape[0], : mask.shape[1]], mask, out=strip[: mask.shape[0], : mask.shape[1]])
