"""Everything around the kernels: nvcc, the list of architectures, the self-check, and real PyCUDA without a GPU."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from emulation import EmulatedDevice, emulated, kernel_names, stand_in_driver
from helpers import quickly, run_cli, write_cfg
from hypothesis import given
from hypothesis import strategies as st
from projects import make_project

from darknet_py import DarknetError
from darknet_py.backends.cuda.architectures import (
    has_tensor_cores,
    native_targets,
    parse_targets,
    usable_targets,
    with_warpgroups,
)
from darknet_py.backends.cuda.calls import Call, divisor
from darknet_py.backends.cuda.compiler import Nvcc, nvcc_options, write_sources
from darknet_py.backends.cuda.lanes import waits
from darknet_py.engine import devices, exercises, self_check
from darknet_py.engine.verification import Case, errors_against_reference
from darknet_py.formats.cfg import read_cfg
from darknet_py.layers.layer import Mode
from darknet_py.layers.model import Model
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import GpuFullError

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
SUPPORTED = {75, 80, 86, 90}


@needs_nvcc
@pytest.mark.parametrize(
    ("architecture", "precision"), quickly(1, [("90a", "bf16"), ("90", "fp32"), ("75", "fp16"), ("80", "fp16")])
)
def test_nvcc_compiles_every_kernel_without_spills(tmp_path, architecture, precision):
    write_sources(tmp_path)
    options = [
        "--cubin",
        "--keep",
        "-Werror=all-warnings",
        "-Xptxas=-v",
        f"-gencode=arch=compute_{architecture},code=sm_{architecture}",
    ]
    command = ["nvcc", *nvcc_options(precision), *options, "all.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "Performance Loss" not in result.stderr, result.stderr
    names = set(re.findall(r"Compiling entry function '(\w+)'", result.stderr))
    assert names == {name for name in kernel_names(precision) if architecture == "90a" or "warpgroups" not in name}
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", result.stderr)) == {"0"}
    registers = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", result.stderr, re.DOTALL))
    assert max(int(count) for name, count in registers.items() if re.match("activate.*(sums|backward)", name)) <= 64
    entries = dict(entry.split("(", 1) for entry in (tmp_path / "all.ptx").read_text().split(".entry ")[1:])
    assert not [name for name, code in entries.items() if "call.uni" in code]
    half = precision.replace("fp", "f")
    wanted = [
        f"mma.sync.aligned.m16n8k{8 if architecture == '75' else 16}.row.col.f32.{half}.{half}.f32",
        "ldmatrix.sync",
    ]
    wanted += ["cp.async.c"] * (architecture != "75")
    users = {name for name, code in entries.items() if all(instruction in code for instruction in wanted)}
    assert users == {name for name in names if "_tensor_" in name}
    assert bool(users) == (precision != "fp32")
    assert {name for name, code in entries.items() if "wgmma" in code} == {
        name for name in names if "warpgroups" in name
    }
    if precision != "fp32":
        loops = instructions_for_each_mma(tmp_path / "all.cubin")
        assert [ratio <= 4 for name, ratio in loops.items() if "_tensor_128x128" in name] == [True, True], loops


def instructions_for_each_mma(cubin):
    """In each kernel's innermost loop, from the machine code, without the branch that only a tile's last turn takes."""
    nvdisasm = next(file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm")
    ratios = {}
    for kernel in subprocess.check_output([nvdisasm, "-c", cubin], text=True).split("\n.text.")[1:]:
        for jump in re.finditer(r"BRA.*\((\.L_\w+)\)", kernel) if "HMMA" in kernel else ():
            loop = kernel[: jump.end()].partition(f"\n{jump[1]}:")[2]
            loop = re.sub(r"(?s)(BRA `\((\.L_\w+)\))(?:(?!HMMA).)*?\n\2:", r"\1", loop)
            if "HMMA" in loop and kernel.partition(":")[0] not in ratios:
                ratios[kernel.partition(":")[0]] = len(re.findall(r"/\*[0-9a-f]{4,}\*/", loop)) / loop.count("HMMA")
    return ratios


def test_the_tensor_cores_without_asynchronous_copies():
    """As on sm_75."""
    backend = emulated("fp16", ("#if HAS_ASYNC_COPIES", "#if 0"))
    backend.processors, backend.tilings = 1, [tiling for tiling in backend.tilings if not tiling.warpgroups]
    for case in (
        Case(2, 64, 17, 15, 128, 3, 1, 1, 1, 1),
        Case(2, 24, 9, 15, 64, 3, 2, 1, 1, 1),
        Case(1, 3, 9, 9, 40, 3, 1, 1, 1, 1),
    ):
        assert np.max(errors_against_reference(backend, case)) < 3e-5


def test_nvcc_is_found_in_its_wheel(tmp_path, monkeypatch):
    (nvcc := tmp_path / "nvidia/cu13/bin/nvcc").parent.mkdir(parents=True)
    nvcc.write_text("#!/bin/sh\necho compute_75 compute_121")
    nvcc.chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    assert Nvcc().supported == {75, 121}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-gencode arch=compute_80,code=[sm_80,compute_80]", ["80,code=[sm_80,compute_80]"]),
        (
            '-gencode=arch=compute_75,code=\\"sm_75\\" \\\n -gencode arch=compute_90a,code=sm_90a',
            ["75,code=[sm_75]", "90a,code=[sm_90a]"],
        ),
        (
            "75, sm_80;8.6+PTX compute_90",
            ["75,code=[sm_75]", "80,code=[sm_80]", "86,code=[sm_86,compute_86]", "90,code=[compute_90]"],
        ),
    ],
)
def test_lists_of_architectures(text, expected):
    options = [target.option for target in usable_targets(parse_targets(text), SUPPORTED)]
    assert options == [f"-gencode=arch=compute_{ending}" for ending in expected]


def test_dropped_architectures(caplog):
    old = "-gencode arch=compute_20,code=[sm_20,sm_21] -gencode arch=compute_52,code=[sm_52,compute_52]"
    assert [target.virtual for target in usable_targets(parse_targets(old + " 80"), SUPPORTED)] == ["80"]
    assert "compute_20" in caplog.text and "sm_52" in caplog.text
    with pytest.raises(DarknetError, match="supports none"):
        usable_targets(parse_targets(old), SUPPORTED)
    with pytest.raises(DarknetError, match="hopper"):
        parse_targets("80 hopper")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("80 90", ["sm_80", "sm_90a"]), ("9.0+PTX", ["sm_90a", "compute_90"]), ("90 90a", ["sm_90a"]), ("86", ["sm_86"])],
)
def test_sm_90_gets_its_warpgroups(text, expected):
    assert [code for target in with_warpgroups(parse_targets(text)) for code in target.codes] == expected


@given(st.integers(0, 2**31 - 1) | st.integers(2**31 - 99, 2**31 - 1), st.integers(1, 2**31 - 1) | st.integers(1, 999))
def test_division_by_multiplying(number, by):
    multiplier, shift = divisor(by)
    assert -(2**31) <= multiplier < 0
    for near in (number, number // by * by, max(number // by * by - 1, 0)):
        assert 2 * near * (multiplier % 2**32) >> 32 + shift == near // by


def test_a_lane_waits_only_for_what_it_must():
    a, b, c, reused = (Tensor.new(8) for _ in range(4))
    calls = [
        Call("makes a", (1, 1, 1), (a,), written=(a,)),
        Call("makes b of a", (1, 1, 1), (a, b), aside=True, written=(b,)),
        Call("makes c of a", (1, 1, 1), (a, c), aside=True, written=(c,)),
        Call("reads a", (1, 1, 1), (a,)),
        Call("reads b", (1, 1, 1), (b,)),
        Call("overwrites a's end", (1, 1, 1), (reused,), written=(reused,)),
    ]
    assert list(waits(calls, {a: 0, b: 64, c: 96, reused: 28}.get)) == [None, 0, None, None, 1, 2]


def test_the_default_is_the_gpu_present():
    assert [[t.codes for t in native_targets(n, SUPPORTED)] for n in (86, 120, 61)] == [
        [("sm_86",)],
        [("compute_90",)],
        [],
    ]


@pytest.mark.parametrize(
    ("arch", "capability", "expected"),
    [
        ("90", 90, True),
        ("75 80", 86, True),
        ("75 80", 75, False),
        ("7.5+PTX", 90, False),
        ("8.0+PTX", 120, True),
        ("-gencode arch=compute_75,code=sm_90 8.0+PTX", 90, False),
    ],
)
def test_tensor_cores_need_code_built_for_them(arch, capability, expected):
    assert has_tensor_cores(parse_targets(arch), capability, "bf16") == expected
    assert has_tensor_cores(parse_targets(arch), capability, "fp16")


@pytest.fixture
def checked(monkeypatch):
    """As at a GPU's first use, with a cache of its own."""
    cache = {}
    monkeypatch.setattr(
        self_check, "storage", SimpleNamespace(recall=cache.get, remember=cache.__setitem__, digest=str)
    )
    return lambda device: self_check.checked_backend(device, "")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_self_check_reaches_every_kernel(checked, precision):
    assert checked(device := EmulatedDevice(precision)).fast_paths == device.fast_paths
    unused = {"fp32": {"find_overflow"}, "bf16": {"find_overflow"}, "fp16": set()}[precision]
    assert device.launched == kernel_names(precision) - unused


