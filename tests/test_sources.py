"""Random sets in every format come back as they were labelled, and an ambiguous one is refused."""

import json
import os
from pathlib import Path
from random import Random

import numpy as np
import pytest
from exports import WRITERS, coco, label_img, labelme, photo, put, read_project, voc
from helpers import contents, run_cli, write_cfg
from projects import CFGS, edit, make_project, train_words

import darknet_py
from darknet_py import DarknetError

CLASSES = ["cat", "Dog", "no", "007", "traffic light", "a&b <c>", "猫", "crème #1", "x: y", 'say "hi"']
STEMS = ["1", "2", "img 01", "a.b", "IMG_0001", "été", "x#1", "frame_000001", "[1]"]


@pytest.fixture(autouse=True)
def _cfg(here):
    write_cfg(Path("net.cfg"), CFGS["detector"])


def new(*data, **options):
    return darknet_py.new("project #1", like="net.cfg", data=data or "source", **options)


def random_set(random):
    names, photos = random.sample(CLASSES, random.randint(1, 5)), []
    for split in ("train", "val"):  # with the same stems in both
        for index, stem in enumerate(random.sample(STEMS, random.randint(3, 7))):
            size, boxes = (random.randint(30, 90), random.randint(30, 90)), []
            for _ in range(random.randint(index < 3, 4)):
                (left, right), (top, bottom) = (sorted(random.sample(range(0, side + 1, 3), 2)) for side in size)
                boxes.append((random.choice(names), left, top, right, bottom))
            turn = random.choice([1, 1, 6, 8] if size[0] != size[1] else [1])
            photos.append(photo(random, stem, split, boxes, size, turn))
    return photos, names


def assert_holds(project, photos):
    found = read_project(project.folder)
    assert found.keys() == {x.content for x in photos}
    for x in photos:
        side, boxes = found[x.content]
        assert side.startswith(x.split) and [box[0] for box in boxes] == [box[0] for box in x.boxes]
        corners = np.reshape([box[1:] for box in boxes], (-1, 4)) * np.tile(x.size, 2)
        np.testing.assert_allclose(corners, np.reshape([box[1:] for box in x.boxes], (-1, 4)), atol=1e-3)
    account = project.account
    assert account.images_found == account.images_used.total() + account.images_left_out.counts.total()
    assert account.boxes_found == account.boxes_used + account.boxes_left_out.counts.total()
    assert account.boxes_used == sum(len(x.boxes) for x in photos)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_EXAMPLES", "5"))))
@pytest.mark.parametrize("tool", WRITERS)
def test_a_random_set_comes_back(tool, seed):
    photos, names = random_set(random := Random(f"{tool} {seed}"))
    WRITERS[tool](Path("source"), photos, names, random)
    before = contents("source")
    assert_holds(new(), photos)
    assert contents("source") == before


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_EXAMPLES", "5"))))
def test_sources_of_any_kinds_merge_by_name(seed):
    random, photos = Random(seed), []
    for tool in (tools := random.sample(sorted(WRITERS), 3)):
        own, names = random_set(random)
        WRITERS[tool](Path(tool), own, names, random)
        photos += own
    assert_holds(new(*tools), photos)


def some(count=4, **options):
    return [photo(Random(index), str(index), "val" if index == 0 else "train", **options) for index in range(count)]


def test_a_neighbouring_set_stays_out():
    WRITERS["ultralytics boxes"](Path("sets/ours"), photos := some(), ["cat"], Random(0))
    WRITERS["ultralytics boxes"](Path("sets/other"), some(size=(50, 50)), ["cat"], Random(0))
    Path("sets/ours/data.yaml").rename("sets/ours.yaml")
    edit("sets/ours.yaml", "train:", "path: ours\ntrain:")
    assert_holds(new("sets/ours.yaml"), photos)


@pytest.mark.parametrize(("choice", "box"), [("upright", (5, 5, 30, 20)), ("stored", (30, 20, 55, 35))])
def test_a_photo_that_is_upside_down_needs_a_choice(choice, box):
    voc(Path("source"), photos := some(orientation=3), ["cat"], Random(0))
    with pytest.raises(DarknetError, match="--exif"):
        new()
    assert_holds(new(exif=choice), [x._replace(boxes=[("cat", *box)]) for x in photos])


def test_boxes_drawn_on_the_stored_photo_are_turned():
    photos = some(size=(40, 60), orientation=6)
    coco(
        Path("source"), [x._replace(size=(60, 40), boxes=[("cat", 30, 5, 55, 20)]) for x in photos], ["cat"], Random(0)
    )
    assert_holds(new(), [x._replace(boxes=[("cat", 20, 30, 35, 55)]) for x in photos])


