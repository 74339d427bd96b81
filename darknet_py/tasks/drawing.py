"""Labelled boxes, in any script."""

import colorsys
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from darknet_py.support.errors import remark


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
    runs: list[tuple[str, ImageFont.FreeTypeFont | ImageFont.ImageFont]] = [(text, ImageFont.load_default(size))]
    if not text.isascii():
        runs = [("".join(run), ImageFont.truetype(path, size)) for path, run in itertools.groupby(text, font_for)]
    mask = Image.new("L", (round(sum(font.getlength(run) for run, font in runs)) + size // 2, round(1.4 * size)))
    x = size / 4
    for run, font in runs:
        ImageDraw.Draw(mask).text((x, 1.05 * size), run, 255, font, anchor="ls")
        x += font.getlength(run)
    return mask


def draw_boxes(pixels: np.ndarray, boxes: Sequence[tuple[int, str, Sequence[float]]]) -> np.ndarray:
    """A copy with each (class, label, [cx, cy, w, h] as fractions) drawn. Earlier boxes get the best label places."""
    picture = Image.fromarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels)
    pen, (width, height) = ImageDraw.Draw(picture), picture.size
    size, outlines = max(11, round((width + height) / 85)), []
    for class_id, _, (x, y, w, h) in boxes:
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + class_id * 0.618034) % 1, 0.62, 1))
        corners = np.clip([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 0, 1) * ((width - 1, height - 1) * 2)
        outlines.append((colour, corners.round().astype(int).tolist()))
        pen.rectangle(outlines[-1][1], outline=colour, width=max(2, size // 6))
    tags: list[tuple[int, int, int, int]] = []
    for (_, label, _), (colour, (left, top, _, bottom)) in zip(boxes, outlines, strict=True):
        mask = _lettering(label, size)
        w, h, x = mask.width, mask.height, max(0, min(left, width - mask.width))
        places = [(x, y, x + w, y + h) for y in (top - h, top, bottom - h, bottom, top + h) if 0 <= y <= height - h]
        tags.append(min(places or [(x, 0, x + w, h)], key=lambda place: sum(_meet(place, tag) for tag in tags)))
        picture.paste(colour, tags[-1])
        picture.paste((0, 0, 0), tags[-1], mask)
    return np.array(picture)


def _meet(a: Sequence[int], b: Sequence[int]) -> int:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def draw_caption(strip: np.ndarray, text: str) -> None:
    """In white, at the left of a dark strip."""
    mask = np.asarray(_lettering(text.encode(errors="replace").decode(), 13))[: strip.shape[0], : strip.shape[1], None]
    np.maximum(strip[: mask.shape[0], : mask.shape[1]], mask, out=strip[: mask.shape[0], : mask.shape[1]])
