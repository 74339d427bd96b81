"""A run repeats exactly, survives being stopped or killed, and never loses good weights."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import run_cli, scored
from projects import edit, make_project, train_words

from darknet_py.support import storage
from darknet_py.training import run as run_module
from darknet_py.training.checkpoints import Checkpoints, read_state

pytestmark = pytest.mark.usefixtures("here")
LAST, FINAL, BEST = (Path(f"backup/net_{tag}.weights") for tag in ("last", "final", "best"))


def project(kind="classifier", savelast=2):
    make_project(kind)
    edit("net.data", "backup =", f"savelast = {savelast}\nbackup =")


def start(*words):
    """A run in another process, once it has saved."""
    process = subprocess.Popen(
        [sys.executable, "-m", "darknet_py", *map(str, words)],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job starts with it ignored
    )
    while not LAST.exists():
        assert process.poll() is None
        time.sleep(0.002)
    return process


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_a_stopped_run_resumes_to_the_same_bytes(kind, number):
    project(kind, savelast=7)
    options = ["--max-batches", 300, "--set", "policy=poly", "--set", "ema_alpha=0.9"]
    if kind == "detector":
        edit("net.cfg", "jitter", "random=1\njitter")
        options += ["--set", "adam=1", "--set", "learning_rate=0.001"]
    run_cli(*train_words(), *options, "--seed", 5, "--backup", "unbroken")
    process = start(*train_words(), *options, "--seed", 5)
    process.send_signal(number)
    assert process.wait() == (-number if number == signal.SIGKILL else 128 + number) and not FINAL.exists()
    assert "exactly as it stopped" in run_cli(*train_words(LAST), *options).stderr
    for name in ("net_final.weights", "net_ema.weights"):
        assert Path("backup", name).read_bytes() == Path("unbroken", name).read_bytes()
    assert not list(Path("backup").glob("earlier-*"))


def test_a_closed_pipe_or_a_lost_image_saves_first(monkeypatch):
    project(savelast=10**6)
    command = [sys.executable, "-m", "darknet_py", *train_words("--max-batches", "100000")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"3, "))
    assert read_state(LAST).iteration >= 3

    def remove_an_image(*_):
        Path("pictures/red/shot0.png").unlink(missing_ok=True)

    monkeypatch.setattr("darknet_py.datasets.examples.CACHE_BYTES", 0)
    monkeypatch.setattr("darknet_py.cli.training._Report.iteration", remove_an_image)
    assert "shot0.png" in run_cli(*train_words("--max-batches", 100, "--backup", "other"), status=1).stderr
    assert read_state(Path("other/net_last.weights")).iteration > 0


def test_another_seed_gives_another_run():
    project()
    for seed in (1, 2):
        run_cli(*train_words("start.weights"), "--seed", seed, "--backup", seed)
    assert Path("1/net_final.weights").read_bytes() != Path("2/net_final.weights").read_bytes()


@pytest.mark.parametrize("failing", [".state", ".weights"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch, failing):
    project()
    write = storage.write_atomically

    def fill_up(path, chunks):
        def half():
            yield bytes(100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        write(path, half() if path.suffix == failing and LAST.exists() else chunks)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_atomically", fill_up)
        assert "No space left" in run_cli(*train_words(), "--seed", 1, status=1).stderr
    assert read_state(LAST).iteration == 2 and not list(Path("backup").glob(".*.partial"))
    run_cli(*train_words(LAST))
    run_cli(*train_words(), "--seed", 1, "--backup", "unbroken")
    assert FINAL.read_bytes() == Path("unbroken/net_final.weights").read_bytes()


@pytest.mark.parametrize("harm", ["stale", "damaged"])
def test_a_state_file_that_is_not_sound_is_not_used(harm):
    project()
    run_cli(*train_words())
    if harm == "stale":
        LAST.write_bytes(LAST.read_bytes()[:-4] + bytes(4))
    else:
        os.truncate(next(Path("backup").glob("net_last.*.state")), 500)
    assert "without its momentum" in run_cli(*train_words(LAST), "--max-batches", 6).stderr


def test_a_new_run_moves_an_earlier_ones_files_aside():
    project()
    run_cli(*train_words())
    before = FINAL.read_bytes()
    assert "moved to backup/earlier-1" in run_cli(*train_words()).stderr
    kept = Path("backup/earlier-1/net_final.weights")
    assert kept.read_bytes() == before != FINAL.read_bytes() and read_state(kept).iteration == 4


def test_clear_starts_again_from_finished_weights():
    project()
    run_cli(*train_words())
    assert "\n1, 0.667: " in run_cli(*train_words(FINAL), "-clear").stdout


def test_two_runs_cannot_share_files():
    project()
    with Checkpoints(Path("backup"), Path("net.cfg")):
        assert "Another run is saving" in run_cli(*train_words(), status=1).stderr


@pytest.mark.parametrize("iterations", [1, 3, 50])
def test_a_diverged_run_saves_nothing(iterations):
    project(savelast=1)
    run_cli(*train_words())
    before = {path: path.read_bytes() for path in Path("backup").glob("*.weights")}
    assert (
        "diverged"
        in run_cli(*train_words(), "--set", "learning_rate=1e30", "--max-batches", iterations, status=1).stderr
    )
    assert {path: path.read_bytes() for path in Path("backup").glob("*.weights")} == before


def test_a_repair_is_reported_and_the_run_goes_on():
    project()
    with Path("start.weights").open("r+b") as file:
        file.seek(20 + 4 * 60)
        file.write(np.float32(np.nan).tobytes())
    remarks = run_cli(*train_words("start.weights")).stderr
    assert "1 weights replaced. Values first turn non-finite in layer 0" in remarks
    assert np.isfinite(np.fromfile(FINAL, "<f4", offset=20)).all()
    assert "NaN" in run_cli("classify", "net.cfg", "start.weights", "pictures/red/shot0.png", status=1).stderr


def test_a_worse_model_never_replaces_the_best(monkeypatch):
    project(savelast=60)
    scores = iter([0.9, 0.5, 0.6, 0.95])
    monkeypatch.setattr(run_module, "validate", lambda *_: scored(next(scores)))
    run_cli(*train_words("--map"), "--max-batches", 100)  # _last is from before _best, and knows no score
    best = BEST.read_bytes()
    run_cli(*train_words(LAST, "--map"), "--max-batches", 170, "--seed", 9)
    assert BEST.read_bytes() == best
    run_cli(*train_words(FINAL, "--map"), "--max-batches", 171)
    assert read_state(BEST).best_score == 0.95


def test_a_damaged_or_unwritable_cache_costs_time_only(monkeypatch):
    monkeypatch.setenv("DARKNET_PY_CACHE", "cache")
    storage.remember("key", b"machine code")
    assert storage.recall("key") == b"machine code"
    os.truncate("cache/key", 40)
    assert storage.recall("key") is None
    monkeypatch.setenv("DARKNET_PY_CACHE", "cache/key/below a file")
    storage.remember("key", b"machine code")
    assert storage.recall("key") is None
