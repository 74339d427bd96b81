"""A whole network as an ONNX model, and a check of that model against our own results.

The layers are a model of their own, which can be narrowed. What comes before and after them stays float32.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from darknet_py.export.description import Form, describe
from darknet_py.export.primitives import Translation
from darknet_py.export.runtime import Session
from darknet_py.export.suppression import final_boxes
from darknet_py.export.tracing import Tracer, Value
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import fuse, prune
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import DarknetError
from darknet_py.support.version import __version__
from darknet_py.tasks.task import Task

OPSET, IR_VERSION = 17, 8
PLAIN = Form()


def _translate(task: Task, image: Value) -> Translation:
    engine, model, results = task.engine, task.model, [layer.y for layer in task.result_layers]
    ops = fuse(prune([model.graph.ops], results)[0], results)
    # Some primitives, such as batch norm's coefficients, do not depend on the image.
    settled = [op for op in ops if all(tensor.buffer.fixed for tensor in op.outputs())]
    fixed = [Tensor(b, (b.size,), (1,)) for b in {t.buffer for op in ops for t in op.inputs() if t.buffer.fixed}]
    executable = Executable(engine.backend, [settled], [*fixed, *model.graph.constants])
    engine.start(executable, model, {})
    executable.prepare()
    translation = Translation(model.input, image, {tensor.buffer: executable.read(tensor) for tensor in fixed})
    for op in ops:
        if not all(tensor.buffer.fixed for tensor in op.outputs()):
            translation.add(op)
    return translation


def _end(name: str, shape: Iterable[int], kind: int = TensorProto.FLOAT) -> Any:
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


def _model(graph: Any) -> Any:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="darknet-py", producer_version=__version__
    )


def _blanks(task: Task) -> list[np.ndarray]:
    return [np.zeros(layer.y.shape, np.float32).transpose(0, 3, 1, 2) for layer in task.result_layers]


def blank_results(task: Task) -> dict[str, np.ndarray]:
    """With the shapes of one image's."""
    return task.results(_blanks(task))


def layers_of(task: Task) -> Any:
    """From float NCHW images to the NCHW outputs of the result layers."""
    tracer, s = Tracer(), task.settings
    if 4 * task.model.floats >= 2**31:
        raise DarknetError(f"{task.model.cfg.path} has over 2 GB of parameters, which is more than an ONNX file holds.")
    translation, ends = _translate(task, Value(tracer, "input")), []
    for layer, blank in zip(task.result_layers, _blanks(task), strict=True):
        ends.append(
            _end(translation.image(layer.y).then("Identity", name=f"layer_{layer.index}").name, blank.shape[1:])
        )
    start = _end("input", (s.channels, s.height, s.width))
    return _model(helper.make_graph(tracer.nodes, "layers", [start], ends, tracer.constants))


def to_onnx(task: Task, form: Form = PLAIN, layers: Any = None) -> bytes:
    """`layers` stand in for `layers_of(task)`."""
    inner, before, after, s = (layers or layers_of(task)).graph, Tracer("in_"), Tracer("out_"), task.settings
    start, x = _end("images", (s.channels, s.height, s.width)), Value(before, "images")
    if form.byte_input:
        start = _end("images", (s.height, s.width, s.channels), TensorProto.UINT8)
        x = x.then("Cast", to=TensorProto.FLOAT).then("Transpose", perm=[0, 3, 1, 2]) / 255.0

    results, blanks = task.results([Value(after, end.name) for end in inner.output]), blank_results(task)
    if form.suppression:
        results, blanks = final_boxes(results["boxes"], results["scores"], blanks["scores"].shape, form.suppression)
    for name, value in results.items():
        value.then("Identity", name=name)
    kinds = {"f": TensorProto.FLOAT, "i": TensorProto.INT64}
    ends = [_end(name, y.shape[1:], kinds[y.dtype.kind]) for name, y in blanks.items()]

    nodes, constants = [*before.nodes, *inner.node, *after.nodes], [*before.constants, *inner.initializer]
    graph = helper.make_graph(nodes, task.model.cfg.path.stem, [start], ends, constants + after.constants)
    for node in graph.node:
        node.input[:] = [x.name if name == inner.input[0].name else name for name in node.input]
    helper.set_model_props(exported := _model(graph), describe(task, form))
    onnx.checker.check_model(exported)
    return bytes(exported.SerializeToString())


def own_outputs(task: Task, x: np.ndarray) -> list[np.ndarray]:
    """What the exported model should give for NCHW input."""
    raws = task.engine.infer(x.transpose(0, 2, 3, 1), [layer.index for layer in task.result_layers])
    return list(task.results([raw.transpose(0, 3, 1, 2) for raw in raws]).values())


def noise(task: Task) -> np.ndarray:
    """Two NHWC images, which bytes can hold."""
    s = task.settings
    return np.random.default_rng(0).integers(256, size=(2, s.height, s.width, s.channels)).astype(np.float32) / 255


def difference(task: Task, images: np.ndarray, found: Sequence[np.ndarray]) -> float:
    """The largest from our own outputs, as a fraction of each value or of 1."""
    pairs = zip(found, own_outputs(task, images.transpose(0, 3, 1, 2)), strict=True)
    return float(np.max([(np.abs(y - own) / (1 + np.abs(own))).max() for y, own in pairs]))


def difference_in_onnxruntime(task: Task, exported: bytes, images: np.ndarray | None = None) -> float:
    """Of a model without suppression. Raises ImportError without ONNX Runtime."""
    images = noise(task) if images is None else images
    return difference(task, images, list(Session(exported).run(images).values()))
