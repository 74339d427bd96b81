"""Image files, as upright [height][width][channel] bytes in RGB order."""

import os
from pathlib import Path

import cv2
import numpy as np

from darknet_py import storage
from darknet_py.errors import DarknetError, remark
from darknet_py.formats.text import read_bytes

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".dib", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".gif", ".jp2", ".avif"),
}
_COMPANIONS = {
    ".txt",
    ".xml",
    ".json",
    ".csv",
    ".md",
    ".yaml",
    ".db",
    ".ini",
    ".flo",
    ".cfg",
    ".data",
    ".names",
    ".weights",
}


def read_image(path: Path, channels: int = 3) -> np.ndarray:
    content = np.frombuffer(read_bytes(path), np.uint8)
    try:
        image = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB)
    except cv2.error:  # empty, or more pixels than OpenCV's limit
        image = None
    if image is None:
        raise DarknetError(
            f"{path}: not an image that can be read. It may be cut short or damaged: replace or remove it."
        )
    return with_channels(image, channels)


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """An RGB image as it is, or as grey."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if channels == 1 else image


def encode_image(path: Path, image: np.ndarray) -> bytes:
    encoded = cv2.haveImageWriter(f"image{path.suffix}") and cv2.imencode(path.suffix, image[..., ::-1])
    if not (encoded and encoded[0]):
        raise DarknetError(f"{path}: cannot write this kind of picture. End the name with .jpg or .png.")
    return encoded[1].tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    storage.write_atomically(path, [encode_image(path, image)])


def images_under(folder: Path) -> list[Path]:
    """Sorted, at any depth, leaving out hidden files and folders."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    if strange := [path for path in found if path.suffix.lower() not in SUFFIXES | _COMPANIONS]:
        remark(
            f"{folder}: {len(strange)} files, such as {strange[0]}, are left out for their suffix. Convert any images."
        )
    return sorted(path for path in found if path.suffix.lower() in SUFFIXES)
