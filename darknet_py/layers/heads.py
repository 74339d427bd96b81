"""Detection heads: [yolo], [Gaussian_yolo], [region] and [detection]. Their maths is in darknet_py/detection."""

from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.detection.overlap import MSE, OVERLAP_KINDS
from darknet_py.detection.region import Grid, Region, Scales
from darknet_py.detection.suppression import NMS_KINDS
from darknet_py.detection.yolo import Yolo
from darknet_py.detection.yolo_loss import YoloRules
from darknet_py.formats.cfg import Section
from darknet_py.formats.text import read_lines, resolve
from darknet_py.layers.site import Site
from darknet_py.plan.tensor import Tensor

MOST_CLASSES = 1 << 20
FRESH_OBJECTNESS = -4.6  # the logit of 1%: nearly every slot is background


def _common(site: Site) -> dict[str, Any]:
    section = site.section
    section.ignore("max")  # there is no limit on the boxes in an image
    return {
        "index": site.layer.index,
        "network_size": (site.mode.width, site.mode.height),
        "classes": section.integer("classes", 20, 1, MOST_CLASSES),
        "nms_kind": section.choice("nms_kind", "default", NMS_KINDS),
        "beta_nms": section.number("beta_nms", 0.6, low=0),
        "jitter": section.number("jitter", 0.2, 0, 1),
        "resize": section.number("resize", 1, 0.01, 100),
        "random": section.number("random", 0, 0, 10),
    }


def _anchors(section: Section) -> np.ndarray:
    count, sizes = section.integer("num", 1, 1, 1024), section.numbers("anchors", low=1e-6)
    if sizes and len(sizes) < 2 * count:
        raise section.fault(
            "anchors", f"has {len(sizes)} numbers, but num={count} needs {2 * count}: a width and a height each."
        )
    if len(sizes) > 2 * count:
        section.remark("anchors", f"only the first num={count} pairs are used.")
    return np.reshape(sizes[: 2 * count] or [0.5] * 2 * count, (count, 2))


def _expect_input(site: Site, x: Tensor, expected: int, formula: str) -> None:
    if x.channels != expected:
        previous = site.layers[-2].section if site.layer.index else site.cfg.net
        key = next((key for key in ("filters", "output", "channels") if key in previous), None)
        remedy = f"Set {key}={expected}." if key else f"It gives {x.channels}."
        site.faults.append(
            previous.fault(
                key, f"the [{site.section.name}] at {site.section.place} needs {formula} = {expected}. {remedy}"
            )
        )


def _prepare_slots(site: Site, slots: int, entries: int, classes: int) -> None:
    """Checks the input. If the convolution that makes it is not loaded, its objectness starts low."""
    _expect_input(site, site.x, slots * (entries + classes), f"{slots} anchors x ({classes} classes + {entries})")
    for parameter in site.layers[-2].parameters if site.layer.index else ():
        if parameter.role == "bias" and parameter.file_shape == (site.x.channels,):
            parameter.initial = lambda *_: np.tile(
                np.where(np.arange(entries + classes) == entries - 1, FRESH_OBJECTNESS, 0), slots
            )


def _class_weights(section: Section, classes: int, max_delta: float) -> np.ndarray:
    counts = np.array(section.numbers("counters_per_class", low=0) or [1.0] * classes)
    if len(counts) != classes:
        raise section.fault("counters_per_class", f"needs {classes} counts, one for each class.")
    limit = max_delta if "counters_per_class" in section else 1
    return np.asarray(np.minimum(max(counts.max(), 1) / np.maximum(counts, 1), limit), np.float32)


def _class_map(site: Site, classes: int) -> np.ndarray | None:
    if not (name := site.section.text("map")) or not site.mode.training:
        return None
    numbers = [line for _, line in read_lines(Path(resolve(name, site.cfg.path)))]
    if not numbers or not all(number.isdecimal() and int(number) < classes for number in numbers):
        raise site.section.fault("map", f"each line of that file must be a class from 0 to {classes - 1}.")
    return np.array([*map(int, numbers), *range(len(numbers), classes)])


