"""A network's layers in fp16 or int8, by ONNX Runtime's tools. Their input and outputs stay float32."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from darknet_py.export.equalising import equalise

_PRODUCTS = ("Conv", "ConvTranspose")
_FOLLOWERS = ("LeakyRelu", "Relu", "MaxPool", "Resize", "Slice", "Concat", "Add")  # in int8 if their inputs are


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


def narrow_nodes(layers: Any) -> list[str]:
    """Those that bear int8 well. The first and the last convolutions do not: their errors go straight to the results."""
    nodes, before_product, after_product = layers.graph.node, set[str](), set[str]()
    for node in reversed(nodes):
        if node.op_type in _PRODUCTS or before_product.intersection(node.output):
            before_product.update(node.input)
    constants, narrow, names = {constant.name for constant in layers.graph.initializer}, set[str](), []
    for node in nodes:
        inputs, is_product = set(node.input) - {""}, node.op_type in _PRODUCTS
        if is_product:
            suits = bool(inputs & after_product)
        else:  # a sum with a constant is a step of a formula
            suits = node.op_type in _FOLLOWERS and (inputs if node.op_type == "Add" else inputs - constants) <= narrow
        if is_product or inputs & after_product:
            after_product.update(node.output)
        if suits and before_product.intersection(node.output):
            narrow.update(node.output)
            names.append(node.name)
    return names


def in_int8(layers: Any, images: Sequence[np.ndarray]) -> Any:
    """The NHWC images set the range of each tensor."""
    from onnxruntime import quantization

    equalise(layers, images)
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
            nodes_to_quantize=narrow_nodes(layers),
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, sums saturate on x86 processors without VNNI
        )
        return onnx.load(narrow)
