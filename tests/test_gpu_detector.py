"""A detector on a GPU: what crosses to the host, when the host waits, and what `auto` chooses."""

import contextlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from emulation import EmulatedDevice, emulated
from helpers import assert_close, engine_from_text, network_of, randomise

from darknet_py import DarknetError, Network
from darknet_py.api import setup
from darknet_py.backends.cpu.backend import HostMemory
from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.engine import devices
from darknet_py.engine.core import Engine
from darknet_py.engine.learner import Learner
from darknet_py.formats.cfg import read_cfg
from darknet_py.layers.model import Model

NET = """[net] width=24 height=20 channels=3 batch=2 learning_rate=0.001 [convolutional] filters=24 size=3 stride=2
pad=1 activation=linear [yolo] classes=3 num=3 anchors=3,4,8,6,12,14 iou_thresh=0.3 {}"""


class Recording:
    """A device that runs nothing, and lists what the host asks of it."""

    name, capacity, processors, precision = "recording", 80 << 30, 132, "bf16"

    def __init__(self):
        self.events, self.bytes = [], Counter()

    def allocate(self, floats):
        def sending(start, count, overlap):
            self.bytes["images" if overlap else "other"] += 4 * count
            return contextlib.nullcontext(np.empty(count, np.float32))

        def receive(start, count):
            self.bytes["other"] += 4 * count
            return lambda: self.events.append("wait") or np.zeros(count, np.float32)

        def read(start, count):
            return receive(start, count)()

        return SimpleNamespace(address=0, write=lambda *_: read(0, 0), read=read, receive=receive, sending=sending)

    def bind(self, calls, replay):
        return lambda: self.events.append("launch")


def test_a_step_of_yolov4_tiny_moves_little_and_does_not_wait_in_its_middle(shared):
    model, device = Model(read_cfg(shared / "zoo/yolov4-tiny.cfg", {"batch": 64, "subdivisions": 1})), Recording()
    (engine := Engine(model, CudaBackend(device, frozenset()))).load(None)
    learner, batch = (
        Learner(engine),
        (np.zeros((64, 416, 416, 3), np.uint8), [np.float32([[0, 0.5, 0.5, 0.2, 0.2]] * 20)] * 64),
    )
    learner.step(*batch)
    device.__init__()
    learner.step(*batch)
    assert device.bytes["images"] == batch[0].nbytes and device.bytes["other"] < 1e6
    assert device.events[:2] == ["launch", "launch"]  # forward and backward


@pytest.mark.parametrize("keys", ["", "iou_loss=ciou scale_x_y=2 objectness_smooth=1 delta_normalizer=0.5"])
def test_cuda_trains_on_crowds_as_the_cpu_does(cpu, cuda, keys):
    """The boxes outgrow the room that the plan has for them."""
    random, values = np.random.default_rng(0), []
    images = random.random((2, 20, 24, 3), np.float32)
    truths = [
        [random.uniform((0, 0, 0, 0.05, 0.05), (3, 1, 1, 0.5, 0.5), (n, 5)) for n in pair]
        for pair in ((0, 3), (300, 1))
    ]
    for backend in (cpu, cuda):
        learner = Learner(engine := engine_from_text(backend, NET.format(keys)))
        before, losses = engine.read_values(), [learner.step(images, truth).loss for truth in truths]
        values.append((np.array(losses), engine.read_values() - before))
    for found, expected in zip(*values, strict=True):
        assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("thresh", [0, 0.02, 0.3, 1])
@pytest.mark.parametrize("keys", ["", "new_coords=1"])
def test_cuda_sends_only_likely_slots_and_finds_the_cpus_boxes(cpu, cuda, keys, thresh):
    images = list(np.random.default_rng(0).integers(256, size=(7, 20, 24, 3), dtype=np.uint8))
    ours, theirs = (engine_from_text(backend, NET.format(keys)) for backend in (cuda, cpu))
    for engine in (ours, theirs):
        engine.values.write(0, np.random.default_rng(1).normal(0, 0.3, engine.model.floats).astype(np.float32))
        engine.batch_size = 3
    for found, expected in zip(
        *(network_of(engine).detect(images, thresh, 1) for engine in (ours, theirs)), strict=True
    ):
        assert sorted(box.class_id for box in found) == sorted(box.class_id for box in expected)
        assert sum(sum(box[2:]) for box in found) == pytest.approx(sum(sum(box[2:]) for box in expected), rel=1e-4)
    batch = np.float32(images[:2]) / 255
    raw = theirs.infer(batch, [1])[0].reshape(2, -1, 8)[..., 4]
    objectness = raw if keys else 1 / (1 + np.exp(-raw))
    for slots, own in zip(ours.begin(batch, [1], thresh=thresh)()[0], objectness, strict=True):
        assert set(np.flatnonzero(own > thresh)) <= set(slots.numbers) <= set(np.flatnonzero(own > 0.99 * thresh))


def test_cuda_reports_nan_in_a_slot_that_is_not_likely(cuda):
    engine = engine_from_text(cuda, NET.format(""))
    engine.values.write(7, np.float32([np.nan]))  # a class's bias
    with pytest.raises(DarknetError, match="NaN"):
        network_of(engine).detect(np.zeros((20, 24, 3), np.uint8))


def test_cuda_has_a_batch_in_hand_and_another_call_may_come_between(cuda, monkeypatch):
    engine, overlaps, sending = randomise(engine_from_text(cuda, NET.format(""))), [], HostMemory.sending
    engine.batch_size, network = 2, network_of(engine)
    images = list(np.random.default_rng(0).integers(256, size=(6, 20, 24, 3), dtype=np.uint8))
    alone = [network._task.infer([image]).__next__().outputs[0] for image in images]
    monkeypatch.setattr(HostMemory, "sending", lambda *given: overlaps.append(given[3]) or sending(*given))
    for inferred, expected in zip(network._task.infer(images), alone, strict=True):
        engine.infer(np.zeros((2, 20, 24, 3), np.float32), [1])
        assert_close(inferred.outputs[0], expected, 1e-6)
    assert overlaps[:2] == [False, True]


def test_inference_that_overflows_fp16_by_default_goes_on_in_fp32(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(setup, "open_backend", lambda _, precision, *rest: emulated(precision.replace("auto", "fp16")))
    (cfg := tmp_path / "a.cfg").write_text("\n".join(NET.format("").split()))
    x = np.full((1, 3, 20, 24), 1e6, np.float32)
    found, expected = (Network.load(cfg, precision=name).forward(x, [0])[0] for name in ("auto", "fp32"))
    np.testing.assert_array_equal(found, expected)
    assert "goes on in fp32" in caplog.text


@pytest.mark.parametrize(
    ("has", "sound", "training", "expected"),
    [
        (("bf16", "fp16"), True, True, "bf16"),
        (("bf16", "fp16"), True, False, "fp16"),
        (("fp16",), True, True, "fp16"),
        ((), True, True, "fp32"),
        (("bf16", "fp16"), False, True, "fp32"),
    ],
)
def test_auto_takes_the_tensor_cores_where_they_pass_their_check(monkeypatch, has, sound, training, expected):
    def gpu(index, targets, precisions, rank):
        device = EmulatedDevice(next(name for name in precisions if name in (*has, "fp32")))
        device.identity = ""
        return device

    monkeypatch.setattr(devices, "Gpu", gpu)
    monkeypatch.setattr(devices, "checked_backend", lambda own, _: CudaBackend(own, own.fast_paths if sound else set()))
    assert devices.open_backend.__wrapped__("auto", "auto", 0, training).precision == expected
