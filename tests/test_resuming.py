"""A resumed run goes on as it was, or says what has changed."""

import json
from pathlib import Path

import pytest
from helpers import run_cli, scored
from projects import edit, make_project, train_words

import darknet_py
from darknet_py.training import run as run_module
from darknet_py.training.checkpoints import read_state

LAST, BEST, FINAL = (Path(f"backup/net_{tag}.weights") for tag in ("last", "best", "final"))
OVERRIDES = {"max_batches": 12, "policy": "poly", "learning_rate": 0.02}


@pytest.fixture(autouse=True)
def _project(here):
    make_project("classifier")


def train(stop=None, overrides=OVERRIDES, **options):
    darknet_py.train(
        "net.cfg", data="net.data", seed=5, overrides=overrides, callback=lambda p: p.iteration != stop, **options
    )


def log(folder="backup"):
    return [json.loads(line) for line in Path(folder, "net_log.jsonl").read_text().splitlines()]


def test_it_keeps_its_overrides_and_its_data():
    train(backup="whole"), train(stop=6)
    assert "exactly as it stopped." in run_cli("train", "net.cfg", LAST).stderr
    assert FINAL.read_bytes() == Path("whole/net_final.weights").read_bytes()
    header = log()[0]
    assert (header["seed"], header["cfg"], header["data"]) == (5, "net.cfg", "net.data")
    assert (
        header["overrides"] == {k: str(v) for k, v in OVERRIDES.items()} and header["version"] == darknet_py.__version__
    )


@pytest.mark.parametrize(
    ("change", "words", "said"),
    [
        (None, ["--set", "learning_rate=0.01"], "learning_rate from 0.02 to 0.01"),
        (None, ["--seed", 6], "seed from 5 to 6"),
        (("net.cfg", "learning_rate=0.05", "learning_rate=0.03"), [], "learning_rate from 0.02 to 0.03"),
        (("net.cfg", "probability=0.05", "probability=0.2"), [], "the cfg's layers"),
        (("list.txt", "pictures/red/shot0.png\n", ""), [], "the training images or labels"),
    ],
)
def test_a_change_is_named(change, words, said):
    train(stop=6)
    change and edit(*change)
    remarks = run_cli(*train_words(LAST, *words)).stderr
    assert said in remarks and "exactly" not in remarks and said in log()[0]["resumed"][0]["changes"]


@pytest.mark.parametrize("batch", [4, 16])
def test_another_batch_loses_no_line_of_the_log(batch):
    train(stop=6)
    before = log()[1:]
    run_cli(*train_words(LAST, "--batch", batch, "--max-batches", 14))
    images = [record["images"] for record in log()[1:] if "loss" in record]
    assert log()[1:7] == before and images == [*range(8, 49, 8), *range(48 + batch, 14 * batch + 1, batch)]


def test_a_score_on_other_images_is_not_one_to_beat(monkeypatch):
    scores = iter([0.9, 0.3])
    monkeypatch.setattr(run_module, "validate", lambda *_: scored(next(scores)))
    train()
    old = BEST.read_bytes()
    edit("list.txt", "pictures/red/shot0.png\n", "")
    run_cli(*train_words(FINAL, "--max-batches", 14))
    assert read_state(BEST).best_score == 0.3 and old in map(Path.read_bytes, Path().glob("backup/earlier-*/*best.w*"))


def test_repeating_a_stopped_command_points_to_last():
    train(stop=6)
    stopped = LAST.read_bytes()
    assert f"{LAST} is from a run that stopped after iteration 6" in run_cli(*train_words()).stderr
    assert stopped in map(Path.read_bytes, Path("backup").rglob("*_last.weights"))


def test_a_short_run_leaves_its_warm_up():
    edit("net.cfg", "[net]", "[net]\nburn_in=1000")
    run_cli(*train_words("--max-batches", 20))
    assert [record["rate"] for record in log()[2:21]] == [0.05] * 19
