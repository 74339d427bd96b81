"""Progress bars, on a terminal's stderr. They are silent when remarks are."""

import logging
from collections.abc import Iterable, Iterator

from tqdm import tqdm


def with_bar[Item](
    items: Iterable[Item], total: int | None, title: str | None = None, unit: str = "image"
) -> Iterator[Item]:
    silent = not logging.getLogger("darknet_py").isEnabledFor(logging.WARNING)
    yield from tqdm(items, title, total, leave=False, unit=unit, disable=silent or None, delay=0.5)
