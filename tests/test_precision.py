"""bf16 and fp16 on the CUDA backend: rounding, fused statistics, the loss scale, and what training reaches."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import ROOT, arrays_of, assert_close, engine_from_file, engine_from_text, network_of, nhwc, run_cli
from projects import make_project, train_words

from darknet_py import DarknetError, Network
from darknet_py.api import setup
from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.engine import scaling, verification
from darknet_py.engine.core import Engine
from darknet_py.engine.learner import Learner, training_bytes
from darknet_py.engine.verification import Case
from darknet_py.formats.cfg import read_cfg
from darknet_py.layers.model import Model
from darknet_py.plan import primitives as p
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import fuse
from darknet_py.plan.gradients import backward_pass
from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import GpuFullError
from darknet_py.training.checkpoints import read_state

both_precisions = pytest.mark.parametrize("precision", ["bf16", "fp16"])
NET = """[net] batch=4 subdivisions=2 width=8 height=8 channels=3 learning_rate=0.01 momentum=0.9 decay=0.01 {}
[convolutional] filters=16 size=3 pad=1 batch_normalize=1 activation=leaky
[convolutional] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky [avgpool] [cost]"""
IMAGES = np.random.default_rng(0).random((4, 8, 8, 3), np.float32)
TARGETS = np.eye(4, 8, dtype=np.float32)


def rounded(values, precision):
    torch = pytest.importorskip("torch")
    return torch.tensor(values).to(torch.bfloat16 if precision == "bf16" else torch.float16).double().numpy()


@both_precisions
@pytest.mark.parametrize(
    "case",
    [
        Case(3, 32, 37, 41, 136, 3, 1, 1, 1, 1),
        Case(2, 72, 21, 19, 128, 1, 1, 1, 0, 1),
        Case(2, 16, 45, 50, 24, 3, 2, 1, 1, 1),
        Case(1, 48, 7, 7, 80, 3, 1, 2, 2, 2),
        Case(2, 16, 9, 9, 21, 3, 1, 1, 1, 1),
        Case(2, 3, 30, 33, 32, 3, 1, 1, 1, 1),
        Case(2, 280, 11, 9, 280, 3, 1, 1, 1, 280),
        Case(2, 5, 11, 9, 5, 5, 2, 1, 2, 5),
    ],
    ids=str,
)
def test_cuda_rounds_each_sum_once_and_normalises_what_it_stored(cuda_in, precision, case):
    backend, graph, random = cuda_in(precision), Graph(), np.random.default_rng(case)
    arrays = [random.integers(-4, 9, shape) / 4 for shape in case.shapes]  # off centre, and summed exactly
    expected = rounded(verification.reference(case, *arrays)[0].transpose(0, 2, 3, 1), precision)
    given = arrays[0].transpose(0, 2, 3, 1), arrays[1].transpose(2, 3, 1, 0), *np.ones((4, case.filters))
    x, weights, *norm = inputs = [Tensor.new(*array.shape) for array in given]
    window = p.Window(case.size, case.size, case.stride, case.stride, case.padding, case.padding, case.dilation)
    sums = graph.convolve(graph.multiply(x), weights, window, *expected.shape[1:3])
    y = graph.multiply(graph.normalize(sums, "linear", norm, keep=0.0))
    stored = graph.multiply(sums)
    executable = Executable(backend, [graph.ops], [*inputs, y, stored])
    executable.allocate({})
    executable._arrays[""].write(0, np.full(executable.floats, -1, np.int32))  # NaN in every format
    for tensor, array in zip(inputs, given, strict=True):
        executable.write(tensor, array.astype(np.float32))
    executable.stages[0]()

    np.testing.assert_array_equal(executable.read(stored), expected)
    pixels = expected.reshape(-1, case.filters)
    assert_close(executable.read(norm[2]), pixels.mean(0), 1e-5)
    assert_close(executable.read(norm[3]), pixels.var(0, ddof=1), 1e-4)
    normalised = (expected - pixels.mean(0)) / np.sqrt(pixels.var(0) + 1e-5) + 1
    assert_close(executable.read(y), normalised, 2**-8 if precision == "bf16" else 2**-10)
    kernels = [launch.call.kernel for launch in executable._stages[0]]
    assert not any("norm_sums" in kernel for kernel in kernels)


@both_precisions
@pytest.mark.parametrize("channels", [5, 24])
def test_cuda_pools_halves_and_hands_back_their_deltas(cuda_in, precision, channels):
    torch, graph, random = pytest.importorskip("torch"), Graph(), np.random.default_rng(0)
    values, deltas = random.integers(-40, 41, (2, 8, 12, channels)), random.integers(-8, 9, (2, 4, 6, channels))
    x, dy, one, zero = (
        Tensor.new(*values.shape, persistent="values"),
        Tensor.new(*deltas.shape),
        *map(Tensor.new, [channels] * 2),
    )
    y = graph.normalize(graph.multiply(x), "relu", [one, zero, zero, one], keep=None)
    y = graph.multiply(graph.pool(graph.pool(y, p.Window(2, 2, 2, 2), 4, 6), p.Window(3, 3, 1, 1, 1, 1), 4, 6))
    forward, backend = fuse(graph.ops, [y], backward_from=-1), cuda_in(precision)
    executable = Executable(backend, [forward + backward_pass([*forward, p.Seed(y, dy)], [x], -1)], [y, dy, one, zero])
    executable.allocate(arrays := {name: backend.allocate(x.size) for name in ("values", "pending")})
    for tensor, array in ((x, values), (dy, deltas), (one, np.ones(channels))):
        executable.write(tensor, array.astype(np.float32))
    executable.stages[0]()

    given, pool = torch.tensor(values * 1.0, requires_grad=True), torch.nn.functional.max_pool2d
    expected = pool(pool(given.permute(0, 3, 1, 2).relu(), 2), 3, 1, 1).permute(0, 2, 3, 1)
    expected.backward(torch.tensor(deltas * 1.0))
    np.testing.assert_array_equal(executable.read(y), expected.detach())
    np.testing.assert_array_equal(arrays["pending"].read(0, x.size).reshape(x.shape), given.grad)


def test_cuda_in_bf16_is_as_near_to_float64_as_pytorchs_autocast(cuda_in):
    torch = pytest.importorskip("torch")
    text = "[net] batch=8 width=20 height=20 channels=3 momentum=1 learning_rate=0 decay=0"
    text += " [convolutional] filters=32 size=3 pad=1 batch_normalize=1 activation=mish" * 4 + " [cost]"
    engine, random = engine_from_text(cuda_in("bf16"), text), np.random.default_rng(0)
    x, target = random.random((8, 3, 20, 20), np.float32), random.standard_normal((8, 32, 20, 20), np.float32)
    (learner := Learner(engine)).step(nhwc(x), target.reshape(8, -1))
    ours = [own[-1] for own in arrays_of(engine, learner.state["pending"].read(0, engine.model.floats))[:4]]

    def deltas(kind):
        y, f = torch.tensor(x, dtype=kind), torch.nn.functional
        weights = [torch.tensor(own[-1], dtype=kind, requires_grad=True) for own in arrays_of(engine)[:4]]
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == torch.float32):
            for own in weights:
                y = f.mish(f.batch_norm(f.conv2d(y, own, padding=1), None, None, training=True))
        (-0.5 * (y.to(kind) - torch.tensor(target)).square().sum()).backward()
        return [own.grad.numpy() for own in weights]

    for found, theirs, exact in zip(ours, deltas(torch.float32), deltas(torch.float64), strict=True):
        assert np.linalg.norm(found - exact) < min(np.linalg.norm(theirs - exact), 0.02 * np.linalg.norm(exact))


def test_cuda_halves_nearly_halve_the_memory_of_a_pass(cuda_in):
    whole, half = (
        Engine(Model(read_cfg(ROOT / "cfg/jnet19.cfg")), cuda_in(precision)) for precision in ("fp32", "bf16")
    )
    assert training_bytes(half, 128, 224, 224) < 0.55 * training_bytes(whole, 128, 224, 224)


@both_precisions
def test_cuda_without_tensor_cores_gives_the_same(cuda_in, precision):
    fast = cuda_in(precision)
    losses = [
        [learner.step(IMAGES, TARGETS).loss for _ in range(5)]
        for backend in (fast, CudaBackend(fast.device, frozenset()))
        for learner in [Learner(engine_from_text(backend, NET.format("")))]
    ]
    assert losses[0] == pytest.approx(losses[1], rel=5e-3) and losses[0][4] < losses[0][0]


@pytest.mark.parametrize("more", ["", "adam=1", "ema_alpha=0.9"])
def test_cuda_skips_a_step_that_overflows_and_keeps_its_momentum(cuda_in, more):
    hit, spared = (Learner(engine_from_text(cuda_in("fp16"), NET.format(more))) for _ in range(2))
    for learner in (hit, spared):
        assert not learner.step(IMAGES, TARGETS).skipped
    result = hit.step(IMAGES, TARGETS * 1e4)
    assert result.skipped and result.healthy and hit.scale.value == spared.scale.value / 2 == 512
    for learner in (hit, spared):
        assert not learner.step(IMAGES, TARGETS).skipped
    for parameter in (one for one in hit.engine.model.parameters if one.role != "statistic"):
        assert_close(*(learner.engine.read_values()[parameter.span] for learner in (hit, spared)), 1e-4)


def test_cuda_lowers_the_scale_to_its_floor_and_then_reports(cuda_in):
    learner = Learner(engine_from_text(cuda_in("fp16"), NET.format("")))
    results = [learner.step(IMAGES, TARGETS * 1e9) for _ in range(10)]
    assert [result.skipped for result in results] == [True] * 9 + [False]
    assert results[-1].zeroed and "in the backward pass" in results[-1].diagnosis


def test_cuda_does_not_blame_the_scale_for_a_non_finite_loss(cuda_in):
    learner = Learner(engine_from_text(cuda_in("fp16"), NET.format("")))
    result = learner.step(IMAGES * np.float32(1e6), TARGETS)
    assert not (result.skipped or result.healthy) and learner.scale.value == 1024
    assert "layer 0" in result.diagnosis and "forward" in result.diagnosis


def test_cuda_goes_on_without_the_memory_for_a_diagnosis(cuda_in, monkeypatch):
    learner = Learner(engine_from_text(cuda_in("fp16"), NET.format("")))
    learner.step(IMAGES, TARGETS)
    monkeypatch.setattr(learner.engine.backend, "allocate", Mock(side_effect=GpuFullError("out of memory")))
    assert "not enough memory" in learner.step(IMAGES * np.float32(1e6), TARGETS).diagnosis
    assert learner.step(IMAGES, TARGETS).healthy


def test_cuda_keeps_a_scale_that_the_cfg_gives(cuda_in):
    learner = Learner(engine_from_text(cuda_in("fp16"), NET.format("loss_scale=128")))
    result = learner.step(IMAGES, TARGETS * 1e6)
    assert result.zeroed and not result.skipped and learner.scale.value == 128


def test_cuda_in_fp16_keeps_small_gradients_by_its_scale(cpu, cuda_in):
    def gradient(backend, more):
        learner = Learner(engine_from_text(backend, NET.format(more) + " scale=1e-7", decay=0))
        learner.step(IMAGES, TARGETS)
        return learner.state["pending"].read(0, learner.engine.model.floats) / learner.scale.value

    exact, scaled, plain = gradient(cpu, ""), gradient(cuda_in("fp16"), ""), gradient(cuda_in("fp16"), "loss_scale=1")
    assert np.linalg.norm(scaled - exact) < 0.1 * np.linalg.norm(exact) < np.linalg.norm(plain - exact)


@pytest.fixture
def train_on(cuda_in, monkeypatch, here):
    def train(precision, *words):
        backend = cuda_in(precision)
        with monkeypatch.context() as patch:
            patch.setattr(setup, "open_backend", lambda *_: backend)
            return run_cli(*train_words(*words), "--seed", 1)

    return train


def test_cuda_resumes_exactly_through_skips_and_growth(train_on, monkeypatch):
    monkeypatch.setattr(scaling, "FIRST", 65536.0)
    monkeypatch.setattr(scaling, "GROWTH_PERIOD", 3)
    make_project("detector")
    assert "overflowed fp16 and is skipped" in train_on("fp16", "--max-batches", 12, "--backup", "whole").stderr
    train_on("fp16", "--max-batches", 7)
    assert 2 < read_state(Path("backup/net_final.weights")).loss_scale < 65536
    Path("backup/net_final.weights").rename("backup/net_7.weights")
    assert "changed: max_batches from 7 to 12." in train_on("fp16", "backup/net_7.weights", "--max-batches", 12).stderr
    assert Path("backup/net_final.weights").read_bytes() == Path("whole/net_final.weights").read_bytes()


@both_precisions
@pytest.mark.thorough
def test_cuda_learns_as_the_cpu_does(train_on, precision):
    images = make_project("classifier", 24)
    words = "--max-batches", 100, "--set", "policy=poly", "--set", "power=1"
    train_on(precision, *words)
    run_cli(*train_words(*words), "--seed", 1, "--backup", "cpu")
    ours, exact = (
        np.array(
            [
                [p.probability for p in sorted(row)]
                for row in Network.load("net.cfg", f"{folder}/net_final.weights", "cpu").classify(images)
            ]
        )
        for folder in ("backup", "cpu")
    )
    assert ours.argmax(1).tolist() == [0, 1, 2] * 8
    np.testing.assert_allclose(ours, exact, atol=0.02)


@both_precisions
def test_cuda_finds_the_same_objects_with_published_weights(cpu, cuda_in, shared, precision):
    files = [shared / f"models/yolo-fastest/yolo-fastest-1.1.{suffix}" for suffix in ("cfg", "weights")]
    found, expected = (
        sorted(network_of(engine_from_file(backend, *files)).detect(shared / "data/photos/dog.jpg", 0.4))
        for backend in (cuda_in(precision), cpu)
    )
    assert [box.class_id for box in found] == [box.class_id for box in expected] != []
    tolerance = 0.05 if precision == "bf16" else 0.01
    np.testing.assert_allclose([box[2:] for box in found], [box[2:] for box in expected], atol=tolerance)


def test_an_unknown_precision_and_dumps_in_16_bits_are_refused(tmp_path):
    with pytest.raises(DarknetError, match="Unknown precision 'half'"):
        Network.load("cfg/fashion.cfg", precision="half")
    assert "Use fp32" in run_cli("verify-dilated", "--dumps", tmp_path, "--precision", "bf16", status=1).stderr


@pytest.mark.parametrize("later", range(5, 8))
def test_cuda_packs_no_weights_for_a_phase_without_taps(cpu, cuda_in, later):
    """Wherever those phases fall among the launches that pack weights."""
    layer = " [convolutional] filters=8 size={} stride={} pad=1 batch_normalize=1 activation=leaky"
    text = "[net] batch=4 width=8 height=8 channels=3" + layer.format(3, 1) + layer.format(1, 2)
    text += layer.format(3, 1) * later + " [avgpool] [cost]"
    found, expected = (Learner(engine_from_text(b, text)).step(IMAGES, TARGETS).loss for b in (cuda_in("bf16"), cpu))
    assert found == pytest.approx(expected, rel=0.02)
