"""Detection heads: [yolo], [Gaussian_yolo], [region] and [detection]. Their maths is in darknet_py/heads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.formats.cfg import Section
from darknet_py.formats.paths import Locator
from darknet_py.formats.text import read_lines
from darknet_py.heads.head import NMS_KINDS
from darknet_py.heads.overlap import MSE, OVERLAP_KINDS
from darknet_py.heads.region import Region, Scales, YoloV1
from darknet_py.heads.yolo import Yolo
from darknet_py.heads.yolo_boxes import YoloRules
from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.tensor import Tensor

MOST_CLASSES = 1 << 20
FRESH_OBJECTNESS = -4.6  # the logit of 1%: nearly every slot is background


def _common(builder: LayerBuilder) -> dict[str, Any]:
    section, training = builder.section, builder.training_keys
    section.ignore("max")  # there is no limit on the boxes in an image
    return {
        "index": builder.layer.index,
        "network_size": (builder.mode.width, builder.mode.height),
        "classes": section.integer("classes", 20, 1, MOST_CLASSES),
        "nms_kind": section.choice("nms_kind", "default", NMS_KINDS),
        "beta_nms": section.number("beta_nms", 0.6, low=0),
        "jitter": training.number("jitter", 0.2, 0, 1),
        "resize": training.number("resize", 1, 0.01, 100),
        "random": training.number("random", 0, 0, 10),
    }


def _anchors(builder: LayerBuilder, mask: Sequence[int] = ()) -> np.ndarray:
    section = builder.section
    count, sizes = section.integer("num", 1, 1, 1024), section.numbers("anchors", low=1e-6)
    if sizes and len(sizes) < 2 * count:
        can_run = mask and 2 * max(mask) + 2 <= len(sizes)  # inference reads only the anchors of the mask
        (builder.training_keys if can_run else section).reject(
            "anchors", f"has {len(sizes)} numbers, but num={count} needs {2 * count}: a width and a height each."
        )
    if len(sizes) > 2 * count:
        section.remark("anchors", f"only the first num={count} pairs are used.")
    return np.reshape((sizes + [0.5] * 2 * count)[: 2 * count], (count, 2))


def _expect_input(builder: LayerBuilder, x: Tensor, expected: int, formula: str) -> None:
    if x.channels != expected:
        previous = builder.layers[-2].section if builder.layer.index else builder.cfg.net
        key = next((key for key in ("filters", "output", "channels") if key in previous), None)
        remedy = f"Set {key}={expected}." if key else f"It gives {x.channels}."
        builder.faults.append(
            previous.fault(
                key, f"the [{builder.section.name}] at {builder.section.place} needs {formula} = {expected}. {remedy}"
            )
        )


def _prepare_slots(builder: LayerBuilder, slots: int, entries: int, classes: int) -> None:
    """Checks the input. If the convolution that makes it is not loaded, its objectness starts low."""
    _expect_input(builder, builder.x, slots * (entries + classes), f"{slots} anchors x ({classes} classes + {entries})")
    for parameter in builder.layers[-2].parameters if builder.layer.index else ():
        if parameter.role == "bias" and parameter.file_shape == (builder.x.channels,):
            parameter.initial = lambda *_: np.tile(
                np.where(np.arange(entries + classes) == entries - 1, FRESH_OBJECTNESS, 0), slots
            )


def _class_weights(section: Section, classes: int, max_delta: float) -> np.ndarray:
    counts = np.array(section.numbers("counters_per_class", low=0) or [1.0] * classes)
    if len(counts) != classes:
        section.reject("counters_per_class", f"needs {classes} counts, one for each class.")
        counts = np.ones(classes)
    limit = max_delta if "counters_per_class" in section else 1
    return np.asarray(np.minimum(max(counts.max(), 1) / np.maximum(counts, 1), limit), np.float32)


def _class_map(builder: LayerBuilder, classes: int) -> np.ndarray | None:
    if not (name := builder.section.text("map")) or not builder.mode.training:
        return None
    numbers = [line for _, line in read_lines(Path(Locator(builder.cfg.path)(name)))]
    if not numbers or not all(number.isdecimal() and int(number) < classes for number in numbers):
        raise builder.section.fault("map", f"each line of that file must be a class from 0 to {classes - 1}.")
    return np.array([*map(int, numbers), *range(len(numbers), classes)])


def yolo(builder: LayerBuilder) -> Tensor:
    section, training = builder.section, builder.training_keys
    common = _common(builder)
    gaussian = builder.layer.kind == "Gaussian_yolo"
    mask = section.integers("mask", low=0)
    anchors, classes = _anchors(builder, mask), common["classes"]
    mask = mask or list(range(len(anchors)))
    if max(mask) >= len(anchors):
        raise section.fault("mask", f"names anchors beyond num={len(anchors)}. Set num to the number of anchor pairs.")
    _prepare_slots(builder, len(mask), 9 if gaussian else 5, classes)
    if "embedding_layer" in section or section.text("yolo_point", "center") != "center":
        raise section.fault("yolo_point" if "yolo_point" in section else "embedding_layer", "is not implemented.")
    max_delta = training.number("max_delta", 3e38, low=0)
    cls_normalizer = training.number("cls_normalizer", 1)
    losses = {"mse": MSE, **OVERLAP_KINDS}
    rules = YoloRules(
        classes=classes,
        step=2 if gaussian else 1,
        new_coords=not gaussian and section.flag("new_coords"),
        scale_x_y=section.number("scale_x_y", 1),
        ignore_thresh=training.number("ignore_thresh", 0.5),
        truth_thresh=training.number("truth_thresh", 1, low=0),
        iou_thresh=training.number("iou_thresh", 1),
        iou_thresh_kind=OVERLAP_KINDS[training.choice("iou_thresh_kind", "iou", OVERLAP_KINDS)],
        iou_loss=losses[training.choice("iou_loss", "mse", losses)],
        iou_normalizer=training.number("iou_normalizer", 0.75),
        obj_normalizer=training.number("obj_normalizer", 1),
        cls_normalizer=cls_normalizer if "counters_per_class" in section else 1.0,
        uc_normalizer=training.number("uc_normalizer", 1),
        max_delta=max_delta,
        delta_normalizer=training.number("delta_normalizer", 1),
        label_smooth_eps=training.number("label_smooth_eps", 0, 0, 1),
        objectness_smooth=training.flag("objectness_smooth"),
        objectness_iou=section.flag("objectness_iou"),
        focal_loss=not gaussian and training.flag("focal_loss"),
    )
    builder.layer.head = Yolo(
        **common,
        rules=rules,
        anchors=(anchors / common["network_size"]).astype(np.float32),
        mask=np.array(mask, np.int64),
        class_weights=_class_weights(training, classes, max_delta),
        class_map=_class_map(builder, classes),
        show_details=not gaussian and training.flag("show_details", True),
    )
    return builder.x


def _common_to_old_heads(builder: LayerBuilder) -> dict[str, Any]:
    section, training = builder.section, builder.training_keys
    if section.integer("coords", 4) != 4:
        raise section.fault("coords", "only coords=4 is implemented.")
    scales = Scales(*(training.number(f"{name}_scale", 1) for name in ("coord", "object", "noobject", "class")))
    return {
        **_common(builder),
        "scales": scales,
        "softmax": section.flag("softmax"),
        "rescore": training.flag("rescore"),
    }


def region(builder: LayerBuilder) -> Tensor:
    section, training, common = builder.section, builder.training_keys, _common_to_old_heads(builder)
    if "tree" in section:
        raise section.fault("tree", "softmax trees are not implemented.")
    section.refuse("map", "background")
    section.ignore("absolute", "log", "sqrt")  # Darknet reads these and does nothing
    anchors = _anchors(builder)
    _prepare_slots(builder, len(anchors), 5, common["classes"])
    builder.layer.head = Region(
        **common,
        anchors=anchors,
        thresh=training.number("thresh", 0.5),
        bias_match=training.flag("bias_match"),
        classfix=section.integer("classfix", 0, -1, 2),
        focal_loss=training.flag("focal_loss"),
    )
    return builder.x


def detection(builder: LayerBuilder) -> Tensor:
    section = builder.section
    common = _common_to_old_heads(builder)
    flat = builder.graph.flatten(builder.x)
    section.refuse("forced", "reorg")
    side = section.integer("side", 7, 1, 1024)
    slots = section.integer("num", 1, 1, 1024)
    classes = common["classes"]
    _expect_input(
        builder, flat, side * side * (classes + 5 * slots), f"{side}x{side} cells x ({classes} classes + 5 x {slots})"
    )
    common["random"] = 0.0  # its input has a fixed size
    builder.layer.head = YoloV1(**common, side=side, slots=slots, sqrt=section.flag("sqrt"))
    return flat.reshape(-1, 1, 1, flat.channels)
