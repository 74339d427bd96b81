"""One training iteration, or one inference, as each program does it. Each function returns the step to time."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from darknet_py.api.network import Network
from darknet_py.datasets.examples import Examples
from darknet_py.datasets.loader import Loader
from darknet_py.engine.core import Engine
from darknet_py.engine.devices import open_backend
from darknet_py.engine.learner import Learner, training_bytes
from darknet_py.formats.cfg import read_cfg
from darknet_py.formats.images import read_image
from darknet_py.layers.model import Model
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import OneAhead
from darknet_py.tasks.table import task_for

Step = Callable[[], object]


class OnGpu(NamedTuple):
    """A step whose memory is the GPU's, not its process's."""

    step: Step
    peak_bytes: Callable[[], int]

    def __call__(self) -> object:
        return self.step()


class Work(NamedTuple):
    cfg: Path
    batch: int
    device: str
    folder: Path  # has the JPEG files, and takes the ONNX file
    side: int = 0  # of the input, instead of the cfg's
    precision: str = "auto"  # ours

    def engine(self, device: str = "cpu", training: bool = False) -> Engine:
        size = {"width": self.side, "height": self.side} if self.side else {}
        cfg = read_cfg(self.cfg, {"batch": self.batch, "subdivisions": 1, "learning_rate": 1e-5, **size})
        for section in cfg.layers:
            section.options.pop("random", None)  # everyone runs at the cfg's size
        return Engine(Model(cfg), open_backend(device, self.precision, 0, training))

    @property
    def operations(self) -> int:
        """Of one forward pass, with every convolution done directly."""
        return self.batch * sum(layer.operations for layer in self.engine().model.layers)

    def input(self) -> np.ndarray:
        s = self.engine().settings
        return np.random.default_rng(0).random((self.batch, s.channels, s.height, s.width), np.float32)

    def twin(self, compiled: bool = False) -> Any:
        import torch
        from torch_twin import Twin

        torch.set_num_threads(thread_count())
        torch.backends.cudnn.benchmark = True
        ours = self.engine().model
        model = Twin(ours.layers, ours.graph.ops).to(self.device, memory_format=torch.channels_last)
        if compiled:
            model.compile()
        return model

    @property
    def onnx(self) -> str:
        return str(self.folder / f"{self.cfg.stem}-{self.batch}-{self.side}.onnx")


def train_ours(work: Work, ready: bool = False) -> Step:
    """Decodes and augments JPEG files every time, or if `ready` only once, and includes the loss."""
    engine, paths = work.engine(work.device, training=True), sorted(work.folder.glob("*.jpg"))
    engine.load(None)
    boxes = np.random.default_rng(0).uniform((0, 0.2, 0.2, 0.05, 0.05), (1, 0.8, 0.8, 0.4, 0.4), (len(paths), 7, 5))
    boxes[..., 0] = 0
    truth = (
        list(boxes) if engine.model.heads else [index % min(10, engine.model.classes) for index in range(len(paths))]
    )
    examples = Examples(list(map(str, paths)), truth, lambda index: read_image(paths[index], engine.settings.channels))
    learner, batches = Learner(engine), OneAhead(Loader(task_for(engine), examples, 0).batches(0))
    first = next(batches)

    def step() -> object:
        return learner.step(*first, lambda: first) if ready else learner.step(*next(batches), batches.peek)

    if work.device == "cpu":
        return step
    return OnGpu(step, lambda: training_bytes(engine, work.batch, *first[0].shape[1:3]) + first[0].nbytes)


def in_fp32(make: Callable[[Work], Step], work: Work) -> Step:
    return make(work._replace(precision="fp32"))


def train_on_large_photos(work: Work) -> Step:
    """From the second epoch."""
    step = train_ours(work._replace(folder=work.folder / "large"))
    for _ in range(len(list(work.folder.glob("large/*.jpg"))) // work.batch):
        step()
    return step


def train_pytorch(work: Work, compiled: bool = False, bf16: bool = False) -> Step:
    """On a ready tensor. A detector's loss is only the mean square of its heads, which favours PyTorch."""
    import torch

    model, detects = work.twin(compiled), bool(work.engine().model.heads)
    x = torch.from_numpy(work.input()).to(work.device, memory_format=torch.channels_last)
    labels = torch.arange(work.batch, device=work.device) % min(10, work.engine().model.classes)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9, weight_decay=5e-4)

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(work.device, torch.bfloat16, enabled=bf16 or work.device != "cpu"):
            outputs = model(x)
            loss = (
                sum(y.square().mean() for y in outputs)
                if detects
                else torch.nn.functional.cross_entropy(outputs[0], labels)
            )
        loss.backward()
        optimizer.step()
        return loss.item()

    return step if work.device == "cpu" else OnGpu(step, torch.cuda.max_memory_allocated)


def infer_ours(work: Work) -> Step:
    engine, x = work.engine(work.device), work.input()
    engine.load(None)
    network = Network(task_for(engine))
    return lambda: network.forward(x)


def infer_pytorch(work: Work, compiled: bool = False) -> Step:
    import torch

    model, x = work.twin(compiled).eval(), torch.from_numpy(work.input())

    @torch.inference_mode()
    def step() -> object:
        with torch.autocast("cuda", torch.bfloat16, enabled=work.device != "cpu"):
            return [y.cpu() for y in model(x.to(work.device, memory_format=torch.channels_last))]

    return step


def export_onnx(work: Work) -> None:
    import torch

    torch.onnx.export(work.twin().eval(), (torch.from_numpy(work.input()),), work.onnx, input_names=["x"], dynamo=False)


def infer_onnxruntime(work: Work) -> Step:
    import onnxruntime

    options, x = onnxruntime.SessionOptions(), work.input()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(work.onnx, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})


def infer_openvino(work: Work, precision: str = "f32") -> Step:
    """`precision` is f32, bf16, or int8, which NNCF calibrates."""
    os.environ["CI"] = "true"  # turns its telemetry off
    import openvino

    options = {"INFERENCE_NUM_THREADS": thread_count(), "PERFORMANCE_HINT": "LATENCY"}
    model = (core := openvino.Core()).read_model(work.onnx)
    if precision == "int8":
        import nncf

        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            model = nncf.quantize(model, nncf.Dataset([work.input()]), subset_size=1)
    else:
        options["INFERENCE_PRECISION_HINT"] = precision
    request = core.compile_model(model, "CPU", options).create_infer_request()
    x = work.input()
    return lambda: request.infer([x], share_inputs=True)


def infer_opencv(work: Work) -> Step:
    cv2.setNumThreads(thread_count())
    net, x = cv2.dnn.readNetFromONNX(work.onnx), work.input()
    names = net.getUnconnectedOutLayersNames()
    return lambda: (net.setInput(x), net.forward(names))
