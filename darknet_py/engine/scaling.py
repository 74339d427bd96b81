"""The loss scale: the cfg's, or for fp16 one that follows the gradients, so that they neither overflow nor vanish."""

from typing import NamedTuple, Self

from darknet_py.engine.core import Engine

FIRST, LOWEST, HIGHEST = 1024.0, 2.0, 65536.0  # Darknet sums its deltas over the batch, so they start out large
GROWTH_PERIOD = 2000  # iterations. Counted from the start of the run, so that a resumed one needs no more state


class LossScale(NamedTuple):
    value: float
    dynamic: bool

    @classmethod
    def first(cls, engine: Engine) -> Self:
        dynamic = engine.backend.precision == "fp16" and engine.settings.loss_scale is None
        return cls(FIRST if dynamic else engine.settings.loss_scale or 1.0, dynamic)

    @property
    def can_fall(self) -> bool:
        """If not, non-finite gradients are repaired and reported as in float32."""
        return self.dynamic and self.value > LOWEST

    def resumed(self, saved: float) -> Self:
        return self._replace(value=saved) if self.dynamic and LOWEST <= saved <= HIGHEST else self

    def after(self, iteration: int, overflowed: bool) -> Self:
        if overflowed:
            return self._replace(value=self.value / 2)
        grows = self.dynamic and iteration % GROWTH_PERIOD == 0 and self.value < HIGHEST
        return self._replace(value=self.value * 2) if grows else self