@pytest.mark.parametrize(
    ("precision", "edit"),
    [
        ("fp32", ("        __syncthreads();\n        if (k +", "if (k +")),
        ("fp32", ("rank == taps / 2", "rank == 3")),
        ("bf16", ("halves()[at] = pack_pair(value, 0.0f)", "halves()[at] = pack_pair(value, 0.0f) & 0x7fff")),
    ],
)
@pytest.mark.thorough
def test_the_self_check_refuses_a_wrong_kernel(checked, precision, edit):
    with pytest.raises(DarknetError, match="fails its self-check"):
        checked(EmulatedDevice(precision, edit))


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        ("tensor cores", ("__syncthreads();\n            fill(spent", "fill(spent")),
        ("warpgroups", ("STRIP == 32 ? 2ull : 1ull", "STRIP == 32 ? 3ull : 1ull")),
        ("wide accesses", ("uniform(seed, at + i)", "uniform(seed, at)")),
    ],
)
@pytest.mark.thorough
def test_a_wrong_fast_path_is_left_out_with_a_remark(checked, caplog, path, edit):
    device = EmulatedDevice("bf16", edit)
    backend = checked(device)
    assert backend.fast_paths == device.fast_paths - {path}
    assert np.max(errors_against_reference(backend, Case(2, 64, 9, 9, 64, 3, 1, 1, 1, 1))) < 1e-6
    device.launched.clear()
    assert checked(device).fast_paths == backend.fast_paths and not device.launched
    assert caplog.text.count(f"Doing without {path}") == 2


