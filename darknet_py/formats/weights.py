""".weights files: a header and float32 values. Only the cfg can say what the values are."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.support.errors import DarknetError


class WeightsFile(NamedTuple):
    path: Path
    size: int  # bytes, like header_size
    header_size: int
    seen: int  # images trained on
    transposed: bool  # very old files store connected layers as [input][output]
    unversioned: bool = False  # marked 0.0, as PyTorch ports mark a header of 20 bytes

    def values(self) -> np.ndarray:
        return np.fromfile(self.path, "<f4", offset=self.header_size)


def open_weights(path: Path) -> WeightsFile:
    """Reads the header."""
    try:
        with path.open("rb") as file:
            header, size = file.read(20), path.stat().st_size
    except OSError as error:
        raise DarknetError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    major, minor = struct.unpack("<2I", header[:8].ljust(8, b"\0"))
    if all(32 <= byte < 127 or byte in b"\t\r\n" for byte in header[3:] or b"\0"):
        raise DarknetError(
            f"{path}: text ({size:,} bytes, starting {header.decode(errors='replace')!r}), not weights. "
            "A web page or a Git LFS pointer? Download the file again, or check the order of the arguments."
        )
    transposed = major > 1000 or minor > 1000
    header_size = 20 if major * 10 + minor >= 2 and not transposed else 16
    if size < header_size:
        raise DarknetError(f"{path}: {size} bytes, too short for a .weights header. Download or copy it again.")
    if header.startswith((b"PK\3\4", b"\x1f\x8b", b"\x89HDF")):
        raise DarknetError(f"{path}: an archive or another framework's model ({size:,} bytes), not Darknet weights.")
    seen, unversioned = int.from_bytes(header[12:header_size], "little"), header[:8] + header[16:] == bytes(12)
    return WeightsFile(path, size, header_size, seen, transposed, unversioned)


def weights_chunks(seen: int, arrays: Iterable[np.ndarray]) -> Iterator[bytes | memoryview]:
    """The bytes of a file in version 0.2.5, which every Darknet since 2017 reads."""
    yield struct.pack("<3iQ", 0, 2, 5, seen)
    for array in arrays:
        yield np.ascontiguousarray(array, "<f4").reshape(-1).data.cast("B")
