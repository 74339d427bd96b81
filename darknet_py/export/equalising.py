"""Evens out the ranges of a tensor's channels, which in int8 must share one scale. No result changes in float32.

A filter's output is divided by a gain, and the convolutions that read it multiply by that gain again. On Yolo-Fastest,
whose depthwise layers have very uneven channels, this wins back most of what int8 loses.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from darknet_py.export.runtime import Session

_PASS_GAINS = ("LeakyRelu", "Relu", "MaxPool")  # f(gain * x) = gain * f(x)
LEAST_SHARE = 0.01  # of the widest channel's range. A quieter channel may only be asleep in these images


def _convolutions_after(name: str, readers: dict[str, list[Any]]) -> list[Any]:
    """Those that could undo a gain on this tensor. None, if anything else would see it."""
    found = [
        [node] if node.op_type == "Conv" else _convolutions_after(node.output[0], readers)
        for node in readers[name]
        if node.op_type in ("Conv", *_PASS_GAINS)
    ]
    return [node for nodes in found for node in nodes] if len(found) == len(readers[name]) and all(found) else []


def _peaks(layers: Any, names: Sequence[str], images: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """The largest magnitude in each channel of these tensors."""
    (probe := onnx.ModelProto()).CopyFrom(layers)
    del probe.graph.output[:]
    for name in names:
        probe.graph.node.append(onnx.helper.make_node("Abs", [name], [f"{name}_size"]))
        probe.graph.node.append(onnx.helper.make_node("GlobalMaxPool", [f"{name}_size"], [f"{name}_peak"]))
        probe.graph.output.append(onnx.ValueInfoProto(name=f"{name}_peak"))
    session = Session(probe.SerializeToString())
    found = [session.run(image[None]) for image in images]
    return {name: np.max([each[f"{name}_peak"].ravel() for each in found], 0) for name in names}


def equalise(layers: Any, images: Iterable[np.ndarray]) -> None:
    graph, readers = layers.graph, defaultdict[str, list[Any]](list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    pairs = [(node, _convolutions_after(node.output[0], readers)) for node in graph.node if node.op_type == "Conv"]
    if not (pairs := [(node, after) for node, after in pairs if after]):
        return
    peaks = _peaks(layers, [node.output[0] for node, _ in pairs], images)
    arrays = {constant.name: numpy_helper.to_array(constant).copy() for constant in graph.initializer}
    for node, after in pairs:
        peak, later = peaks[node.output[0]], [arrays[reader.input[1]] for reader in after]
        shares = np.maximum(peak / max(peak.max(), 1e-30), LEAST_SHARE)
        # A depthwise filter's own scale takes up any gain. In other filters the weights share the unevenness.
        gains = shares if all(weights.shape[1] == 1 for weights in later) else np.sqrt(shares)
        for name in node.input[1:]:  # [filter][channel][ky][kx], and the bias
            arrays[name] /= gains.reshape(-1, *[1] * (arrays[name].ndim - 1))
        for weights in later:
            by_group = gains.reshape(-1, weights.shape[1])
            weights *= by_group.repeat(len(weights) // len(by_group), 0)[..., None, None]
    for constant in graph.initializer:
        constant.CopyFrom(numpy_helper.from_array(arrays[constant.name], constant.name))
