"""Tells the user, once, when loading the data is what holds training back."""

from darknet_py.support.errors import remark

WINDOW = 20.0  # seconds of training that are judged together
TOLERATED = 0.2  # of that time


class DataWaitMonitor:
    def __init__(self) -> None:
        self._started = self._told = False
        self._total = self._waited = 0.0

    def note(self, seconds: float, waited: float) -> None:
        """One iteration's times. The first is left out, since nothing can be loaded ahead of it."""
        if self._started and not self._told:
            self._total, self._waited = self._total + seconds + waited, self._waited + waited
        self._started = True
        if self._total >= WINDOW:
            if (fraction := self._waited / self._total) > TOLERATED:
                self._told = True
                remark(
                    f"Training waits for its data {fraction:.0%} of the time. More CPU cores, smaller image files or a "
                    "faster disk would speed it up."
                )
            self._total = self._waited = 0.0
