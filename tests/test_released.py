"""Projects and runs that a released version wrote: see released/README.md."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import darknet_py
from darknet_py.training.checkpoints import read_state


@pytest.fixture(params=["classifier", "detector"])
def kind(request, here):
    """Its files in the working directory, as if they had been made there."""
    shutil.unpack_archive(ROOT / "tests/released/7ccbc78.tar.xz", "unpacked", filter="fully_trusted")
    for path in Path("unpacked", request.param).iterdir():
        path.rename(path.name)
    for path in Path("project").rglob("*"):
        if path.is_symlink():
            target = path.readlink().relative_to(f"/data/{request.param}")
            path.unlink(), path.symlink_to(here / target)
        elif path.suffix in (".txt", ".data"):
            path.write_text(path.read_text().replace(f"/data/{request.param}", str(here)))
    return request.param


def floats(path):
    return np.fromfile(path, "<f4", offset=20)


def test_a_stopped_run_ends_where_it_would_have(kind):
    before = [json.loads(line) for line in Path("project/backup/net_log.jsonl").read_text().splitlines()]
    last = Path("project/backup/net_last.weights")
    assert read_state(last).conditions is None
    # The run was recorded without AVX-512, with which OpenCV rounds colours differently.
    words = [sys.executable, "-m", "darknet_py", "train", "project/net.cfg", last, "--data", "project/net.data"]
    resumed = subprocess.run(words, env=os.environ | {"OPENCV_CPU_DISABLE": "AVX512-SKX"}, capture_output=True)
    assert resumed.returncode == 0 and b"exactly as it stopped" in resumed.stderr
    np.testing.assert_allclose(floats("project/backup/net_final.weights"), floats("unbroken.weights"), atol=2e-5)
    header, *records = map(json.loads, Path("project/backup/net_log.jsonl").read_text().splitlines())
    assert (header["run"], header["seed"], records[-1]["iteration"]) == (before[0]["run"], 1, 120)
    assert all(old.items() <= new.items() for old, new in zip(before[1:], records, strict=False))
    assert not list(Path("project/backup").glob("earlier*"))


def test_a_copy_keeps_to_itself(kind):
    shutil.copytree("project", "copy", symlinks=True)
    shutil.rmtree("project")
    darknet_py.train("copy/net.cfg", "copy/backup/net_last.weights", data="copy/net.data")
    assert Path("copy/backup/net_final.weights").exists() and not Path("project").exists()


def test_a_new_project_takes_its_classes_and_its_split(kind):
    def held_out(project):
        return {Path(project, line).read_bytes() for line in Path(project, "valid.txt").read_text().splitlines()}

    made = darknet_py.new("next", like="project/net.cfg", weights="project/backup/net_best.weights", data="pictures")
    assert held_out("next") == held_out("project") and "the 3 classes that they know" in str(made.account)
