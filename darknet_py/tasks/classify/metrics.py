"""Top-k accuracy, and which classes are confused."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from darknet_py.tasks.task import Evaluation


class Verdict(NamedTuple):
    true: int
    predicted: int
    rank: int  # how many classes come before the true one
    cost: float
    confidence: float  # in the predicted class
    own: float  # and in the true one


@dataclass(frozen=True)
class ClassifierEvaluation(Evaluation):
    k: int
    names: list[str] = field(repr=False)
    verdicts: Sequence[Verdict] = field(repr=False)  # for each image

    @property
    def top1(self) -> float:
        return sum(verdict.rank == 0 for verdict in self.verdicts) / self.images

    @property
    def top_k(self) -> float:
        return sum(verdict.rank < self.k for verdict in self.verdicts) / self.images

    @property
    def confusion(self) -> Counter[tuple[int, int]]:
        """The images of each (true, predicted) pair of classes."""
        return Counter((verdict.true, verdict.predicted) for verdict in self.verdicts)

    @property
    def score(self) -> float:
        return self.top1

    def figures(self) -> dict[str, Any]:
        pairs, counts = self.confusion, Counter(verdict.true for verdict in self.verdicts)
        return {
            "top1": self.top1,
            "k": self.k,
            "top_k": self.top_k,
            "classes": [
                {"class_id": k, "name": name, "images": counts[k], "right": pairs[k, k]}
                for k, name in enumerate(self.names)
            ],
            "confusion": [{"true": a, "predicted": b, "images": count} for (a, b), count in sorted(pairs.items())],
        }

    def log_figures(self) -> dict[str, float]:
        return {"validation_loss": float(np.mean([verdict.cost for verdict in self.verdicts])), "top1": self.top1}

    def running_lines(self) -> Iterator[str]:
        """Darknet's accuracies so far, after each image."""
        first = within = 0
        for index, verdict in enumerate(self.verdicts):
            first, within = first + (verdict.rank == 0), within + (verdict.rank < self.k)
            yield f"{index}: top 1: {first / (index + 1):f}, top {self.k}: {within / (index + 1):f}"

    def report(self) -> str:
        *_, last = self.running_lines()
        return last

    def training_line(self) -> str:
        return f" accuracy top 1 = {self.top1:f} "

    def chart(self) -> bytes:
        from darknet_py.tasks.classify.charts import confusion_chart

        return confusion_chart(self.names, self.confusion)
