"""A model and an engine that stand for an ONNX file, so that the tasks can use it as they do a cfg with weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from darknet_py.backends.cpu.backend import CpuBackend
from darknet_py.engine.core import Engine
from darknet_py.engine.inference_plan import Outputs
from darknet_py.export.description import Description
from darknet_py.export.runtime import Session
from darknet_py.formats.cfg import Cfg, Section
from darknet_py.formulas.maths import Real
from darknet_py.heads.head import Decoded, Head, HeadLoss, Slots
from darknet_py.layers.layer import Layer
from darknet_py.layers.model import Model
from darknet_py.plan.tensor import Shape, Tensor
from darknet_py.support.errors import DarknetError

MOST_IMAGES = 4  # in a pass. ONNX Runtime gains nothing from more


@dataclass(frozen=True)
class DecodedHead(Head):
    """Its input is [image][slot][box, scores]. A file has no objectness, so the best score stands for that."""

    section: Section
    least_score: float  # that the file gives

    def candidates(self, raw: np.ndarray | Slots, thresh: float) -> np.ndarray:
        if thresh < self.least_score:
            missed = f"gives no boxes that score under {self.least_score:g}, so those down to {thresh:g} are missed."
            self.section.remark(None, f"{missed} To have them, export it with --thresh {thresh:g}.")
        return super().candidates(raw, thresh)

    def decode(self, raw: Real, shape: Shape) -> Decoded:
        return Decoded(raw[..., :4], raw[..., 4:].max(-1, keepdims=True), raw[..., 4:])

    def loss(self, raw: np.ndarray, truth: Sequence[np.ndarray], seen: int, deltas: np.ndarray) -> HeadLoss:
        raise DarknetError("An exported model has no loss. Use its cfg and weights.")


class ExportedModel(Model):
    """The whole file is its one layer."""

    def __init__(self, path: Path, session: Session, about: Description) -> None:
        (height, width, channels), net, section = session.image_shape, *(Section(n, str(path)) for n in ("net", ""))
        net.change(width=width, height=height, channels=channels)
        net.change(letter_box=int(about.letter_box), tiles=int(about.tiles))
        section.change(flow_scale=1)  # the file has undone the cfg's
        super().__init__(Cfg(path, net, [Section("avgpool", str(path))]))  # any layer without weights: it is replaced
        self.last = layer = Layer(0, "onnx", section, self.input, self.input)
        if about.task == "detect":
            classes = about.classes or session.shapes["scores"][-1]
            layer.y = Tensor.new(1, 1, session.shapes["boxes"][0], 4 + classes)
            layer.head = DecodedHead(
                index=0,
                network_size=(width, height),
                classes=classes,
                nms_kind=about.nms_kind,
                beta_nms=about.beta_nms,
                jitter=0,
                resize=1,
                random=0,
                section=section,
                least_score=about.form.suppression.thresh if about.form.suppression else 0,
            )
        else:
            depth, *sides = session.shapes["flow" if about.task == "flow" else "probabilities"]
            layer.y = Tensor.new(1, *(sides or (1, 1)), depth)
        self.layers, self.last_head = [layer], layer.head
        self.heads, self.flow_losses = [layer] * bool(layer.head), [layer] * (about.task == "flow")


class ExportedEngine(Engine):
    def __init__(self, path: Path, session: Session, about: Description) -> None:
        super().__init__(ExportedModel(path, session, about), CpuBackend())
        self.form, self.batch_size, self._session = about.form, min(self.batch_size, MOST_IMAGES), session

    def refuse(self) -> NoReturn:
        raise DarknetError(
            f"{self.model.cfg.path} is an exported model, which gives results but has no layers or weights to use. "
            "Load its cfg and weights for this."
        )

    def load(self, path: Path | None, needed: int | None = None, seed: int = 0) -> int:
        self.refuse()

    def read_values(self) -> np.ndarray:
        self.refuse()

    def begin(
        self, batch: np.ndarray, layers: Sequence[int], activated: bool = False, thresh: float | None = None
    ) -> Callable[[], Outputs]:
        if activated:
            self.refuse()
        y = self._as_layer(self._session.run(batch))
        return lambda: [y]

    def _as_layer(self, found: dict[str, np.ndarray]) -> np.ndarray:
        """NHWC."""
        if "flow" in found:
            return found["flow"].transpose(0, 2, 3, 1)
        if "probabilities" in found:
            return found["probabilities"][:, None, None]
        scores = found["scores"]
        if "classes" in found:
            scores = scores[..., None] * (found["classes"][..., None] == np.arange(self.model.classes))
        return np.concatenate([found["boxes"], scores], -1)[:, None]
