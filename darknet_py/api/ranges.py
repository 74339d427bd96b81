"""The numbers that the API's keywords take. The command line has checked its own."""

from numbers import Integral, Real

from darknet_py.support.errors import DarknetError

_FRACTIONS = ("thresh", "iou_thresh", "nms")
_FROM_ZERO = ("seed", "points")  # any other counts from 1


def require_ranges(**values: object) -> None:
    """None stands for a default."""
    for name, value in values.items():
        if name in _FRACTIONS:
            fits, wanted = isinstance(value, Real) and 0 <= float(value) <= 1, "a number from 0 to 1"
        elif name == "minutes":
            fits, wanted = isinstance(value, Real) and 0 < float(value) < 1e6, "a number above 0"
        else:
            least = int(name not in _FROM_ZERO)
            fits, wanted = isinstance(value, Integral) and int(value) >= least, f"a whole number from {least}"
        if value is not None and not fits:
            raise DarknetError(f"{name}={value!r}: give {wanted}.")
