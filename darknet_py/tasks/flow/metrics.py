"""The end-point error."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from darknet_py.tasks.task import Evaluation


class FlowErrors(NamedTuple):
    """Of one pair, summed over the pixels whose flow is known."""

    error: float
    motion: float  # the error of a flow of zero
    pixels: int


@dataclass(frozen=True)
class FlowEvaluation(Evaluation):
    end_point_error: float  # in pixels, like the next
    zero_flow_error: float

    @property
    def score(self) -> float:
        return -self.end_point_error

    def figures(self) -> dict[str, Any]:
        return {"end_point_error": self.end_point_error, "zero_flow_error": self.zero_flow_error}

    def log_figures(self) -> dict[str, float]:
        return {"end_point_error": self.end_point_error}

    def report(self) -> str:
        baseline = f"a flow of zero gives {self.zero_flow_error:f}"
        return f"end-point error: {self.end_point_error:f} pixels over {self.images} pairs ({baseline})"

    def training_line(self) -> str:
        return f" end-point error = {self.end_point_error:f} "
