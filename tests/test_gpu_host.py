"""Everything around the kernels: nvcc, the list of architectures, the self-check, and real PyCUDA without a GPU."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from emulation import HERE, KERNELS, EmulatedDevice, build_library
from helpers import run_cli
from projects import make_project

from darknet_py import DarknetError
from darknet_py.backends.cuda.architectures import native_targets, parse_targets, usable_targets
from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.backends.cuda.compiler import write_sources
from darknet_py.engine.self_check import compare_backends

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
SUPPORTED = {75, 80, 86, 90}


@needs_nvcc
@pytest.mark.parametrize("architecture", ["75", "80", "90"])
def test_nvcc_compiles_every_kernel_without_spills(tmp_path, architecture):
    write_sources(tmp_path)
    options = ["-std=c++17", "--cubin", "-Werror=all-warnings", "-Xptxas=-v", f"-arch=sm_{architecture}"]
    result = subprocess.run(["nvcc", *options, "all.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"Compiling entry function '(\w+)'", result.stderr)) == set(KERNELS)
    assert set(re.findall(r"(\d+) bytes spill", result.stderr)) == {"0"}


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


def test_the_default_is_the_gpu_present_plus_ptx():
    assert [[t.codes for t in native_targets(n, SUPPORTED)] for n in (86, 120, 61)] == [
        [("sm_86", "compute_86")],
        [("compute_90",)],
        [],
    ]


def test_the_self_check_reaches_every_kernel(cpu):
    compare_backends(CudaBackend(device := EmulatedDevice()), cpu)
    assert device.launched == set(KERNELS)


@pytest.mark.parametrize(
    "edit", [("        __syncthreads();\n        if (k +", "if (k +"), ("rank == taps / 2", "rank == 3")]
)
def test_the_self_check_refuses_a_wrong_kernel(cpu, edit):
    with pytest.raises(DarknetError, match="fails its self-check"):
        compare_backends(CudaBackend(EmulatedDevice(edit)), cpu)


def test_a_missing_gpu_or_an_unknown_device_is_an_error():
    assert "Cannot use cuda:99" in run_cli("check", "cfg/fashion.cfg", "--device", "cuda:99", status=1).stderr
    assert "Unknown device" in run_cli("check", "cfg/fashion.cfg", "--device", "gpu", status=1).stderr


@pytest.fixture
def stand_in(tmp_path):
    """Runs Python with real PyCUDA and real nvcc, on a driver that launches the emulated kernels."""
    if not (bundle := os.environ.get("DARKNET_PY_PYCUDA")):
        pytest.skip("needs PyCUDA and a stub of libcuda: set DARKNET_PY_PYCUDA")
    driver = build_library(tmp_path, "driver.so", HERE / "stand_in_driver.cpp")
    environment = {**os.environ, "PYTHONPATH": f"{bundle}/site", "LD_LIBRARY_PATH": f"{bundle}/stub"}

    def run(*words, status=0, has_gpu=True):
        preload = {"LD_PRELOAD": str(driver)} if has_gpu else {}
        result = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=environment | preload, capture_output=True, text=True
        )
        assert result.returncode == status and not re.search(
            "Traceback|PyCUDA (WARNING|ERROR)|Warning", result.stderr
        ), result.stderr
        return result

    return run


@needs_nvcc
def test_real_pycuda_on_a_stand_in_driver(stand_in):
    train = ["-m", "darknet_py", "train", "cfg/fashion.cfg", "--batch", "2", "--max-batches", "2", "--seed", "1"]
    arch = ["--arch", "-gencode arch=compute_20,code=sm_20 -gencode arch=compute_80,code=[sm_80,compute_80]"]
    first, again, without = stand_in(*train, *arch), stand_in(*train, *arch), stand_in(*train, has_gpu=False)
    assert "Skipping compute_20" in first.stderr and "on cuda:0 (stand-in)" in first.stderr
    assert "Compiling the CUDA" not in again.stderr and "Checking" not in again.stderr
    assert without.stderr.count("Using the CPU") == 1
    on_gpu, on_cpu = ([float(loss) for loss in re.findall(r": ([\d.]+),", run.stdout)] for run in (first, without))
    assert len(on_gpu) > 2 and on_gpu == pytest.approx(on_cpu, rel=1e-4)
    assert "supports none" in stand_in(*train, "--arch", "20", status=1).stderr


@needs_nvcc
def test_other_threads_on_a_stand_in_driver(stand_in):
    script = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from darknet_py import Network
gpu, cpu = (Network.load("cfg/fashion.cfg", device=device) for device in ("cuda", "cpu"))
inputs = [np.random.default_rng(n).random((n, 1, 28, 28), np.float32) for n in (1, 2, 3, 4, 1)]
with ThreadPoolExecutor(3) as pool:
    print(max(abs(y[11] - cpu.forward(x)[11]).max() for x, y in zip(inputs, pool.map(gpu.forward, inputs))))
"""
    assert float(stand_in("-c", script).stdout) < 1e-5


@needs_nvcc
def test_two_ranks_through_pinned_buffers_on_a_stand_in_driver(stand_in, tmp_path):
    train = ["-m", "darknet_py", "classifier", "train", "net.data", "net.cfg", "--seed", "1"]
    with contextlib.chdir(tmp_path):
        make_project("classifier")
    assert "on cuda:0 (stand-in) with 2 ranks" in stand_in(*train, "-gpus", "0,0").stderr
    stand_in(*train, "--backup", "alone")
    two, one = (np.fromfile(tmp_path / name / "net_final.weights", "<f4", offset=20) for name in ("backup", "alone"))
    np.testing.assert_allclose(two, one, atol=1e-5)
