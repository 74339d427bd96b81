"""A whole network as an ONNX model, and a check of that model against our own results."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper

from darknet_py import __version__
from darknet_py.engine.core import Engine
from darknet_py.errors import DarknetError
from darknet_py.export.heads import decode
from darknet_py.export.primitives import Translation
from darknet_py.export.tracing import Tracer, Value, join
from darknet_py.layers.flow import read_flow_scale
from darknet_py.layers.site import Layer
from darknet_py.network import Network
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import fuse, prune
from darknet_py.plan.tensor import Tensor

OPSET, IR_VERSION = 17, 8
TOLERANCE = 2e-3  # of each value, or of 1


def _result_layers(engine: Engine) -> list[Layer]:
    layout = engine.layout
    return layout.heads or [layer for layer in layout.layers if layer.kind == "flow_loss"][-1:] or [layout.last]


def _translate(engine: Engine, image: Value) -> Translation:
    layout, results = engine.layout, [layer.y for layer in _result_layers(engine)]
    ops = fuse(prune([layout.graph.ops], results)[0], results, training=False)
    settled = [
        op for op in ops if all(tensor.buffer.fixed for tensor in op.outputs())
    ]  # such as batch norm's coefficients
    fixed = [Tensor(b, (b.size,), (1,)) for b in {t.buffer for op in ops for t in op.inputs() if t.buffer.fixed}]
    executable = Executable(engine.backend, [settled], [*fixed, *layout.graph.constants])
    engine.start(executable, layout, {})
    executable.prepare()
    translation = Translation(layout.input, image, {tensor.buffer: executable.read(tensor) for tensor in fixed})
    for op in ops:
        if not all(tensor.buffer.fixed for tensor in op.outputs()):
            translation.add(op)
    return translation


def _metadata(network: Network) -> dict[str, str]:
    engine, head = network.engine, network.engine.layout.last_head
    whole = engine.settings.letter_box if head else engine.weights_from_2016
    fit = "letterbox" if whole else "centre_crop" if engine.layout.task == "classify" else "stretch"
    colours = "grey" if engine.settings.channels < 3 else "RGB"
    preprocessing = {
        "layout": "NCHW",
        "colours": colours,
        "scale": 1 / 255,
        "fit": fit,
        **({"pad": 0.5} if whole else {}),
    }
    entries = {
        "task": engine.layout.task,
        "names": json.dumps(network.names, ensure_ascii=False),
        "preprocessing": json.dumps(preprocessing),
    }
    return entries | ({"nms_kind": head.nms_kind, "beta_nms": str(head.beta_nms)} if head else {})


def to_onnx(network: Network) -> bytes:
    engine, tracer = network.engine, Tracer()
    if 4 * engine.layout.words >= 2**31:
        raise DarknetError(f"{engine.cfg.path} has over 2 GB of parameters, which is more than an ONNX file holds.")
    s = engine.settings
    layers = _result_layers(engine)
    translation = _translate(engine, Value(tracer, "images"))
    last = translation.image(layers[-1].y)
    outputs = dict[str, tuple[Value, tuple[int, ...]]]()
    if engine.layout.task == "detect":
        boxes, scores = zip(*(decode(x.head, translation.image(x.y), x.y.shape) for x in layers if x.head), strict=True)
        count = sum(len(x.head.candidates(np.zeros(x.y.shape[1:], np.float32), -np.inf)) for x in layers if x.head)
        outputs = {"boxes": (join(boxes, 1), (count, 4)), "scores": (join(scores, 1), (count, engine.layout.classes))}
    elif engine.layout.task == "flow":
        outputs = {"flow": (last / read_flow_scale(layers[-1].section), (2, *layers[-1].y.shape[1:3]))}
    else:
        outputs = {"probabilities": (last.reshape(engine.layout.classes), (engine.layout.classes,))}
    for name, (value, _) in outputs.items():
        value.then("Identity", name=name)

    shapes = {"images": (s.channels, s.height, s.width)} | {name: shape for name, (_, shape) in outputs.items()}
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name, shape in shapes.items()]
    model = helper.make_model(
        helper.make_graph(tracer.nodes, engine.cfg.path.stem, ends[:1], ends[1:], tracer.constants),
        opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION,
        producer_name="darknet-py", producer_version=__version__,
    )  # fmt: skip
    helper.set_model_props(model, _metadata(network))
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def own_outputs(engine: Engine, x: np.ndarray) -> list[np.ndarray]:
    """What the model should give for NCHW input."""
    layers = _result_layers(engine)
    raws = engine.infer(np.ascontiguousarray(x.transpose(0, 2, 3, 1)), [layer.index for layer in layers])
    if engine.layout.task != "detect":
        y = raws[0].transpose(0, 3, 1, 2)
        return [y / read_flow_scale(layers[0].section) if engine.layout.task == "flow" else y.reshape(len(x), -1)]
    parts = [
        [layer.head.candidates(image, -np.inf) for image in raw]
        for layer, raw in zip(layers, raws, strict=True)
        if layer.head
    ]
    rows = np.concatenate(parts, 1)
    return [rows[..., :4], rows[..., 5:]]


def difference_in_onnxruntime(engine: Engine, model: bytes) -> float:
    """The largest, on two images of noise. Raises ImportError without ONNX Runtime."""
    import onnxruntime

    s = engine.settings
    x = np.random.default_rng(0).random((2, s.channels, s.height, s.width), np.float32)
    found = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"images": x})
    return float(
        np.max(
            [(np.abs(y - own) / (1 + np.abs(own))).max() for y, own in zip(found, own_outputs(engine, x), strict=True)]
        )
    )
