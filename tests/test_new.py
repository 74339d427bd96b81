"""`new`, from each way that labelled pictures are exported."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import arrays_of, contents, engine_from_file, run_cli
from projects import NAMES, edit, make_project

from darknet_py.formats.data import DataFile

pytestmark = pytest.mark.usefixtures("here")
ORDER = ["blue", "green", "red"]


def place(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).write_bytes(source.read_bytes() if isinstance(source, Path) else source.encode())


def split(index):
    return "val" if index % 4 == 0 else "train"


def pixels_of(image):
    label, x, y, w, h = np.loadtxt(image.with_suffix(".txt")) * (1, 48, 40, 48, 40)
    return NAMES[int(label)], round(x - w / 2), round(y - h / 2), round(w), round(h)


def ultralytics(images):
    for index, image in enumerate(images):
        place(image, f"source/images/{split(index)}/{image.name}")
        place(image.with_suffix(".txt"), f"source/labels/{split(index)}/{image.stem}.txt")
    place("path: ../elsewhere\nnames:\n  0: red\n  1: green\n  2: blue\n", "source/data.yaml")


def ultralytics_lists(images):
    shutil.copytree("pictures", "source/set/all")
    place(images[0], "source/runs/detect/train/results.png")
    for name in ("train", "val"):
        place("\n".join(f"./all/{x.name}" for i, x in enumerate(images) if split(i) == name), f"source/set/{name}.txt")
    place("path: ../set\ntrain: train.txt\nval: [val.txt]\nnames: [red, green, blue]", "source/cfg/pets.yaml")


def label_img(images):
    shutil.copytree("pictures", "source")
    place("\n".join(NAMES), "source/classes.txt")


def voc(images):
    for image in images:
        name, x, y, w, h = pixels_of(image)
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}.0</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
        part = "<part><name>hand</name></part>"
        found = f"<object><name>{name}</name>{part}<bndbox>{box}</bndbox></object>"
        text = f"<annotation><filename>old.jpg</filename>{found}</annotation>"
        (
            place(image, f"source/VOC2007/JPEGImages/{image.name}"),
            place(text, f"source/VOC2007/Annotations/{image.stem}.xml"),
        )
    place(images[1], "source/VOC2007/SegmentationClass/shot1.bmp")
    place("0 .5 .5 .1 .1", "source/VOC2007/JPEGImages/shot2.txt")  # LabelImg was once set to YOLO
    for name in ("train", "val"):
        place(
            "\n".join(x.stem for i, x in enumerate(images) if split(i) == name),
            f"source/VOC2007/ImageSets/Main/{name.title()}.txt",
        )


def coco(images, folder="source/{}2017", labels="source/annotations/instances_{}2017.json"):
    for name in ("train", "val"):
        own = [image for index, image in enumerate(images) if split(index) == name]
        categories = [
            {"id": 0, "name": "all"},
            *({"id": 7 * k + 1, "name": n, "supercategory": "all"} for k, n in enumerate(NAMES)),
        ]
        content = {"categories": categories, "images": [], "annotations": []}
        for index, image in enumerate(own):  # the two folders have the same file names
            label, *box = pixels_of(image)
            place(image, f"{folder.format(name)}/{index}.png")
            content["images"].append({"id": index, "file_name": f"{index}.png", "width": 48, "height": 40})
            content["annotations"].append({"image_id": index, "category_id": 7 * NAMES.index(label) + 1, "bbox": box})
        place(json.dumps(content), labels.format(name))


def roboflow_coco(images):
    coco(images, "source/{}", "source/{}/_annotations.coco.json")
    shutil.copy("source/val/_annotations.coco.json", "source/val/a copy.json")


def new(*words, status=0):
    return run_cli("new", "my project", "--like", "net.cfg", *words, status=status)


@pytest.mark.parametrize("layout", [ultralytics, ultralytics_lists, label_img, voc, coco, roboflow_coco])
def test_every_layout_gives_the_same_boxes(layout):
    images = make_project("detector", 20)
    layout(images)
    before, command = contents("source"), new("--data", "source", "--max-batches", 2).stdout
    data, truth = (
        DataFile(Path("my project/net.data")),
        {x.read_bytes(): (i, np.loadtxt(x.with_suffix(".txt"))) for i, x in enumerate(images)},
    )
    names, lists = (
        data.file("names").read_text().split(),
        [data.file(key).read_text().splitlines() for key in ("train", "valid")],
    )
    assert sum(map(len, lists)) == 20 and all(lists) and sorted(names) == ORDER
    for name, paths in zip(("train", "val"), lists, strict=True):
        for path in map(Path("my project").joinpath, paths):
            (index, expected), found = truth.pop(path.read_bytes()), np.loadtxt(path.with_suffix(".txt"))
            assert names[int(found[0])] == NAMES[int(expected[0])] and found[1:] == pytest.approx(
                expected[1:], abs=1e-5
            )
            assert layout is label_img or split(index) == name
    assert "mean_average_precision" in run_cli(*shlex.split(command)[1:]).stdout and contents("source") == before


def test_heads_anchors_and_weights_follow_the_data(cpu, trained):
    trained("detector")
    Path("net.names").write_text("\n".join([*NAMES, "d", "e"]))
    edit("net.data", "valid = list.txt\n", "")
    assert "Kept 2 of 3" in new("--data", "net.data", "--weights", "final.weights").stderr
    old, made = (
        engine_from_file(cpu, Path("net.cfg"), Path("final.weights")),
        engine_from_file(cpu, Path("my project/net.cfg"), Path("my project/start.weights")),
    )
    assert (made.model.classes, made.model.layers[4].y.channels, made.seen) == (5, 20, 0)
    assert all(map(np.array_equal, arrays_of(old)[2], arrays_of(made)[2]))
    (small, large), bias = made.model.last_head.anchors * (48, 40), arrays_of(made)[4][0]
    assert 12 <= small.mean() < large.mean() <= 20 and bias[4] == pytest.approx(-4.6)


def test_a_project_trains_from_its_pretrained_weights_unasked():
    make_project("classifier", 30)
    new("--data", "pictures", "--weights", "start.weights", "--max-batches", 2)
    Path("elsewhere").mkdir()
    shutil.copy("my project/net.cfg", "elsewhere")

    def result(name, *words):
        run_cli("train", *words, "--data", "my project/net.data", "--seed", 1, "--backup", name)
        return Path(name, "net_final.weights").read_bytes()

    named = result("named", "my project/net.cfg", "my project/start.weights")
    assert result("unasked", "my project/net.cfg") == named
    borrowed = result("borrowed", "elsewhere/net.cfg")
    edit("my project/net.data", "start =", "# start =")
    assert result("random", "my project/net.cfg") == borrowed != named


def test_class_folders_get_a_repeatable_split_with_every_class_in_it():
    make_project("classifier", 30)
    edit("net.cfg", "output=3", "output=1000")
    new("--data", "pictures")
    valid = Path("my project/valid.txt").read_text()
    assert (
        all(0 < valid.count(f"/{name}/") < 5 for name in NAMES)
        and "output=3\n" in Path("my project/net.cfg").read_text()
    )
    assert "exists" in new("--data", "pictures", status=1).stderr
    shutil.rmtree("my project")
    new("--data", "pictures")
    assert Path("my project/valid.txt").read_text() == valid


@pytest.mark.parametrize(
    ("layout", "file", "content", "message"),
    [
        (voc, "VOC2007/Annotations/shot1.xml", "<annotation><object>", "shot1.xml: not valid XML"),
        (
            voc,
            "VOC2007/Annotations/shot1.xml",
            "<annotation><object><name>a</name></object></annotation>",
            "xmin> is missing",
        ),
        (voc, "VOC2007/Annotations/lost.xml", "<annotation/>", "lost.xml: its image"),
        (coco, "annotations/instances_val2017.json", "{", "not valid JSON"),
        (
            coco,
            "annotations/instances_val2017.json",
            '{"images": [], "categories": [], "annotations": [{}]}',
            "not COCO boxes",
        ),
        (ultralytics, "labels/val/shot0.txt", "3 .5 .5 .1 .1", "shot0.txt:1: class 3"),
    ],
)
def test_a_bad_source_is_named_and_nothing_is_left(layout, file, content, message):
    layout(make_project("detector"))
    place(content, f"source/{file}")
    assert message in new("--data", "source", status=1).stderr and not list(Path().glob("*my project*"))


def test_a_class_survives_a_misleading_path():
    for index, image in enumerate(make_project("classifier")):
        place(image, f"source/{['train', 'bus'][index % 2]}/day one/not a {['bus', 'train'][index % 2]} {index}.png")
    new("--data", "source")
    labels, files = Path("my project/net.labels").read_text().split(), list(Path("my project/images").rglob("*.png"))
    assert len(files) == 12 and Path("my project/net.names").read_text() == "bus\ntrain\n"
    for file in files:  # as Darknet finds a class
        assert [label in str(file) for label in labels] == ["a_train" in file.name, "a_bus" in file.name]


def test_two_descriptions_that_disagree():
    ultralytics(make_project("detector"))
    place("names: [person]", "source/coco.yaml")
    assert "different classes" in new("--data", "source", status=1).stderr
    assert "(red, green, blue)" in new("--data", "source/data.yaml").stderr
