"""A project over several rounds: moved, corrected, added to and started from."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from random import Random

import numpy as np
import pytest
from exports import label_img, photo, put, read_project, voc
from helpers import contents, run_cli, write_cfg
from projects import CFGS, NAMES, edit, make_project

import darknet_py
from darknet_py import Network
from darknet_py.datasets import survey
from darknet_py.projects import refreshing

pytestmark = pytest.mark.usefixtures("here")


def photos(numbers, **options):
    return [photo(Random(number), str(number), "all", **options) for number in numbers]


@pytest.fixture
def project():
    voc(Path("work/source"), photos(range(30)), ["cat"], Random(0))
    like = write_cfg(Path("net.cfg"), CFGS["detector"])
    return darknet_py.new("work/project", like=like, data="work/source", max_batches=2).folder


def run(command, folder, *words, status=0):
    return run_cli(command, f"{folder}/net.cfg", *words, "--data", f"{folder}/net.data", status=status).stderr


def sides(folder):
    return {content: side for content, (side, _) in read_project(folder).items()}


def test_a_copy_trains_into_itself(project):
    shutil.copytree(project, "copy", symlinks=True)
    before = contents(project)
    run("train", "copy")
    assert Path("copy/backup/net_final.weights").exists() and contents(project) == before


@pytest.mark.parametrize("moved", ["work", "work/project"])
def test_a_moved_project_still_follows_its_source(project, moved):
    Path(moved).rename("elsewhere")
    folder, source = ("elsewhere/project", "elsewhere/source") if moved == "work" else ("elsewhere", "work/source")
    voc(Path(source), photos([99]), ["cat"], Random(0))
    assert "1 images are new" in run("train", folder) and len(sides(folder)) == 31


def test_it_outlives_its_source(project):
    shutil.rmtree("work/source")
    assert "is not there" in run("train", project) and len(sides(project)) == 30


@pytest.mark.parametrize("command", ["train", "check", "test"])
def test_corrections_arrive_and_edits_in_the_project_stay(project, command):
    Network.load(project / "net.cfg").save("random.weights")
    corrected, edited, both, gone = photos(range(4), boxes=[("cat", 30, 20, 60, 40)])
    for x in (edited, both):
        next(project.glob(f"images/*-{x.name}.txt")).write_text("0 0.5 0.5 1 1\n")
    voc(Path("work/source"), [corrected, both], ["cat"], Random(0))
    for suffix in ("jpg", "xml"):
        os.unlink(f"work/source/all/{gone.name}.{suffix}")
    remarks, found = run(command, project, "random.weights"), read_project(project)
    assert all(said in remarks for said in ("1 label files have changed (", "edits are kept", "1 images are gone"))
    assert found[corrected.content][1] == [("cat", 0.5, 0.5, 1, 1)] and gone.content not in found
    assert found[edited.content][1] == found[both.content][1] == [("cat", 0, 0, 1, 1)]


def test_an_unchanged_project_is_not_read(project, monkeypatch):
    monkeypatch.setattr(refreshing, "read_source", None)
    monkeypatch.setattr(survey, "read_image", None)
    assert "source" not in run("check", project)


def test_an_image_keeps_its_side_and_its_copies_share_it(project):
    first, random = sides(project), Random(0)
    assert 2 < list(first.values()).count("valid") < 12
    for round_ in range(1, 4):
        copies = [x._replace(name=f"copy {round_} of {x.name}") for x in random.sample(photos(range(30)), 8)]
        voc(Path("work/source"), [*photos(range(100 * round_, 100 * round_ + 5)), *copies], ["cat"], random)
        run("check", project)
        assert first.items() < (first := sides(project)).items()
    darknet_py.new("afresh", like="net.cfg", data="work/source")
    assert sides("afresh") == first


def test_a_classifiers_image_follows_its_folder():
    make_project("classifier", 30)
    darknet_py.new("project", like="net.cfg", data="pictures", max_batches=2)
    Path("pictures/red/shot0.png").rename("pictures/blue/shot0.png")
    assert "1 images have another class" in run("train", "project")
    lines = "".join(Path(f"project/{side}.txt").read_text() for side in ("train", "valid"))
    assert [lines.count(f"/{name}/") for name in NAMES] == [9, 10, 11]


def test_a_new_class_names_the_command_that_adds_it(project):
    run("train", project)
    before = sides(project)
    voc(Path("work/source"), photos([99], boxes=[("dog", 5, 5, 30, 30)]), ["dog"], Random(0))
    run_cli(*shlex.split(run("train", project, status=1).partition("run: darknet-py")[2]))
    assert before.items() < sides("work/project-2").items()
    assert Path("work/project-2/net.names").read_text() == "cat\ndog\n"


def test_the_next_project_keeps_what_was_done_in_this_one(project):
    (edited, dropped), [own] = photos(range(2)), photos([50])
    next(project.glob("images/*-0.txt")).write_text("0 0.5 0.5 1 1\n")
    put(project / "images/mine.jpg", own.content), put(project / "images/mine.txt", "0 0.25 0.25 0.5 0.5")
    for file in (project / "train.txt", project / "valid.txt"):
        file.write_text("".join(line for line in file.read_text().splitlines(True) if "-1.jpg" not in line))
    edit(project / "train.txt", "images/", "images/mine.jpg\nimages/"), edit(project / "net.names", "cat", "Katze")
    run("train", project)
    voc(Path("work/source"), photos([99], boxes=[("ant", 5, 5, 30, 30)]), ["ant"], Random(0))
    remarks = run_cli(*shlex.split(run("train", project, status=1).partition("run: darknet-py")[2])).stderr
    voc(Path("work/source"), photos([100]), ["cat"], Random(0))
    run("check", "work/project-2")
    found = read_project("work/project-2")
    assert found[edited.content][1] == [("Katze", 0, 0, 1, 1)] and dropped.content not in found and len(found) == 32
    assert found[own.content] == ("train", [("Katze", 0, 0, 0.5, 0.5)]) and "the 1 classes that they know" in remarks


def test_an_update_that_was_stopped_is_not_taken_for_an_edit(project, monkeypatch):
    voc(Path("work/source"), photos([0], boxes=[("cat", 0, 0, 30, 20)]), ["cat"], Random(0))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(refreshing, "remember", None)
        run("check", project)
    voc(Path("work/source"), [last := photos([0], boxes=[("cat", 0, 0, 60, 40)])[0]], ["cat"], Random(0))
    run("check", project)
    assert read_project(project)[last.content][1] == [("cat", 0, 0, 1, 1)]


def test_a_detector_keeps_the_classes_that_it_knows(trained):
    trained("detector")
    label_img(Path("more"), photos(range(5), boxes=[("ant", 1, 1, 50, 30)]), ["ant", "blue"], Random(0))
    made = darknet_py.new(
        "p", like="net.cfg", weights="final.weights", weights_names="net.names", data=["more", "net.data"]
    )
    old, new = Network.load("net.cfg", "final.weights", names=NAMES), Network.load(made.cfg, made.weights)
    assert new.names != NAMES and len(new.names) == 4
    for image in sorted(Path("pictures").glob("*.png")):
        before, after = old.detect(image), new.detect(image)
        assert [box.name for box in before] == [box.name for box in after] != []
        np.testing.assert_allclose([box[2:] for box in after], [box[2:] for box in before], atol=1e-5)


def test_a_classifier_keeps_the_classes_that_it_knows(trained):
    trained("classifier")
    for x in photos(range(3)):
        put(f"pictures/ant/{x.name}.jpg", x.content)
    made = darknet_py.new("p", like="net.cfg", weights="final.weights", weights_names="net.names", data="pictures")
    network = Network.load(made.cfg, made.weights)
    for image in Path("pictures").glob("*/*.png"):
        assert network.classify(image)[0].name == image.parent.name


@pytest.mark.skipif(not shutil.which("darknet"), reason="needs the original darknet")
@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_darknet_itself_trains_a_moved_project(kind):
    make_project(kind)
    edit("net.cfg", "[dropout]\nprobability=0.05\n", "")
    darknet_py.new("made", like="net.cfg", data="net.data", max_batches=3)
    Path("made").rename("moved"), shutil.rmtree("pictures")
    done = subprocess.run(
        ["darknet", kind, "train", "net.data", "net.cfg"], cwd="moved", capture_output=True, text=True
    )
    assert "Too many or too few labels" not in done.stdout + done.stderr  # it may crash as it exits, with any data
    engine = Network.load("moved/net.cfg", max(Path("moved/backup").glob("*.weights"), key=os.path.getmtime)).engine
    assert engine.seen == 3 * engine.settings.batch
