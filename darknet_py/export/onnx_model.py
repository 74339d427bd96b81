"""A whole network as an ONNX model, and a check of that model against our own results."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper

from darknet_py.export.primitives import Translation
from darknet_py.export.tracing import Tracer, Value
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import fuse, prune
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import DarknetError
from darknet_py.support.threads import thread_count
from darknet_py.support.version import __version__
from darknet_py.tasks.task import Task

OPSET, IR_VERSION = 17, 8
TOLERANCE = 2e-3  # of each value, or of 1


def _translate(task: Task, image: Value) -> Translation:
    engine, model, results = task.engine, task.model, [layer.y for layer in task.result_layers]
    ops = fuse(prune([model.graph.ops], results)[0], results, training=False)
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


def _metadata(task: Task) -> dict[str, str]:
    preprocessing = {
        "layout": "NCHW",
        "colours": "grey" if task.settings.channels < 3 else "RGB",
        "scale": 1 / 255,
        "fit": task.fit,
        **({"pad": 0.5} if task.settings.letter_box else {}),
    }
    names = json.dumps(task.names, ensure_ascii=False)
    return {"task": task.name, "names": names, "preprocessing": json.dumps(preprocessing), **task.metadata()}


def to_onnx(task: Task) -> bytes:
    tracer, s = Tracer(), task.settings
    if 4 * task.model.floats >= 2**31:
        raise DarknetError(f"{task.model.cfg.path} has over 2 GB of parameters, which is more than an ONNX file holds.")
    translation = _translate(task, Value(tracer, "images"))
    for name, value in task.results([translation.image(layer.y) for layer in task.result_layers]).items():
        value.then("Identity", name=name)

    blanks = [np.zeros(layer.y.shape, np.float32).transpose(0, 3, 1, 2) for layer in task.result_layers]
    shapes = {"images": (s.channels, s.height, s.width)} | {k: y.shape[1:] for k, y in task.results(blanks).items()}
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name, shape in shapes.items()]
    exported = helper.make_model(
        helper.make_graph(tracer.nodes, task.model.cfg.path.stem, ends[:1], ends[1:], tracer.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="darknet-py",
        producer_version=__version__,
    )
    helper.set_model_props(exported, _metadata(task))
    onnx.checker.check_model(exported)
    return bytes(exported.SerializeToString())


def own_outputs(task: Task, x: np.ndarray) -> list[np.ndarray]:
    """What the exported model should give for NCHW input."""
    raws = task.engine.infer(x.transpose(0, 2, 3, 1), [layer.index for layer in task.result_layers])
    return list(task.results([raw.transpose(0, 3, 1, 2) for raw in raws]).values())


def difference_in_onnxruntime(task: Task, exported: bytes) -> float:
    """The largest, on two images of noise. Raises ImportError without ONNX Runtime."""
    import onnxruntime

    s, options = task.settings, onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    x = np.random.default_rng(0).random((2, s.channels, s.height, s.width), np.float32)
    found = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"]).run(None, {"images": x})
    pairs = zip(found, own_outputs(task, x), strict=True)
    return float(np.max([(np.abs(y - own) / (1 + np.abs(own))).max() for y, own in pairs]))