def test_a_fast_path_that_spoils_the_gpu_is_left_out_next_time(checked):
    class Faulting(EmulatedDevice):
        spoiled = False

        def allocate(self, words):
            if self.spoiled:
                raise DarknetError("an illegal memory access was encountered.")
            return super().allocate(words)

        def bind(self, calls, replay):
            self.spoiled |= any("tensor" in call.kernel for call in calls)
            return super().bind(calls, replay)

    with pytest.raises(DarknetError, match=r"tensor cores failed: an illegal .* again"):
        checked(Faulting("bf16"))
    assert checked(Faulting("bf16")).fast_paths == {"wide accesses", "warpgroups"}


def test_a_full_gpu_is_not_held_against_a_fast_path(checked, monkeypatch):
    device = EmulatedDevice("bf16")
    with monkeypatch.context() as patch:
        patch.setattr(exercises, "single_layers", Mock(side_effect=[{}, GpuFullError("out of memory")]))
        with pytest.raises(GpuFullError):
            checked(device)
    assert checked(device).fast_paths == device.fast_paths


@pytest.mark.thorough
def test_the_emulation_notices_a_bank_conflict():
    unshuffled = emulated("bf16", ("STRIP == 32 ? row / 2 % 4 : row % 8", "0"))
    unshuffled.tilings = [tiling for tiling in unshuffled.tilings if not tiling.warpgroups]
    with pytest.raises(AssertionError, match="status 6"):
        errors_against_reference(unshuffled, Case(1, 8, 4, 4, 8, 1, 1, 1, 0, 1))


@pytest.mark.thorough
def test_the_emulation_notices_a_stage_that_is_refilled_too_soon():
    hasty = emulated("bf16", ("wait_for_products<T::LAG>", "wait_for_products<T::LAG + 1>"))
    hasty.tilings = [tiling for tiling in hasty.tilings if tiling.warpgroups]
    with pytest.raises(AssertionError, match="status 7"):
        errors_against_reference(hasty, Case(1, 64, 4, 4, 8, 3, 1, 1, 1, 1))


def test_a_missing_gpu_or_an_unknown_device_is_an_error():
    assert "Cannot use cuda:99" in run_cli("check", "cfg/fashion.cfg", "--device", "cuda:99", status=1).stderr
    assert "Unknown device" in run_cli("check", "cfg/fashion.cfg", "--device", "gpu", status=1).stderr


