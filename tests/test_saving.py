"""Checkpoints and charts are written beside the run."""

import threading
from pathlib import Path

import pytest
from projects import make_project

import darknet_py
from darknet_py.training import charts, checkpoints, history


def train(callback=None, **more):
    return darknet_py.train("net.cfg", data="net.data", seed=1, validate=False, callback=callback, **more)


@pytest.fixture
def project(here):
    make_project("classifier")
    Path("net.data").write_text(Path("net.data").read_text() + "\nsaveweights=2\n")


def test_training_goes_on_during_a_save_which_holds_its_own_iteration(project, monkeypatch):
    train(overrides={"max_batches": 3}, backup="plain")
    moved_on, save = threading.Event(), checkpoints.Checkpoints.save
    monkeypatch.setattr(checkpoints.Checkpoints, "save", lambda *given: moved_on.wait(20) and save(*given))
    train(lambda progress: moved_on.set() if progress.iteration == 3 else None, overrides={"max_batches": 3})
    assert Path("backup/net_2.weights").read_bytes() == Path("plain/net_2.weights").read_bytes()
    assert checkpoints.read_state(Path("backup/net_2.weights")).iteration == 2


def test_a_save_that_fails_ends_the_run(project, monkeypatch):
    def full(*given):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoints.Checkpoints, "save", full)
    seen = []
    with pytest.raises(OSError, match="No space"):
        train(seen.append, overrides={"max_batches": 50})
    assert len(seen) <= 4


def test_training_goes_on_while_a_chart_is_drawn(project, monkeypatch):
    moved_on, waited = threading.Event(), []
    monkeypatch.setattr(history, "CHART_SECONDS", -1)
    monkeypatch.setattr(charts, "run_chart", lambda *_: waited.append(moved_on.wait(20)) or b"chart")
    train(lambda progress: moved_on.set() if progress.iteration == 3 else None, overrides={"max_batches": 3})
    assert waited and all(waited) and Path("backup/chart.png").is_file()
