"""Convolution kernels at sizes that cross their blocks, panels and shares; and verify-dilated."""

import numpy as np
import pytest
from emulation import emulated
from helpers import run_cli
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from darknet_py.api import tools
from darknet_py.backends.cuda.tilings import TILINGS
from darknet_py.engine import verification
from darknet_py.engine.verification import Case

LARGE = [
    Case(3, 3, 70, 67, 32, 3, 1, 1, 1, 1),
    Case(4, 32, 45, 38, 64, 3, 1, 1, 1, 1),
    Case(2, 150, 7, 7, 290, 3, 1, 1, 1, 1),
    Case(7, 140, 14, 13, 140, 3, 1, 1, 1, 1),
    Case(5, 300, 13, 13, 255, 1, 1, 1, 0, 1),
    Case(2, 70, 27, 27, 100, 3, 2, 1, 1, 1),
    Case(1, 150, 31, 23, 140, 3, 2, 1, 1, 1),
    Case(3, 20, 44, 63, 24, 3, 2, 1, 0, 1),
    Case(2, 5, 9, 80, 70, 5, 2, 1, 6, 1),
    Case(2, 20, 7, 71, 9, 4, 1, 1, 0, 1),
    Case(1, 128, 9, 9, 256, 1, 1, 1, 0, 1),
    Case(2, 17, 35, 22, 20, 3, 1, 3, 1, 1),
    Case(1, 24, 9, 40, 12, 3, 2, 1, 1, 4),
    Case(2, 40, 21, 26, 48, 3, 1, 2, 2, 1),
    Case(3, 136, 43, 20, 136, 5, 1, 1, 2, 136),
    Case(3, 8, 90, 81, 8, 3, 2, 1, 1, 8),
    Case(2, 64, 15, 15, 128, 3, 1, 1, 1, 32),
    Case(2, 8, 33, 47, 4, 1, 1, 1, 0, 1),
    Case(2, 3, 20, 91, 8, 3, 2, 1, 1, 1),
    Case(1, 7, 19, 45, 4, 3, 1, 1, 1, 1),
]


@pytest.fixture(scope="module", params=["cpu", "cuda-fp32", "cuda-bf16", "cuda-fp16"])
def backend(request, cpu, cuda_in):
    """Operands are exact in each precision, and so the tolerances are the same."""
    return cpu if request.param == "cpu" else cuda_in(request.param[-4:])


def worst_error(backend, case):
    return np.max(verification.errors_against_reference(backend, case))  # Python's max would drop a NaN


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_large_shapes(backend, case):
    assert worst_error(backend, case) < 3e-5


@pytest.mark.parametrize("processors", [1, 132])
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: tiling.name)
def test_cuda_reaches_every_tile_whatever_the_gpus_size(cuda_in, monkeypatch, tiling, processors):
    if tiling not in (backend := cuda_in("bf16")).tilings:
        pytest.skip("needs sm_90")
    monkeypatch.setattr(backend, "processors", processors)
    monkeypatch.setattr(backend, "tilings", [tiling])
    for case in (Case(3, 24, 15, 13, tiling.columns + 8, 3, 1, 1, 1, 1), Case(2, 22, 33, 31, 38, 1, 2, 1, 0, 2)):
        assert worst_error(backend, case) < 3e-5


@settings(max_examples=150)
@given(data=st.data())
def test_any_geometry(backend, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    groups, (channels, filters) = draw(1, 5), data.draw(st.sampled_from([(1, 1), (1, 2), (3, 1), (5, 7), (17, 13)]))
    window = draw(1, 5), draw(1, 3), draw(1, 3), draw(0, 5)
    case = Case(draw(1, 3), channels * groups, draw(1, 14), draw(1, 14), filters * groups, *window, groups)
    assume(min(case.shapes[2]) > 0)
    assert worst_error(backend, case) < 1e-4


@settings(max_examples=60)
@given(data=st.data())
def test_cpu_winograd_at_stride_2_with_any_border(cpu, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    groups = draw(1, 2)
    sizes = draw(1, 2), draw(12, 40) * groups, draw(26, 50), draw(26, 50), draw(12, 70) * groups
    assert worst_error(cpu, Case(*sizes, 3, 2, 1, draw(0, 3), groups)) < 3e-5


def test_verify_dilated_passes(backend, monkeypatch):
    monkeypatch.setattr(tools, "open_backend", lambda *_: backend)
    assert "All 49 cases" in run_cli("verify-dilated").stdout


def test_verify_dilated_fails_on_a_wrong_kernel(monkeypatch):
    ignores_dilation = emulated(edit=("tap % g.taps_x * g.step_x", "tap % g.taps_x"))
    monkeypatch.setattr(tools, "open_backend", lambda *_: ignores_dilation)
    rows = run_cli("verify-dilated", status=1).stdout.splitlines()
    assert all(row.endswith("ok") for row in rows if "rate 1" in row)
    assert all(row.endswith("MISS") for row in rows if "rate 2" in row and "groups 7" not in row)


@pytest.fixture
def dumps(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, weights = torch.randn(3, 32, 8, 8, requires_grad=True), torch.randn(64, 32, 5, 5, requires_grad=True)
    y = torch.nn.functional.conv2d(x, weights, padding=4, dilation=2)
    y.backward(top := torch.randn_like(y))
    files = {"forward_input": x, "forward_weights": weights, "forward_output": y, "backprop_input": x}
    files |= {"backprop_weights": weights, "backprop_top_diff": top}
    files |= {"backprop_bottom_diff": x.grad, "backprop_weight_diff": weights.grad}
    for name, tensor in files.items():
        (tmp_path / f"caffe_{name}.txt").write_text("".join(f"{value:g}, " for value in tensor.flatten().tolist()))
    return tmp_path


def test_dumps_from_pytorch(dumps):
    assert "All 1 cases" in run_cli("verify-dilated", "--dumps", dumps, "--batch", 3, "--device", "cpu").stdout


@pytest.mark.parametrize("name", ["forward_output", "backprop_bottom_diff", "backprop_weight_diff"])
@pytest.mark.parametrize("change", [0.5, np.nan])
def test_one_corrupted_value_in_a_dump(dumps, name, change):
    path = dumps / f"caffe_{name}.txt"
    first, rest = path.read_text().split(",", 1)
    path.write_text(f"{float(first) + change},{rest}")
    assert "MISS" in run_cli("verify-dilated", "--dumps", dumps, "--batch", 3, status=1).stdout


def test_a_dump_of_another_size(dumps):
    message = run_cli("verify-dilated", "--dumps", dumps, status=1).stderr
    assert all(part in message for part in ("caffe_forward_input.txt", "6144", "204800"))
