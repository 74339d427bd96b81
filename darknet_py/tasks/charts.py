"""What all charts share. Matplotlib is slow to import, so modules of charts are imported when they are needed."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure

from darknet_py.formats.images import signed
from darknet_py.tasks.drawing import font_for


def as_png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a missing glyph has had its remark
        figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return signed(content.getvalue())


def lettering(names: Sequence[str]) -> dict[str, Any]:
    """Text properties under which users' names stay text, in any script."""
    paths = dict.fromkeys(font_for(character) for character in "a" + "".join(names))
    for path in paths:
        font_manager.fontManager.addfont(path)
    return {"fontfamily": [font_manager.FontProperties(fname=path).get_name() for path in paths], "parse_math": False}
