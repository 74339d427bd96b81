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
WINDOWS = sys.platform == "win32"
STOPS = {"ctrl-c": signal.SIGINT}
STOPS |= dict.fromkeys(("ctrl-break", "close"), signal.SIGBREAK) if WINDOWS else {"term": signal.SIGTERM}
CONSOLE_EVENTS = {"ctrl-c": 0, "ctrl-break": 1, "close": 2}
# A background job starts with Ctrl-C ignored.
WITH_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import darknet_py.__main__"
# As Windows delivers an event: a new thread calls the handlers, and after a closed console the process is then ended.
WITH_CONSOLE_EVENTS = """
import ctypes, msvcrt, os, threading, time
def deliver():
    waiting, pipe = ctypes.c_ulong(), ctypes.c_void_p(msvcrt.get_osfhandle(0))
    while ctypes.windll.kernel32.PeekNamedPipe(pipe, None, 0, None, ctypes.byref(waiting), None) and not waiting.value:
        time.sleep(0.01)  # a blocked read of stdin would hold up the loading of libraries
    ctypes.windll.kernelbase.CtrlRoutine(event := int(input()))
    if event == 2:
        os._exit(99)
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
threading.Thread(target=deliver, daemon=True).start()
import darknet_py.__main__
"""


def project(kind="classifier", savelast=2):
    make_project(kind)
    edit("net.data", "backup =", f"savelast = {savelast}\nbackup =")


def stopped(words, how):
    """The status of a run in another process, which is stopped once it has saved."""
    command = [sys.executable, "-c", WITH_CONSOLE_EVENTS if WINDOWS else WITH_CTRL_C, *map(str, words)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        while not LAST.exists():
            assert process.poll() is None
            time.sleep(0.01)
        if how == "kill":
            process.kill()
        elif WINDOWS:
            print(CONSOLE_EVENTS[how], file=process.stdin, flush=True)
        else:
            process.send_signal(STOPS[how])
        return process.wait()


@pytest.mark.parametrize("how", ["kill", *STOPS])
@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_a_stopped_run_resumes_to_the_same_bytes(kind, how):
    project(kind, savelast=7)
    options = ["--max-batches", 300, "--set", "policy=poly", "--set", "ema_alpha=0.9"]
    if kind == "detector":
        edit("net.cfg", "jitter", "random=1\njitter")
        options += ["--set", "adam=1", "--set", "learning_rate=0.001"]
    run_cli(*train_words(), *options, "--seed", 5, "--backup", "unbroken")
    status = stopped([*train_words(), *options, "--seed", 5], how)
    assert status == (128 + STOPS[how] if how in STOPS else 1 if WINDOWS else -signal.SIGKILL) and not FINAL.exists()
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
    assert f"moved to {Path('backup/earlier-1')}" in run_cli(*train_words()).stderr
    kept = Path("backup/earlier-1/net_final.weights")
    assert kept.read_bytes() == before != FINAL.read_bytes() and read_state(kept).iteration == 4


def test_clear_starts_again_from_finished_weights():
    project()
    run_cli(*train_words())
    assert "\n1, 0.667: " in run_cli(*train_words(FINAL), "-clear").stdout


@pytest.mark.parametrize("held", ["chart.png", "net_last.weights", "net_last.names", "net_last.*.state", "*.jsonl"])
@pytest.mark.parametrize("resumes", [True, False])
def test_a_file_that_another_program_has_open_loses_no_work(held, resumes):
    project()
    run_cli(*train_words(), "--seed", 1)
    with next(Path("backup").glob(held)).open("rb"):
        remarks = run_cli(*train_words(*[LAST] * resumes), "--seed", 1, "--max-batches", 6).stderr
    spare = Path("backup/net_last-spare.weights")
    assert read_state(FINAL).iteration == read_state(spare if str(spare) in remarks else LAST).iteration == 6
    assert WINDOWS or not spare.exists()


def test_a_file_is_replaced_once_its_reader_lets_go(monkeypatch):
    storage.write_atomically(path := Path("file"), [b"old"])
    with path.open("rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda _: reader.close())
        storage.write_atomically(path, [b"new"])
    assert path.read_bytes() == b"new" and os.listdir() == ["file"]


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
