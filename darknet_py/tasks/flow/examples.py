"""A list whose lines name two images and the flow between them."""

import re
from pathlib import Path

import numpy as np

from darknet_py.datasets.survey import Entry, Finding, Reader
from darknet_py.formats.flo import read_flo
from darknet_py.formats.images import read_image
from darknet_py.formats.paths import Found
from darknet_py.formats.text import unquote
from darknet_py.support.errors import DarknetError


class PairReader(Reader):
    def locate(self, text: str) -> tuple[list[Found], int]:
        words = text.split("\t") if "\t" in text else re.findall(r""""[^"]*"|'[^']*'|\S+""", text)
        if len(words := [unquote(word.strip()) for word in words if word.strip()]) != 3:
            raise ValueError("expected three paths: first image, second image, flow. Quote any that has spaces.")
        return list(map(self.find, words)), 0

    def decode(self, files: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first, second, flo = map(Path, files)
        arrays = read_image(first, self.channels // 2), read_image(second, self.channels // 2), read_flo(flo)
        if len({array.shape[:2] for array in arrays}) > 1:
            sizes = ", ".join(f"{array.shape[1]}x{array.shape[0]}" for array in arrays)
            raise DarknetError(f"{first}, {second} and {flo} must have one size, not {sizes}.")
        return arrays

    def truth(self, entry: Entry, finding: Finding) -> list[str]:
        return entry.files[1:]
