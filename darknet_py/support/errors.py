"""How the product reports bad input and makes remarks."""

import contextlib
import difflib
import logging
from collections.abc import Iterable, Iterator

remark = logging.getLogger("darknet_py").warning
report_error = logging.getLogger("darknet_py").error  # of one input among several, after which the work goes on


class DarknetError(Exception):
    """A fault that the user can mend. The message names the place and the remedy."""


class NoGpuError(DarknetError):
    """There is no GPU to use, as opposed to one that fails."""


class GpuFullError(DarknetError):
    """An allocation failed, which says nothing against the GPU or the kernels."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    known = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(known)}."


@contextlib.contextmanager
def collecting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except DarknetError as error:
        faults.append(str(error))


def raise_all(faults: list[str], most: int = 50) -> None:
    """Report several faults as one error. Does nothing if there are none."""
    faults = list(dict.fromkeys(faults))
    if len(faults) == 1:
        raise DarknetError(faults[0])
    if faults:
        more = [f"... and {len(faults) - most} more."] if len(faults) > most else []
        raise DarknetError("\n  ".join([f"{len(faults)} faults:", *faults[:most], *more]))
