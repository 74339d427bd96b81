"""Several MPI ranks against one process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import run_cli
from projects import edit, make_project, train_words

from darknet_py.training.checkpoints import read_state

MPIEXEC, LAST = Path(sys.executable).with_name("mpiexec"), Path("backup/net_last.weights")
pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpich wheel")]
SMALL_BUCKETS = "from darknet_py.engine import sharing; sharing.BUCKET_FLOATS = 1; import darknet_py.__main__"


def command(ranks, *words):
    return list(map(str, [MPIEXEC, "-n", ranks, sys.executable, "-c", SMALL_BUCKETS, *train_words(*words)]))


def job(ranks, *words, status=0):
    result = subprocess.run(command(ranks, *words), capture_output=True, text=True, timeout=200)
    assert bool(result.returncode) == bool(status) and "Traceback" not in result.stderr, result.stderr
    return result


def assert_same_as_alone():
    ours, theirs = (np.fromfile(f"{name}/net_final.weights", "<f4", offset=20) for name in ("backup", "alone"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    logs = (Path(name, "net_log.jsonl").read_text().splitlines()[1:] for name in ("backup", "alone"))
    for one, other in zip(*(map(json.loads, lines) for lines in logs), strict=True):
        times = {"seconds": 0, "waited": 0}
        assert one | times == pytest.approx(other | times, rel=1e-3)


@pytest.mark.parametrize(("ranks", "subdivisions", "more"), [(2, 2, "decay=0.01"), (3, 4, "ema_alpha=0.5")])
@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_ranks_match_one_process(kind, ranks, subdivisions, more):
    make_project(kind)
    words = "--seed", 1, "--max-batches", 6, "--set", f"subdivisions={subdivisions}", "--set", more
    run_cli(*train_words(*words), "--backup", "alone")
    result = job(ranks, *words)
    assert_same_as_alone()
    assert result.stdout.count("Learning Rate") == result.stderr.count("net_final.weights") == 1


def test_subdivisions_are_raised_and_a_checkpoint_resumes_on_any_number_of_ranks():
    make_project("classifier")
    run_cli(*train_words("--seed", 1, "--max-batches", 6, "--no-map"), "--backup", "alone")
    assert (
        "Raised subdivisions from 1 to 2"
        in job(2, "--seed", 1, "--max-batches", 2, "--set", "subdivisions=1", "--no-map").stderr
    )
    run_cli(*train_words("backup/net_final.weights", "--max-batches", 4, "--no-map"))
    job(2, "backup/net_final.weights", "--max-batches", 6, "--no-map")
    assert_same_as_alone()


def test_non_finite_values_are_handled_alike():
    make_project("classifier")
    with Path("start.weights").open("r+b") as file:
        file.seek(20 + 4 * 60)
        file.write(np.float32(np.nan).tobytes())
    assert job(2, "start.weights").stderr.count("1 weights replaced. Values first turn non-finite in layer 0") == 1
    diverged = job(2, "--set", "learning_rate=1e30", "--max-batches", 50, "--no-map", status=1)
    assert diverged.stderr.count("Error on rank 0: Training diverged") == 1


@pytest.mark.parametrize("number", [9, signal.SIGTERM], ids=["kill", "term"])
def test_a_rank_that_is_stopped_ends_the_job(number):
    make_project("classifier")
    edit("net.data", "backup =", "savelast = 3\nbackup =")
    process = subprocess.Popen(command(2, "--max-batches", 10**6), stdout=subprocess.DEVNULL)
    while not LAST.exists():
        assert process.poll() is None
        time.sleep(0.01)
    ranks = {p.environ().get("PMI_RANK"): p for p in psutil.Process(process.pid).children(recursive=True)}
    ranks["1"].send_signal(number)
    assert process.wait(10) != 0 and not psutil.wait_procs(ranks.values(), 5)[1] and read_state(LAST).iteration >= 3


def test_one_ranks_fault_is_reported():
    make_project("classifier")
    words = [sys.executable, "-m", "darknet_py"]
    launch = [MPIEXEC, "-n", "1", *words, *train_words(), ":", "-n", "1", *words, *train_words("absent.weights")]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=100)
    assert result.returncode and "Error on rank 1: absent.weights" in result.stderr


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_without_the_extra_is_refused(monkeypatch, variable):
    monkeypatch.setitem(os.environ, variable, "4")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "Install the `mpi` extra" in run_cli("train", "cfg/fashion.cfg", status=1).stderr


@pytest.mark.parametrize("has_mpi", [False, True])
def test_a_shell_of_a_launcher_is_told_how_to_train_alone(monkeypatch, has_mpi):
    make_project("classifier")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    script = "import sys; sys.modules['mpi4py'] = None; " * (not has_mpi) + "import darknet_py.__main__"
    refused = subprocess.run([sys.executable, "-c", script, *train_words()], capture_output=True, text=True)
    assert refused.returncode == 1 and "set DARKNET_PY_ALONE=1" in refused.stderr
    monkeypatch.setenv("DARKNET_PY_ALONE", "1")
    run_cli(*train_words())
    assert read_state(Path("backup/net_final.weights")).iteration == 4