@pytest.fixture
def stand_in(tmp_path, tmp_path_factory):
    """Runs Python with real PyCUDA and real nvcc, on a driver that launches the emulated kernels."""
    if not (bundle := os.environ.get("DARKNET_PY_PYCUDA")):
        pytest.skip("needs PyCUDA and a stub of libcuda: set DARKNET_PY_PYCUDA")
    (drivers := tmp_path_factory.getbasetemp() / "drivers").mkdir(exist_ok=True)
    environment = {**os.environ, "PYTHONPATH": f"{bundle}/site", "LD_LIBRARY_PATH": f"{bundle}/stub"}

    def run(*words, status=0, has_gpu=True, precision="fp32", launcher=(), **variables):
        preload = stand_in_driver(drivers, f"{bundle}/stub/libcuda.so.1", precision) | variables if has_gpu else {}
        result = subprocess.run(
            [*launcher, sys.executable, *words], cwd=tmp_path, env=environment | preload, capture_output=True, text=True
        )
        assert result.returncode == status and not re.search(
            "Traceback|PyCUDA (WARNING|ERROR)|Warning", result.stderr
        ), result.stderr
        return result

    return run


@needs_nvcc
@pytest.mark.thorough
def test_real_pycuda_on_a_stand_in_driver(stand_in):
    train = ["-m", "darknet_py", "train", "cfg/fashion.cfg", "--batch", "2", "--max-batches", "4", "--seed", "1"]
    train += ["--precision", "fp32"]
    arch = ["--arch", "-gencode arch=compute_20,code=sm_20 -gencode arch=compute_80,code=[sm_80,compute_80]"]
    first, again, without = stand_in(*train, *arch), stand_in(*train, *arch), stand_in(*train, has_gpu=False)
    assert "Skipping compute_20" in first.stderr and "on cuda:0 (stand-in)" in first.stderr
    assert "Compiling the CUDA" not in again.stderr and "Checking" not in again.stderr
    assert without.stderr.count("Using the CPU") == 1
    on_gpu, on_cpu = ([float(loss) for loss in re.findall(r": ([\d.]+),", run.stdout)] for run in (first, without))
    assert len(on_gpu) > 2 and on_gpu == pytest.approx(on_cpu, rel=1e-4)
    assert "supports none" in stand_in(*train, "--arch", "20", "--device", "cuda", status=1).stderr


@needs_nvcc
def test_other_threads_on_a_stand_in_driver(stand_in):
    script = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from darknet_py import Network
gpu, cpu = (Network.load("cfg/fashion.cfg", precision="fp32", device=device) for device in ("cuda", "cpu"))
inputs = [np.random.default_rng(n).random((n, 1, 28, 28), np.float32) for n in (1, 2, 3, 4, 1)]
with ThreadPoolExecutor(3) as pool:
    print(np.max([abs(y[11] - cpu.forward(x)[11]).max() for x, y in zip(inputs, pool.map(gpu.forward, inputs))]))
"""
    assert float(stand_in("-c", script).stdout) < 1e-5


@needs_nvcc
def test_two_ranks_through_pinned_buffers_on_a_stand_in_driver(stand_in, tmp_path):
    train = ["-m", "darknet_py", "classifier", "train", "net.data", "net.cfg", "--seed", "1", "--precision", "fp32"]
    with contextlib.chdir(tmp_path):
        make_project("classifier")
    assert "on cuda:0 (stand-in) with 2 ranks" in stand_in(*train, "-gpus", "0,0").stderr
    stand_in(*train, "--backup", "alone")
    two, one = (np.fromfile(tmp_path / name / "net_final.weights", "<f4", offset=20) for name in ("backup", "alone"))
    np.testing.assert_allclose(two, one, atol=1e-5)


@needs_nvcc
def test_a_step_is_replayed_and_keeps_the_gpu_busy_to_its_end(stand_in, tmp_path):
    script = """
import numpy as np
from darknet_py import Network
from darknet_py.engine.learner import Learner
images = np.random.default_rng(0).integers(256, size=(5, 4, 28, 28, 1), dtype=np.uint8)
batches = [(batch, np.eye(4, 10)) for batch in images]
for device in ("cpu", "cuda"):
    network = Network.load("cfg/fashion.cfg", None, device, precision="fp32", overrides=dict(batch=4, subdivisions=2))
    learner = Learner(network.engine)
    for n in range(4):
        open("log", "w").close()
        print(learner.step(*batches[n], lambda: batches[n + 1]).loss)