def test_a_declared_size_of_another_shape_needs_a_choice():
    labelme(Path("source"), [x._replace(size=(120, 40)) for x in some()], ["cat"], Random(0))
    with pytest.raises(DarknetError, match="--sizes declared"):
        new()
    assert_holds(new(sizes="declared"), some(boxes=[("cat", 2.5, 5, 15, 20)]))


def test_two_kinds_of_label_that_disagree_need_a_choice():
    voc(Path("source"), photos := some(), ["cat"], Random(0))
    label_img(Path("source"), some(boxes=[("cat", 9, 9, 40, 30)]), ["cat"], Random(0))
    with pytest.raises(DarknetError, match="--format"):
        new()
    assert_holds(new(format="voc"), photos)


def test_what_is_left_out_is_accounted_for():
    labelme(Path("source"), photos := some(), ["cat"], Random(0))
    put("source/train/photos/later.jpg", photo(Random(9), "", "").content)
    content = json.loads((file := Path("source/train/labels/1.json")).read_text())
    for kind, points in (("point", [[1, 1]]), ("rectangle", [[3, 3], [3, 9]]), ("rectangle", [[70, 3], [80, 9]])):
        content["shapes"].append({"label": "cat", "shape_type": kind, "points": points})
    file.write_text(json.dumps(content))
    assert_holds(project := new(), photos)
    assert "Images: 5 found = 4 used (3 train, 1 valid) + 1 left out" in str(project.account)
    assert "Boxes: 7 found = 4 used + 3 left out" in str(project.account)


@pytest.mark.parametrize("row", ["1 .2 .2 .6 .2 .4 .8", "1 .2 .2 .6 .2 .6 .8 .2 .8", "1 .4 .5 .4 .6 .3 .3 2 .5 .5 1"])
def test_plain_training_takes_a_long_row_as_its_box(row):
    def weights(text):
        for image in make_project("detector", 3):
            image.with_suffix(".txt").write_text(text)
        run_cli(*train_words("--seed", 1))
        return Path("backup/net_final.weights").read_bytes()

    assert weights(row) == weights("1 .4 .5 .4 .6") != weights("1 .4 .5 .4 .5")


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        ("0 .5 .5 .4 .4\n0 .5 .5 .4 .4", "1 of 13 boxes repeat"),
        ("0 .5 .5 .4 .4\n1 .5 .5 .4 .4", "another class"),
        ("0 .5 .5 .4 .01", "under a pixel"),
        ("0 1.02 .5 .4 .4", "mostly outside"),
        ("".join(f"0 .{k} .5 .125 .125\n" for k in range(2, 8)), "Set width=64 and height=64"),
        (None, "identical to training images"),
    ],
)
def test_check_finds_dirty_data(labels, doubt):
    images = make_project("detector")
    Path("list.txt").write_text("\n".join(map(str, images[1:]))), Path("valid.txt").write_text(str(images[0]))
    edit("net.data", "valid = list.txt", "valid = valid.txt")
    assert darknet_py.check("net.cfg", data="net.data").doubts == []
    put(images[0].with_suffix(".txt"), labels) if labels else put(images[0], images[1].read_bytes())
    [line] = [line for line in run_cli("check", "net.cfg", "--data", "net.data").stdout.splitlines() if "Dirty" in line]
    assert doubt in line and "shot0." in line


@pytest.mark.parametrize(
    ("train", "valid"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "eval"),
        ("x/train", "x/val"),
    ],
)
def test_folders_of_splits_are_not_classes(train, valid):
    make_project("classifier")
    for index, x in enumerate(some(8)):
        put(Path("source", valid if index < 2 else train, ["cat", "dog"][index % 2], f"{x.name}.jpg"), x.content)
    project = new()
    assert project.names == ["cat", "dog"] and project.account.images_used == {"train": 6, "valid": 2}


@pytest.mark.parametrize(("images", "labels"), [("images", "annotations"), ("Images", "Labels"), (".", "labels")])
def test_yolo_labels_in_a_folder_of_their_own(images, labels):
    label_img(Path("source", images), photos := some(), ["cat"], Random(0))
    for file in list(Path("source", images).rglob("*.txt")):
        put(Path("source", labels, file.relative_to(Path("source", images))), file.read_bytes()), file.unlink()
    assert_holds(new(), photos)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("labels/train/classes.txt", "dog\ncat", "different orders"), ("images/train/1.txt", "", "different labels")],
)
def test_files_that_contradict_each_other_are_refused(file, content, message):
    WRITERS["ultralytics boxes"](Path("source"), some(), ["cat", "dog"], Random(0))
    put(f"source/{file}", content)
    with pytest.raises(DarknetError, match=message):
        new()
