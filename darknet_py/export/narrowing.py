"""A network's layers in fp16 or int8, by ONNX Runtime's tools. Their input and outputs stay float32."""

import math
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from darknet_py.export.equalising import equalise
from darknet_py.support.errors import DarknetError
from darknet_py.support.progress import with_bar

_PRODUCTS = ("Conv", "ConvTranspose")
_FOLLOWERS = ("LeakyRelu", "Relu", "Clip", "MaxPool", "Resize", "Slice", "Concat", "Add")  # int8 if their inputs are
STRETCHES, TRIAL_IMAGES = 16, 8  # of neighbouring convolutions, each of which is tried alone in int8
WIDE_SHARE = 0.05  # of the weights, that may stay wide besides the first and the last convolutions


def in_fp16(layers: Any) -> Any:
    """Sums over a map and powers of e would overflow, so they stay wide."""
    from onnxruntime.transformers import float16

    wide = [*float16.DEFAULT_OP_BLOCK_LIST, "ReduceSum", "Softmax", "Softplus", "Exp"]
    narrow = float16.convert_float_to_float16(layers, keep_io_types=True, op_block_list=wide)
    return _in_order(narrow)


def _in_order(layers: Any) -> Any:
    """The tools add their nodes at the end."""
    from onnxruntime.quantization.onnx_model import ONNXModel

    ONNXModel(layers).topological_sort()
    return layers


def _inner_convolutions(layers: Any) -> list[Any]:
    """All but the first and the last ones, which see the image and give the results, and bear int8 badly."""
    nodes, before_one, after_one = layers.graph.node, set[str](), set[str]()
    for node in reversed(nodes):
        if node.op_type in _PRODUCTS or before_one.intersection(node.output):
            before_one.update(node.input)
    for node in nodes:
        if node.op_type in _PRODUCTS or after_one.intersection(node.input):
            after_one.update(node.output)
    products = (node for node in nodes if node.op_type in _PRODUCTS)
    return [node for node in products if node.input[0] in after_one and node.output[0] in before_one]


def _with_followers(layers: Any, convolutions: Collection[Any]) -> list[str]:
    """The names of their nodes, and of those that carry int8 on from them."""
    names, narrow = [node.name for node in convolutions], {node.output[0] for node in convolutions}
    constants = {"", *(constant.name for constant in layers.graph.initializer)}
    for node in layers.graph.node:
        # A sum with a constant is a step of a formula.
        if node.op_type in _FOLLOWERS and set(node.input) <= (narrow if node.op_type == "Add" else narrow | constants):
            narrow.update(node.output)
            names.append(node.name)
    return names


def _quantised(layers: Any, convolutions: Collection[Any], images: Sequence[np.ndarray]) -> Any:
    from onnxruntime import quantization

    feeds = ({layers.graph.input[0].name: image.transpose(2, 0, 1)[None]} for image in images)
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "wide.onnx"), Path(folder, "narrow.onnx")
        quantization.quant_utils.add_pre_process_metadata(layers)  # batch norm is folded already
        onnx.save(layers, wide)
        quantization.quantize_static(
            wide,
            narrow,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat.QDQ,
            nodes_to_quantize=_with_followers(layers, convolutions),
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, sums saturate on x86 processors without VNNI
        )
        return onnx.load(narrow)


def in_int8(layers: Any, images: Sequence[np.ndarray], scores_of: Callable[[Any, np.ndarray], np.ndarray]) -> Any:
    """The NHWC images set the range of each tensor. The stretches that change `scores_of` the most stay wide."""
    if not (inner := _inner_convolutions(layers)):
        raise DarknetError("int8 keeps the first and last convolutions wide, and this network has no others. Use fp16.")
    equalise(layers, images)
    length, trial = math.ceil(len(inner) / STRETCHES), images[:: math.ceil(len(images) / TRIAL_IMAGES)]
    stretches = [inner[first : first + length] for first in range(0, len(inner), length)]
    exact = scores_of(layers, np.stack(trial))
    harms = [
        float(np.square(scores_of(_quantised(layers, stretch, trial), np.stack(trial)) - exact).sum())
        for stretch in with_bar(stretches, len(stretches), "Finding the sensitive layers", "trial")
    ]
    sizes = {constant.name: math.prod(constant.dims) for constant in layers.graph.initializer}
    room, narrow = WIDE_SHARE * sum(sizes.values()), []
    for harm, stretch in sorted(zip(harms, stretches, strict=True), key=lambda pair: -pair[0]):
        if harm > 2 * np.median(harms) and (size := sum(sizes[node.input[1]] for node in stretch)) <= room:
            room -= size
        else:
            narrow += stretch
    return _quantised(layers, narrow, images)