def yolo(site: Site) -> Tensor:
    section = site.section
    common = _common(site)
    gaussian = site.layer.kind == "Gaussian_yolo"
    anchors, classes = _anchors(section), common["classes"]
    mask = section.integers("mask", low=0) or list(range(len(anchors)))
    if max(mask) >= len(anchors):
        raise section.fault("mask", f"names anchors beyond num={len(anchors)}. Set num to the number of anchor pairs.")
    _prepare_slots(site, len(mask), 9 if gaussian else 5, classes)
    if "embedding_layer" in section or section.text("yolo_point", "center") != "center":
        raise section.fault("yolo_point" if "yolo_point" in section else "embedding_layer", "is not implemented.")
    max_delta = section.number("max_delta", 3e38, low=0)
    cls_normalizer = section.number("cls_normalizer", 1)
    losses = {"mse": MSE, **OVERLAP_KINDS}
    rules = YoloRules(
        classes=classes,
        step=2 if gaussian else 1,
        new_coords=not gaussian and section.flag("new_coords"),
        scale_x_y=section.number("scale_x_y", 1),
        ignore_thresh=section.number("ignore_thresh", 0.5),
        truth_thresh=section.number("truth_thresh", 1, low=0),
        iou_thresh=section.number("iou_thresh", 1),
        iou_thresh_kind=OVERLAP_KINDS[section.choice("iou_thresh_kind", "iou", OVERLAP_KINDS)],
        iou_loss=losses[section.choice("iou_loss", "mse", losses)],
        iou_normalizer=section.number("iou_normalizer", 0.75),
        obj_normalizer=section.number("obj_normalizer", 1),
        cls_normalizer=cls_normalizer if "counters_per_class" in section else 1.0,
        uc_normalizer=section.number("uc_normalizer", 1),
        max_delta=max_delta,
        label_smooth_eps=section.number("label_smooth_eps", 0, 0, 1),
        objectness_smooth=section.flag("objectness_smooth"),
        focal_loss=not gaussian and section.flag("focal_loss"),
    )
    site.layer.head = Yolo(
        **common,
        rules=rules,
        anchors=(anchors / common["network_size"]).astype(np.float32),
        mask=np.array(mask, np.int64),
        class_weights=_class_weights(section, classes, max_delta),
        class_map=_class_map(site, classes),
        delta_normalizer=section.number("delta_normalizer", 1),
        show_details=not gaussian and section.flag("show_details", True),
    )
    return site.x


def _common_to_old_heads(site: Site) -> dict[str, Any]:
    section = site.section
    if section.integer("coords", 4) != 4:
        raise section.fault("coords", "only coords=4 is implemented.")
    scales = Scales(*(section.number(f"{name}_scale", 1) for name in ("coord", "object", "noobject", "class")))
    return {**_common(site), "scales": scales, "softmax": section.flag("softmax"), "rescore": section.flag("rescore")}


def region(site: Site) -> Tensor:
    section, common = site.section, _common_to_old_heads(site)
    if "tree" in section:
        raise section.fault("tree", "softmax trees are not implemented.")
    section.refuse("map", "background")
    section.ignore("absolute", "log", "sqrt")  # Darknet reads these and does nothing
    anchors = _anchors(section)
    _prepare_slots(site, len(anchors), 5, common["classes"])
    site.layer.head = Region(
        **common,
        anchors=anchors,
        thresh=section.number("thresh", 0.5),
        bias_match=section.flag("bias_match"),
        classfix=section.integer("classfix", 0, -1, 2),
        focal_loss=section.flag("focal_loss"),
    )
    return site.x


def detection(site: Site) -> Tensor:
    section = site.section
    common = _common_to_old_heads(site)
    flat = site.graph.flatten(site.x)
    section.refuse("forced", "reorg")
    side = section.integer("side", 7, 1, 1024)
    slots = section.integer("num", 1, 1, 1024)
    classes = common["classes"]
    _expect_input(
        site, flat, side * side * (classes + 5 * slots), f"{side}x{side} cells x ({classes} classes + 5 x {slots})"
    )
    common["random"] = 0.0  # its input has a fixed size
    site.layer.head = Grid(**common, side=side, slots=slots, sqrt=section.flag("sqrt"))
    return flat.reshape(-1, 1, 1, flat.channels)
