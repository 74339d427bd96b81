"""The form of an exported model, and the metadata that says how to use it."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from darknet_py.tasks.task import Task


class Suppression(NamedTuple):
    thresh: float  # that a score must exceed
    nms_thresh: float  # the overlap above which the worse of two boxes goes
    max_boxes: int
    kind: str  # the cfg's nms_kind
    beta: float  # and its beta_nms


class Form(NamedTuple):
    precision: str = "fp32"
    byte_input: bool = False
    suppression: Suppression | None = None


class Description(NamedTuple):
    """What `describe` wrote. Files from before there were forms have the plain one."""

    task: str
    names: list[str]
    letter_box: bool
    tiles: bool
    classes: int | None
    nms_kind: str
    beta_nms: float
    form: Form


def describe(task: Task, form: Form) -> dict[str, str]:
    preprocessing = {
        "layout": "NHWC" if form.byte_input else "NCHW",
        "colours": "grey" if task.settings.channels < 3 else "RGB",
        "scale": 1 if form.byte_input else 1 / 255,
        "fit": task.fit,
        **({"pad": 128 if form.byte_input else 0.5} if task.settings.letter_box else {}),
    }
    about = {
        "task": task.name,
        "names": json.dumps(task.names, ensure_ascii=False),
        "preprocessing": json.dumps(preprocessing),
        "precision": form.precision,
        **task.metadata(),
    }
    if rule := form.suppression:
        limits = {"thresh": rule.thresh, "nms_thresh": rule.nms_thresh, "max_boxes": rule.max_boxes}
        about |= {"nms": json.dumps(limits), "classes": str(task.model.classes)}
    return about


def read_description(about: Mapping[str, str]) -> Description:
    """Raises KeyError, TypeError or ValueError for metadata that is not ours."""
    preprocessing = json.loads(about["preprocessing"])
    kind, beta = about.get("nms_kind", "default"), float(about.get("beta_nms", 0.6))
    rule = Suppression(**json.loads(about["nms"]), kind=kind, beta=beta) if "nms" in about else None
    return Description(
        task=about["task"],
        names=list(map(str, json.loads(about["names"]))),
        letter_box=preprocessing["fit"] == "letterbox",
        tiles=about.get("tiles") == "1",
        classes=int(about["classes"]) if rule else None,
        nms_kind=kind,
        beta_nms=beta,
        form=Form(about.get("precision", "fp32"), preprocessing["layout"] == "NHWC", rule),
    )
