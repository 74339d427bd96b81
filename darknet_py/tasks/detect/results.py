"""A detector's results, for Python, in JSON and in pictures."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np


class _Fields(NamedTuple):
    class_id: int
    name: str
    confidence: float
    center_x: float
    center_y: float
    width: float
    height: float


class Detection(_Fields):
    """One class of one box. The centre and the size are fractions of the image."""

    image_size: tuple[int, int]  # width, height. It is not one of the tuple's items

    def on_image(self, size: tuple[int, int]) -> Self:
        self.image_size = size
        return self

    def _replace(self, **changes: Any) -> Self:
        return super()._replace(**changes).on_image(self.image_size)

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom in pixels, within the image."""
        (width, height), (x, y, w, h) = self.image_size, self[3:]
        left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
        return left * width, top * height, right * width, bottom * height


def by_box(detections: Iterable[Detection]) -> list[list[Detection]]:
    """The classes of each box: as in Darknet, the best and then the others in their order. The best box is first."""
    boxes: dict[tuple[Any, ...], list[Detection]] = {}
    for detection in sorted(detections, key=lambda detection: -detection.confidence):
        boxes.setdefault(detection[3:], []).append(detection)
    return [[best, *sorted(others)] for best, *others in boxes.values()]


def as_json(detections: Iterable[Detection]) -> list[dict[str, Any]]:
    """Darknet's "objects"."""
    return [
        {
            "class_id": found.class_id,
            "name": found.name,
            "relative_coordinates": {
                key: round(getattr(found, key), 6) for key in ("center_x", "center_y", "width", "height")
            },
            "confidence": round(found.confidence, 6),
        }
        for found in detections
    ]


def as_labels(detections: Iterable[Detection]) -> np.ndarray:
    """Rows of class, cx, cy, w, h: each box's best class, clipped to the image so that it can be trained on."""
    rows = np.reshape([(best.class_id, *best[3:]) for best, *_ in by_box(detections)], (-1, 5))
    low, high = (np.clip(rows[:, 1:3] + side * rows[:, 3:], 0, 1) for side in (-0.5, 0.5))
    return np.column_stack([rows[:, 0], (low + high) / 2, high - low])


def draw_on(picture: np.ndarray, detections: Sequence[Detection]) -> np.ndarray:
    """Changes the RGB picture, and returns it."""
    from darknet_py.tasks.drawing import draw_boxes_on

    def label(classes: list[Detection]) -> str:
        return ", ".join(f"{found.name} {100 * found.confidence:.0f}%" for found in classes[:3])

    draw_boxes_on(picture, [(classes[0].class_id, label(classes), classes[0][3:]) for classes in by_box(detections)])
    return picture


def drawn(pixels: np.ndarray, detections: Sequence[Detection]) -> np.ndarray:
    return draw_on(pixels.copy(), detections)