print(*open("log").read().split())
"""
    *losses, calls = stand_in("-c", script, STAND_IN_LOG="log").stdout.splitlines()
    np.testing.assert_allclose(*np.float64(losses).reshape(2, 4), rtol=1e-4)
    # Two passes, forward and back, and the update. Each wait but the last has more work queued behind it.
    assert [call for call in calls.split() if call != "wait"] == ["replay"] * 4 + ["launch", "drain"]


@needs_nvcc
@pytest.mark.parametrize(
    ("kind", "asked", "used"), quickly(1, [("detector", "auto", "bf16"), ("classifier", "fp16", "fp16")])
)
def test_16_bits_from_the_command_line_on_a_stand_in_driver(stand_in, tmp_path, kind, asked, used):
    with contextlib.chdir(tmp_path):
        make_project(kind)
    train = ["-m", "darknet_py", "train", "net.cfg", "--data", "net.data", "--seed", "1", "--precision", asked]
    train += ["--max-batches", "3", "--set", "loss_scale=8"]
    on_gpu, on_cpu = stand_in(*train, precision=used), stand_in(*train, "--backup", "other", has_gpu=False)
    assert f"(stand-in) in {used}" in on_gpu.stderr and "Doing without" not in on_gpu.stderr
    assert ("The CPU computes in fp32" in on_cpu.stderr) == (asked == "fp16")
    found, expected = ([float(loss) for loss in re.findall(r"\d: ([\d.]+),", run.stdout)] for run in (on_gpu, on_cpu))
    assert len(found) == 3 and found == pytest.approx(expected, rel=0.02) and found != expected


@needs_nvcc
@pytest.mark.thorough
def test_a_driver_that_makes_no_graphs(stand_in):
    # Other architectures make another build, whose failed check no other test will find in the cache.
    verify = "-m", "darknet_py", "verify-dilated", "--device", "cuda", "--arch", "80"
    assert "Doing without graph replay" in stand_in(*verify, STAND_IN_NO_GRAPHS="1").stderr


@needs_nvcc
@pytest.mark.thorough
def test_ranks_in_fp16_skip_together_and_refuse_one_in_another_precision(stand_in, tmp_path):
    with contextlib.chdir(tmp_path):
        make_project("detector")
    start = "from darknet_py.engine import scaling; scaling.FIRST = 65536.0; import darknet_py.__main__"
    train = ["-c", start, "train", "net.cfg", "--data", "net.data", "--seed", "1", "--max-batches", "8", "--no-map"]
    half, launcher = [*train, "--precision", "fp16"], [Path(sys.executable).with_name("mpiexec"), "-n"]
    alone = stand_in(*half, "--backup", "alone", precision="fp16")
    together = stand_in(*half, precision="fp16", launcher=[*launcher, "2"])
    assert 0 < alone.stderr.count("is skipped") == together.stderr.count("is skipped") < 8
    two, one = (np.fromfile(tmp_path / name / "net_final.weights", "<f4", offset=20) for name in ("backup", "alone"))
    np.testing.assert_allclose(two, one, atol=1e-3)
    other = "--backup", "mixed", ":", "-n", "1", sys.executable, *half, "--backup", "mixed", "--device", "cpu"
    assert "fp16 and fp32" in stand_in(*half, *other, precision="fp16", launcher=[*launcher, "1"], status=1).stderr


def test_auto_uses_the_cpu_when_the_gpu_cannot_be_set_up(monkeypatch, caplog):
    monkeypatch.setattr(devices, "Gpu", Mock(side_effect=DarknetError("nvcc could not compile the kernels.")))
    assert devices.open_backend.__wrapped__("auto").name == "cpu" and "could not compile" in caplog.text
    with pytest.raises(DarknetError, match="could not compile"):
        devices.open_backend.__wrapped__("cuda")


def test_a_fast_path_that_failed_is_tried_again_another_day(checked, monkeypatch):
    class Busy(EmulatedDevice):
        def bind(self, calls, replay):
            if any("tensor" in call.kernel for call in calls):
                raise DarknetError("the launch timed out.")
            return super().bind(calls, replay)

    assert "tensor cores" not in checked(Busy("bf16")).fast_paths | checked(EmulatedDevice("bf16")).fast_paths
    monkeypatch.setattr(self_check, "date", Mock(today=lambda: "tomorrow"))
    assert "tensor cores" in checked(EmulatedDevice("bf16")).fast_paths


def test_the_limit_on_an_array_holds_inside_a_layer(tmp_path):
    layer = "[convolutional] filters=64 size=3 pad=1 stride=2 antialiasing={}"
    plain, blurred = (
        Model(read_cfg(write_cfg(tmp_path / "a.cfg", f"[net] width=608 height=608 channels=3 {layer.format(on)}")))
        for on in (0, 1)
    )
    assert plain.for_mode(Mode(128, 608, 608)).last.y.size < 2**31
    with pytest.raises(DarknetError, match="raise subdivisions"):
        blurred.for_mode(Mode(128, 608, 608))
