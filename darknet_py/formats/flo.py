"""Middlebury .flo files of optical flow: [height][width][u, v] in pixels."""

import struct
from pathlib import Path

import numpy as np

from darknet_py.formats.text import read_bytes
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError

_HEADER, _TAG, _UNKNOWN = struct.Struct("<f2i"), 202021.25, 1e9


def read_flo(path: Path) -> np.ndarray:
    """Unknown vectors are NaN."""
    content = read_bytes(path)
    tag, width, height = _HEADER.unpack(content[: _HEADER.size].ljust(_HEADER.size))
    if tag != _TAG or min(width, height) < 1:
        raise DarknetError(f"{path}: not a .flo file. Each line of the list is: first image, second image, flow.")
    if len(content) != (expected := _HEADER.size + 8 * width * height):
        raise DarknetError(
            f"{path}: {len(content):,} bytes, but a {width}x{height} flow takes {expected:,}. Copy it again."
        )
    flow = np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(height, width, 2)
    known = np.abs(flow) <= _UNKNOWN
    return flow if known.all() else np.where(known.all(-1, keepdims=True), flow, np.float32(np.nan))


def write_flo(path: Path, flow: np.ndarray) -> None:
    values = np.where(np.isfinite(flow), flow, 10 * _UNKNOWN).astype("<f4")
    storage.write_atomically(path, [_HEADER.pack(_TAG, flow.shape[1], flow.shape[0]), values.tobytes()])
