"""Non-maximum suppression as ONNX nodes, which give the best boxes of each image in arrays of a fixed length.

A pair is one class of one box. Pairs are numbered by class and then by box.
"""

import numpy as np
from onnx import TensorProto, helper

from darknet_py.export.description import Suppression
from darknet_py.export.tracing import Tracer, Value
from darknet_py.heads.overlap import centre_distance, iou
from darknet_py.plan.tensor import Shape
from darknet_py.tasks.detect.suppression import LARGEST_SIZE, distance_power


def final_boxes(
    boxes: Value, scores: Value, shape: Shape, rule: Suppression
) -> tuple[dict[str, Value], dict[str, np.ndarray]]:
    """`shape` is that of the scores. Gives the outputs, and for each a blank with one image's shape and type."""
    _, slots, classes = shape
    most, by_class = min(rule.max_boxes, slots * classes), scores.then("Transpose", perm=[0, 2, 1])
    boxes = boxes.then("Min", LARGEST_SIZE)
    if power := distance_power(rule.kind, rule.beta):
        kept = _by_distance(boxes, by_class.reshape(classes * slots), slots, rule, power)
    else:
        kept = _by_overlap(boxes, by_class, rule).reshape(classes * slots)
    best, pairs = _top(kept, [most])
    is_box = best > 0.0
    flags = is_box.then("Cast", to=TensorProto.INT64)
    outputs = {
        "boxes": np.where(is_box.then("Unsqueeze", [2]), _boxes_of(boxes, pairs, slots), 0.0),  # type: ignore[call-overload]
        "scores": best,
        "classes": pairs.then("Div", [slots]) * flags,
        "count": flags.then("ReduceSum", [1], keepdims=0),
    }
    floats, numbers = np.zeros((1, most, 4), np.float32), np.zeros((1, most), np.int64)
    return outputs, {"boxes": floats, "scores": floats[..., 0], "classes": numbers, "count": numbers[..., 0]}


def _top(scores: Value, count: Value | list[int]) -> list[Value]:
    """The best scores of each image, and their places."""
    scores.then("TopK", count, axis=1, outputs=2)
    return scores.tracer.last_outputs()


def _boxes_of(boxes: Value, pairs: Value, slots: int) -> Value:
    return boxes.then("GatherND", pairs.then("Mod", [slots]).then("Unsqueeze", [2]), batch_dims=1)


def _by_overlap(boxes: Value, scores: Value, rule: Suppression) -> Value:
    """The [image][class][box] scores, with 0 for those that go. This is ONNX's own operator."""
    limits = [rule.max_boxes], np.array([rule.nms_thresh]), np.array([rule.thresh])
    chosen = boxes.then("NonMaxSuppression", scores, *limits, center_point_box=1)
    return (scores * 0.0).then("ScatterND", chosen, scores.then("GatherND", chosen))


def _by_distance(boxes: Value, scores: Value, slots: int, rule: Suppression, power: float) -> Value:
    """The same for [image][pair] scores, where overlap is lessened by the distance between centres.

    No operator does that. Each turn of a loop keeps the best pair that is left, and drops those that it overlaps.
    """
    tracer, passing = scores.tracer, scores > rule.thresh
    counts = passing.then("Cast", to=TensorProto.INT64).then("ReduceSum", [1], keepdims=0)
    ranked, pairs = _top(scores, counts.then("ReduceMax").then("Max", [1]))  # only these can matter
    ranked, turn = tracer.node("Where", ranked > rule.thresh, ranked, 0.0), Tracer("turn_")
    outside = _boxes_of(boxes, pairs, slots)
    sides = [outside.part(2, side, side + 1).then("Squeeze", [2]) for side in range(4)]
    *others, classes, own_pairs = (Value(turn, each.name) for each in (*sides, pairs.then("Div", [slots]), pairs))

    left, kept = Value(turn, "turn_left"), Value(turn, "turn_kept")
    place = left.then("ArgMax", axis=1)
    *best, best_class, best_pair = (
        each.then("GatherElements", place, axis=1) for each in (*others, classes, own_pairs)
    )
    overlapped = iou(best, others) - centre_distance(best, others) ** power > rule.nms_thresh
    is_best = own_pairs == best_pair
    rest = turn.node("Where", is_best | (overlapped & (classes == best_class)), 0.0, left)
    more = rest.then("ReduceMax", keepdims=0) > 0.0
    states = rest, kept + turn.node("Where", is_best, left, 0.0)

    def rows(*values: Value) -> list[object]:
        return [helper.make_tensor_value_info(each.name, TensorProto.FLOAT, [None, None]) for each in values]

    scalars = {"turn_number": TensorProto.INT64, "turn_going": TensorProto.BOOL, more.name: TensorProto.BOOL}
    number, going, goes_on = (helper.make_tensor_value_info(name, kind, []) for name, kind in scalars.items())
    inputs, outputs = [number, going, *rows(left, kept)], [goes_on, *rows(*states)]
    body = helper.make_graph(turn.nodes, "turn", inputs, outputs, turn.constants)
    most = tracer.node("Squeeze", [rule.max_boxes])
    most.then("Loop", most.then("Cast", to=TensorProto.BOOL), ranked, ranked * 0.0, body=body, outputs=2)
    survivors = tracer.last_outputs()[1]
    return (scores * 0.0).then("ScatterElements", pairs, survivors, axis=1)
