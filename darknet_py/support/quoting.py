"""Commands that are printed for a user to paste."""

import os
import re
import shlex
from collections.abc import Iterable


def command_line(words: Iterable[object], for_windows: bool = os.name == "nt") -> str:
    """To paste into a shell. cmd.exe keeps single quotes, and no path of Windows holds a double one."""
    if not for_windows:
        return shlex.join(map(str, words))
    return " ".join(word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"' for word in map(str, words))
