"""Text files as people save them: any line ending, with or without a byte-order mark, UTF-8 or UTF-16."""

import json
import re
from pathlib import Path

from darknet_py.support.errors import DarknetError

LARGEST_TEXT = 2 << 30
PADDING = "".join(map(chr, range(33))) + "\xa0\u200b\u3000\ufeff"  # control characters, spaces and stray marks


def read_bytes(path: Path, most: int = LARGEST_TEXT) -> bytes:
    try:
        if path.stat().st_size > most:
            raise DarknetError(f"{path}: larger than the limit of {most >> 20} MB. Is this the right file?")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise DarknetError(f"{path}: cannot be read ({getattr(error, 'strerror', error)}). Check the path.") from None


def read_lines(path: Path, most: int = LARGEST_TEXT, has_comments: bool = False) -> list[tuple[int, str]]:
    """The lines that are not blank, without their padding, and their numbers. A comment may hold any bytes."""
    content = read_bytes(path, most)
    if has_comments and json.detect_encoding(content).startswith("utf-8"):
        content = re.sub(rb"[#;][^\r\n]*", lambda comment: comment[0].decode(errors="replace").encode(), content)
    return decode_lines(content, path)


def decode_lines(content: bytes, path: Path | str) -> list[tuple[int, str]]:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DarknetError(
            f"{path}:{line}: not UTF-8 or UTF-16 text. If it is the right file, save it as UTF-8."
        ) from None
    if "\0" in text:
        raise DarknetError(f"{path}: not a text file. Check the path, and the order of the arguments.")
    lines = (line.strip(PADDING) for line in re.split(r"\r\n?|\n", text))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def unquote(text: str) -> str:
    return text[1:-1].strip() if len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”") else text
