"""The product away from its checkout, and on other processors."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from darknet_py.jit.simd import LANES


def test_a_wheel_has_everything_and_finds_it(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "backup", "tests", "__pycache__", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path],
        cwd=source,
        check=True,
        capture_output=True,
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    for folder in ("darknet_py", "kernels", "cfg", "data"):
        inside = site / "darknet_py" / ("" if folder == "darknet_py" else folder)
        assert all((inside / path.relative_to(source / folder)).exists() for path in (source / folder).rglob("*"))
    shutil.rmtree(source)

    def run(*words):
        return subprocess.check_output(
            [sys.executable, *words], cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, text=True
        )

    assert run("-c", "from darknet_py.support.resources import shipped; print(shipped('kernels'))").startswith(
        str(site)
    )
    assert "1, 0.001: " in run("-m", "darknet_py", *["train", "cfg/fashion.cfg", "--batch", "4", "--max-batches", "1"])


@pytest.mark.parametrize(("lanes", "threads"), [("8" if LANES == 16 else "16", "15"), ("4", "1")])
@pytest.mark.thorough
def test_other_vector_widths_and_thread_counts(lanes, threads):
    environment = {**os.environ, "DARKNET_PY_LANES": lanes, "DARKNET_PY_THREADS": threads}
    files = [
        f"tests/test_{name}.py"
        for name in ("recorded", "convolution", "layers", "int16", "short_maps", "pooled_convolution")
    ]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "cpu or more_exact or any_size or many_weights or every_layout or pooled_convolution",
        *files,
    ]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
