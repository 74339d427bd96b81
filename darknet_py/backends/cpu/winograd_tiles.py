"""How Winograd cuts an image into tiles of 4x4 outputs, and turns their pixels into points."""

from typing import NamedTuple

from darknet_py.backends.cpu.winograd_transforms import Transform, both_sides, input_to_points, strided_input_to_points
from darknet_py.jit.simd import LANES, Floats, load, local_vectors, outlined, prefetch, splat, store, unrelated
from darknet_py.plan.correlation import Geometry
from darknet_py.support.rounding import ceil_div

POINTS = 36  # of a tile of weights; at stride 1, of any tile
SKEW = 16  # floats between the points' planes, which would otherwise share a few cache sets


def tiles_along(side: int, dilation: int) -> int:
    """With a dilation d, a tile takes every d-th pixel, and d tiles interleave."""
    return side // (4 * dilation) * dilation + min(side % (4 * dilation), dilation)


def overhang(g: Geometry) -> tuple[int, int]:
    """By how many rows the tiles start above the image and end below it.

    Only a tile's first row of outputs needs its first row of points, and only its last the last. So where the tiles
    overhang by two or more, one row goes to the top, and points are saved at both ends.
    """
    spare = -g.out_height % 4 if g.step_y == 1 else 0
    return spare // 2, spare - spare // 2


def tile_count(g: Geometry) -> int:
    return g.images * tiles_along(g.out_height, g.step_y) * tiles_along(g.out_width, g.step_x)


def point_sides(g: Geometry) -> tuple[int, int]:
    """How many points a tile's inputs have along a side, and how many its sums."""
    return (6, 6) if g.stride_x == 1 else (9, 5)


def locate(g: Geometry, tile: int) -> tuple[int, int, int]:
    """A tile's image, and its first output row and column."""
    line, j = divmod(tile, tiles_along(g.out_width, g.step_x))
    image, i = divmod(line, tiles_along(g.out_height, g.step_y))
    if g.step_x == 1:
        return image, 4 * i - overhang(g)[0], 4 * j
    return image, 4 * i - 3 * (i % g.step_y), 4 * j - 3 * (j % g.step_x)


class Square(NamedTuple):
    """Pixels `step` apart from (top, left) of an image, over whose edge they may hang."""

    image: Floats
    height: int
    width: int
    pixel: int  # floats from one to the next
    top: int
    left: int
    step: int


def transform_tile(transform: Transform, side: int, square: Square, channels: int, points: Floats, plane: int) -> None:
    """points[point * plane + channel] from a square of `side` pixels."""
    image, height, width, pixel, top, left, step = square
    corner = image + (top * width + left) * pixel
    outputs, advance = (9, 8) if side == 9 else (6, 4)  # points along a side, and pixels from tile to tile
    down = step * width * pixel
    across = step * pixel
    if top >= 0 and left >= 0 and top + (side - 1) * step < height and left + (side - 1) * step < width:
        for c in range(0, channels, LANES):
            ahead = unrelated(corner + (c + (side + advance) * across))  # the tile after the next
            for _ in range(side):
                for j in range(advance):
                    prefetch(ahead + j * across)
                ahead = unrelated(ahead + down)
            both_sides(transform, side, outputs, corner + c, down, across, points + c, plane)
        return
    padded = local_vectors()
    for index in range(side * side):
        store(padded + index * LANES, splat(0.0))
    first_i, end_i = max(0, ceil_div(-top, step)), min(side, ceil_div(height - top, step))
    first_j, end_j = max(0, ceil_div(-left, step)), min(side, ceil_div(width - left, step))
    for c in range(0, channels, LANES):
        for i in range(first_i, end_i):
            for j in range(first_j, end_j):
                store(padded + (i * side + j) * LANES, load(corner + (i * down + j * across + c)))
        both_sides(transform, side, outputs, padded, side * LANES, LANES, points + c, plane)


@outlined
def transform_inputs(
    g: Geometry, x: Floats, first: int, count: int, channels: int, points: Floats, pitch: int, plane: int
) -> None:
    """points[point][tile][channel] for `count` tiles from `first`."""
    for t in range(count):
        index, i, j = locate(g, first + t)
        square = Square(
            image=x + index * g.in_height * g.in_width * g.in_pitch,
            height=g.in_height,
            width=g.in_width,
            pixel=g.in_pitch,
            top=i * g.stride_y + g.origin_y,
            left=j * g.stride_x + g.origin_x,
            step=g.step_x,
        )
        if g.stride_x == 1:
            transform_tile(input_to_points, 6, square, channels, points + t * pitch, plane)
        else:
            transform_tile(strided_input_to_points, 9, square, channels, points + t * pitch, plane)
