"""The transforms of Winograd's F(4x4, 3x3), on vectors of channels (Lavin and Gray, 2015).

    y = At [(G w Gt) * (Bt x B)] A          dw = Gt [sum over tiles of (Bt x B) * (A dy At)] G

Each function is one side of one of these, from x[i * x_step] to y[i * y_step].

At stride 2, a side's five even pixels meet the outer taps: that is F(4, 2), at the points 2, 0, 1, -1 and infinity.
Its four odd pixels meet the middle tap, and are recast so that their products add to the last four of those points.
"""

from collections.abc import Callable

from darknet_py.jit.simd import LANES, Floats, load, local_vectors, store, unrelated

Transform = Callable[[Floats, int, Floats, int], None]


def input_to_points(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """Bt: 6 pixels to 6 points."""
    x1 = load(x + x_step)
    x2 = load(x + 2 * x_step)
    x3 = load(x + 3 * x_step)
    x4 = load(x + 4 * x_step)
    even_near, odd_near, even_far, odd_far = x4 - 4.0 * x2, x3 - 4.0 * x1, x4 - x2, x3 - x1
    store(y, 4.0 * load(x) + (even_near - x2))
    store(y + y_step, even_near + odd_near)
    store(y + 2 * y_step, even_near - odd_near)
    store(y + 3 * y_step, even_far + 2.0 * odd_far)
    store(y + 4 * y_step, even_far - 2.0 * odd_far)
    store(y + 5 * y_step, load(x + 5 * x_step) - (odd_near + 4.0 * x3))


def weights_to_points(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """G: 3 taps to 6 points."""
    x0, x1, x2 = load(x), load(x + x_step), load(x + 2 * x_step)
    near, far = (x0 + x2) * (-1 / 6), x0 * (1 / 24) + x2 * (1 / 6)
    store(y, 0.25 * x0)
    store(y + y_step, near - x1 * (1 / 6))
    store(y + 2 * y_step, near + x1 * (1 / 6))
    store(y + 3 * y_step, far + x1 * (1 / 12))
    store(y + 4 * y_step, far - x1 * (1 / 12))
    store(y + 5 * y_step, x2)


def points_to_output(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """At: 6 points to 4 pixels."""
    x1 = load(x + x_step)
    x2 = load(x + 2 * x_step)
    x3 = load(x + 3 * x_step)
    x4 = load(x + 4 * x_step)
    even_near, odd_near, even_far, odd_far = x1 + x2, x1 - x2, x3 + x4, x3 - x4
    store(y, load(x) + even_near + even_far)
    store(y + y_step, odd_near + 2.0 * odd_far)
    store(y + 2 * y_step, even_near + 4.0 * even_far)
    store(y + 3 * y_step, odd_near + 8.0 * odd_far + load(x + 5 * x_step))


def output_to_points(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """A: 4 pixels of dy to 6 points."""
    x0, x1, x2, x3 = load(x), load(x + x_step), load(x + 2 * x_step), load(x + 3 * x_step)
    even_near, odd_near, even_far, odd_far = x0 + x2, x1 + x3, x0 + 4.0 * x2, x1 + 4.0 * x3
    store(y, x0)
    store(y + y_step, even_near + odd_near)
    store(y + 2 * y_step, even_near - odd_near)
    store(y + 3 * y_step, even_far + 2.0 * odd_far)
    store(y + 4 * y_step, even_far - 2.0 * odd_far)
    store(y + 5 * y_step, x3)


def points_to_weights(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """Gt: 6 points to 3 taps."""
    x1 = load(x + x_step)
    x2 = load(x + 2 * x_step)
    x3 = load(x + 3 * x_step)
    x4 = load(x + 4 * x_step)
    near, far = x1 + x2, x3 + x4
    store(y, 0.25 * load(x) - near * (1 / 6) + far * (1 / 24))
    store(y + y_step, (x2 - x1) * (1 / 6) + (x3 - x4) * (1 / 12))
    store(y + 2 * y_step, (far - near) * (1 / 6) + load(x + 5 * x_step))


def strided_input_to_points(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """9 pixels to 5 points from the even ones and 4 from the odd."""
    x2, x4, x6 = load(x + 2 * x_step), load(x + 4 * x_step), load(x + 6 * x_step)
    wide, near = x6 - x2, x6 - x4
    store(y, wide)
    store(y + y_step, wide + 2.0 * (load(x) - x4))
    store(y + 2 * y_step, near - 2.0 * x2)
    store(y + 3 * y_step, near + 2.0 * (x2 - x4))
    store(y + 4 * y_step, load(x + 8 * x_step) - x4 - 2.0 * wide)
    x3, x5 = load(x + 3 * x_step), load(x + 5 * x_step)
    store(y + 5 * y_step, load(x + x_step) - x5)
    store(y + 6 * y_step, 0.5 * (x5 + x3))
    store(y + 7 * y_step, 0.5 * (x5 - x3))
    store(y + 8 * y_step, load(x + 7 * x_step) - x3)


def strided_weights_to_points(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """3 taps to 5 points from the outer ones, and the middle one, which serves all 4 odd points."""
    x0, x2 = load(x), load(x + 2 * x_step)
    store(y, x0 * (1 / 6) + x2 * (1 / 3))
    store(y + y_step, 0.5 * x0)
    store(y + 2 * y_step, -0.5 * (x0 + x2))
    store(y + 3 * y_step, (x2 - x0) * (1 / 6))
    store(y + 4 * y_step, x2)
    store(y + 5 * y_step, load(x + x_step))


def strided_points_to_output(x: Floats, x_step: int, y: Floats, y_step: int) -> None:
    """5 points to 4 pixels."""
    far, x2, x3 = load(x), load(x + 2 * x_step), load(x + 3 * x_step)
    even, odd = x2 + x3, x2 - x3
    store(y, load(x + x_step) + even + far)
    store(y + y_step, odd + 2.0 * far)
    store(y + 2 * y_step, even + 4.0 * far)
    store(y + 3 * y_step, odd + 8.0 * far + load(x + 4 * x_step))


def both_sides(
    transform: Transform, inputs: int, outputs: int, x: Floats, x_row: int, x_step: int, y: Floats, y_step: int
) -> None:
    """From a square of `inputs` vectors a side to one of `outputs`, which are `y_step` apart, row after row."""
    half = local_vectors()  # [outputs][inputs]
    x, y = unrelated(x), unrelated(y)
    for j in range(inputs):
        transform(x, x_row, half + j * LANES, inputs * LANES)
        x = unrelated(x + x_step)
    for i in range(outputs):
        transform(half + i * inputs * LANES, LANES, y, y_step)
        y = unrelated(y + outputs * y_step)
