"""Files as people save them give the clean file's result, and faulty ones a message that names the cause."""

import json
import os
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import run_cli
from PIL import Image
from projects import edit, make_project, train_words

from darknet_py.datasets import survey
from darknet_py.formats.images import read_image
from darknet_py.tasks import drawing
from darknet_py.tasks.classify.examples import ClassFinder

pytestmark = pytest.mark.usefixtures("here")
MAP = ["test", "net.cfg", "final.weights", "--data", "net.data"]


def rewrite(pattern, change, encoding="utf-8"):
    for path in (path for part in pattern.split() for path in Path().glob(part)):
        path.write_bytes(change(path.read_text()).encode(encoding))


def move_images(rename, rename_label=None):
    lines = []
    for line in Path("list.txt").read_text().split():
        target = Path(rename(line))
        label = Path(rename_label(line)) if rename_label else target.with_suffix(".txt")
        for old, new in ((Path(line), target), (Path(line).with_suffix(".txt"), label)):
            new.parent.mkdir(parents=True, exist_ok=True)
            old.rename(new)
        lines.append(f"{target}\n")
    Path("list.txt").write_text("".join(lines))


ALL, LABELS = "net.cfg net.data net.names list.txt pictures/*.txt", "pictures/*.txt"
ORDINARY = {
    "crlf": lambda: rewrite(ALL, lambda t: t.replace("\n", "\r\n")),
    "old mac": lambda: rewrite(ALL, lambda t: t.replace("\n", "\r")),
    "utf-8 mark": lambda: rewrite(ALL, str, "utf-8-sig"),
    "utf-16": lambda: rewrite(ALL, str, "utf-16"),
    "utf-16 big-endian": lambda: rewrite(ALL, lambda t: "\ufeff" + t, "utf-16-be"),
    "padding": lambda: rewrite(ALL, lambda t: "\n " + t.replace("\n", " \t\n\n  ")),
    "no last newline": lambda: rewrite(ALL, str.rstrip),
    "comments": lambda: rewrite("net.cfg net.data", lambda t: "# about\n" + t.replace("\n", "  # note, or two\n")),
    "spaced keys": lambda: rewrite("net.cfg", lambda t: t.replace("=", " = ").replace(",", " , ")),
    "quoted paths": lambda: (
        rewrite("list.txt", lambda t: re.sub(".+", r'"\g<0>"', t)),
        edit("net.data", "= net.names", "= 'net.names'"),
    ),
    "backslashes": lambda: rewrite("list.txt", lambda t: t.replace("/", "\\")),
    "spaces and scripts": lambda: move_images(lambda p: f"My Drive #2/照片 é/{p}"),
    "suffixes": lambda: move_images(lambda p: p.replace(".png", ".v2.JpEg")),
    "labels tree": lambda: move_images(
        lambda p: f"images/set/images/train/{p[9:]}", lambda p: f"images/set/labels/train/{p[9:-4]}.txt"
    ),
    "voc tree": lambda: move_images(lambda p: f"JPEGImages/{p[9:]}", lambda p: f"labels/{p[9:-4]}.txt"),
    "tabs": lambda: rewrite(LABELS, lambda t: t.replace(" ", "\t")),
    "commas between": lambda: rewrite(LABELS, lambda t: t.replace(" ", ",")),
    "decimal commas": lambda: rewrite(LABELS, lambda t: t.replace(".", ",")),
    "decimal commas and semicolons": lambda: rewrite(LABELS, lambda t: t.replace(".", ",").replace(" ", ";")),
    "float class": lambda: rewrite(LABELS, lambda t: t[0] + ".0" + t[1:]),
    "exponent class": lambda: rewrite(LABELS, lambda t: t[0] + "e0" + t[1:]),
}


@pytest.mark.parametrize("change", ORDINARY)
def test_an_ordinary_file_gives_the_clean_result(trained, change):
    trained("detector")
    clean = run_cli(*MAP).stdout
    ORDINARY[change]()
    assert run_cli(*MAP).stdout == clean


def test_a_data_set_can_be_used_from_elsewhere(trained, monkeypatch):
    trained("detector")
    clean = run_cli(*MAP).stdout
    monkeypatch.chdir("pictures")
    assert run_cli("test", "../net.cfg", "../final.weights", "--data", "../net.data").stdout == clean


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16", "CMYK"])
def test_image_modes(mode):
    grey = np.add.outer(np.arange(40), np.arange(48) * 4).astype(np.uint8)
    picture = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    picture.save(path := Path("a.jpg" if mode == "CMYK" else "a.png"), quality=100)
    np.testing.assert_allclose(read_image(path), np.dstack([grey] * 3), atol=3 if mode == "CMYK" else 0)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (3, 2), (8, 3)])
def test_exif_rotation(suffix, orientation, turns):
    upright, exif = np.dstack([np.add.outer(np.arange(40) * 2, np.arange(48) * 3).astype(np.uint8)] * 3), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(upright, turns)).save(
        f"a{suffix}", exif=exif, **{} if suffix == ".tif" else {"quality": 100}
    )
    np.testing.assert_allclose(read_image(Path(f"a{suffix}")), upright, atol=4)


def test_names_stay_text_in_json_and_pictures(trained, caplog):
    trained("detector")
    Path("net.names").write_text('2" nail\\\n青柠 é\n007\n')
    run_cli(
        "detect",
        "net.cfg",
        "final.weights",
        *(f"pictures/shot{i}.png" for i in range(3)),
        "--data",
        "net.data",
        "--out",
        "r.json",
    )
    assert [entry["objects"][0]["name"] for entry in json.loads(Path("r.json").read_bytes())] == [
        '2" nail\\',
        "青柠 é",
        "007",
    ]
    words = ["青柠", "苹果", "사과", "포도", "μήλο", "яблоко", "آلو"]
    assert (
        len({drawing._lettering(word, 20).tobytes() for word in words}) == len(words)
        and "No installed font" not in caplog.text
    )


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/train/rain/cat.jpg", "rain"),
        ("/train/0012_bobcat.jpg", "bobcat"),
        ("/location/cat.7.jpg", "cat"),
        ("/x/cat12.jpg", "cat"),
        ("/x/my hot dog.jpg", "hot dog"),
        ("/x/img_10.jpg", "10"),
        ("/dog/day one/a.jpg", "dog"),
        ("/set/train/0_cat.jpg", "cat"),
        ("/set/train/0.jpg", "train"),
        ("/x/cat_and_dog.jpg", None),
        ("/x/location.jpg", None),
    ],
)
def test_the_class_of_an_image(path, name):
    labels = ["cat", "bobcat", "rain", "dog", "hot dog", "1", "10", "train"]
    if name:
        assert labels[ClassFinder(labels)(path)] == name
    else:
        with pytest.raises(ValueError, match="folder named after its class"):
            ClassFinder(labels)(path)


def spoil(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def weights():
    return Path("start.weights").read_bytes()


LABEL, ROUTE = "pictures/shot2.txt", "[maxpool]\nsize=2\nstride=2\n[upsample]\n[route]\nlayers=-1,2\n[dropout]"
FAULTY = {
    "class from 1": (lambda: spoil(LABEL, "\n3 .5 .5 .1 .1"), "shot2.txt:2: class 3 .* start at 1"),
    "named class": (lambda: spoil(LABEL, "red .5 .5 .1 .1"), "shot2.txt:1: cannot read"),
    "pixels": (lambda: spoil(LABEL, "1 24 20 12 10"), "shot2.txt:1: 24 looks like pixels"),
    "six columns": (lambda: spoil(LABEL, "1 .5 .5 .1 .1 .9"), "shot2.txt:1: expected five"),
    "nan": (lambda: spoil(LABEL, "1 .5 nan .1 .1"), "shot2.txt:1: expected five finite"),
    "negative": (lambda: spoil(LABEL, "1 .5 .5 -.1 .1"), "shot2.txt:1: .*negative"),
    "no labels": (lambda: [path.unlink() for path in Path().glob(LABELS)], "no image has a label file"),
    "cut image": (lambda: os.truncate("pictures/shot2.png", 900), r"shot2.png: not an image.*list.txt:3"),
    "missing image": (lambda: os.remove("pictures/shot2.png"), "list.txt:3: pictures/shot2.png"),
    "empty list": (lambda: spoil("list.txt", "\n"), "list.txt: the list is empty"),
    "missing list": (lambda: os.remove("list.txt"), "net.data:2: train=list.txt: no such file"),
    "latin-1": (lambda: spoil("net.names", b"a\ncaf\xe9\nb"), "net.names:2: .*save it as UTF-8"),
    "names count": (lambda: spoil("net.names", "a\nb"), r"net.cfg:\d+: \[yolo\] classes=3: net.names has 2"),
    "data count": (lambda: edit("net.data", "= 3", "= 80"), "net.data:1: classes=80"),
    "filters": (
        lambda: edit("net.cfg", "16\nsize=1", "255\nsize=1"),
        r"net.cfg:\d+: .*Set filters=16",
    ),
    "route": (
        lambda: (edit("net.cfg", "[dropout]", ROUTE), edit("net.cfg", "width=32", "width=36")),
        "width=32 height=32 or width=40",
    ),
    "subdivisions": (lambda: edit("net.cfg", "subdivisions=2", "subdivisions=3"), "net.cfg:3: .*subdivisions=2"),
    "section": (lambda: edit("net.cfg", "[maxpool]", "[maxpol]"), r"net.cfg:\d+: .*Did you mean maxpool"),
    "activation": (lambda: edit("net.cfg", "leaky", "laeky"), r"net.cfg:\d+: .*Did you mean leaky"),
    "policy": (lambda: edit("net.cfg", "hue", "policy=ploy\nhue"), "Did you mean poly"),
    "thousands": (
        lambda: edit("net.cfg", "max_batches=4", "max_batches=4,000"),
        "max_batches=4,000: expected a number",
    ),
    "decimal commas in a list": (
        lambda: edit("net.cfg", "hue", "policy=steps\nsteps=1,2\nscales=0,1,0,1\nhue"),
        "decimal points",
    ),
    "a size that random draws": (
        lambda: (
            edit("net.cfg", "[dropout]", ROUTE),
            edit("net.cfg", "jitter", "random=1\njitter"),
            edit("net.cfg", "hue", "resize_step=4\nhue"),
        ),
        "cannot join .* raise resize_step",
    ),
    "diverged weights": (lambda: spoil("start.weights", weights()[:20] + b"\xff" * (len(weights()) - 20)), "holds NaN"),
    "recurrent": (lambda: edit("net.cfg", "[dropout]", "[lstm]"), r"\[lstm\] is not implemented"),
    "unimplemented key": (lambda: edit("net.cfg", "pad=1", "pad=1\ncbn=1"), "cbn=1: this option is not implemented"),
    "huge": (lambda: edit("net.cfg", "filters=12", "filters=2000000000"), "the limit is 8 GB"),
    "huge constant": (
        lambda: (
            edit("net.cfg", "[conv", "[local_avgpool]\nsize=3\n[conv"),
            edit("net.cfg", "channels=3", "channels=1e9"),
        ),
        "the limit is 8 GB",
    ),
    "backup": (lambda: spoil("backup", "a file"), "backup: cannot save"),
    "html": (lambda: spoil("start.weights", "<!DOCTYPE html><html>Sign in</html>"), "start.weights: text"),
    "cut weights": (
        lambda: spoil("start.weights", weights()[:2000]),
        "has 2,000 bytes, but net.cfg needs 9,764.*inside layer 2",
    ),
    "longer weights": (lambda: spoil("start.weights", weights() + bytes(400)), "another network"),
    "header only": (lambda: spoil("start.weights", weights()[:20]), "cut short"),
    "finished": (
        lambda: spoil("start.weights", struct.pack("<3iQ", 0, 2, 5, 32) + weights()[20:]),
        "max_batches is 4.*-clear",
    ),
}


@pytest.mark.parametrize("fault", FAULTY)
@pytest.mark.parametrize("command", ["train", "check"])
def test_a_fault_is_named_before_the_first_iteration(fault, command):
    make_project("detector", 4)
    FAULTY[fault][0]()
    result = run_cli(command, *train_words("start.weights")[1:], status=1)
    assert re.search(FAULTY[fault][1], result.stderr) and not Path("backup").is_dir()


def test_faults_come_all_at_once():
    make_project("detector", 4)
    chosen = ["pixels", "cut image", "data count", "subdivisions", "backup", "html"]
    for fault in chosen:
        FAULTY[fault][0]()
    message = run_cli(*train_words("start.weights"), status=1).stderr
    assert "6 faults" in message and all(re.search(FAULTY[fault][1], message) for fault in chosen)


def test_faults_in_the_layers_do_not_hide_others():
    make_project("detector", 4)
    chosen = ["filters", "route", "activation", "subdivisions", "pixels"]
    for fault in chosen:
        FAULTY[fault][0]()
    message = run_cli(*train_words("start.weights"), status=1).stderr
    assert "5 faults" in message and all(re.search(FAULTY[fault][1], message) for fault in chosen)


def test_folders_that_are_not_what_they_seem():
    images = make_project("classifier")
    images[0].rename(images[0].with_suffix(".heic"))
    assert "shot0.heic, are left out" in run_cli("check", "net.cfg", "--data", "pictures").stderr
    shutil.rmtree("pictures/red")
    os.rename("pictures/green", "pictures/train"), os.rename("pictures/blue", "pictures/valid")
    assert "no class folders" in run_cli("check", "net.cfg", "--data", "pictures", status=1).stderr


def test_remarks():
    make_project("detector", 3)
    os.remove(LABEL)
    edit("net.cfg", "pad=1", "pad=1\nbatch_normalise=1")
    remarks = run_cli(*train_words()).stderr
    assert all(
        part in remarks
        for part in ("1 of 3 images have no label file", "in both the train and valid", "classes: blue.")
    )
    assert remarks.count("batch_normalise=1: unknown key, ignored. Did you mean batch_normalize?") == 1


def test_too_little_memory_names_the_subdivisions_that_fit(cpu, monkeypatch):
    monkeypatch.setattr(type(cpu), "capacity", lambda _: 8 * 10**8)
    message = run_cli("train", "cfg/jnet19.cfg", "--device", "cpu", "--precision", "fp32", status=1).stderr
    assert re.search(r"training takes \d.\d GB, and cpu has 0.8 GB. Use subdivisions=8", message)


def test_the_check_is_remembered_until_a_file_changes(monkeypatch):
    images, decoded = make_project("detector", 4), []
    monkeypatch.setattr(survey, "read_image", lambda path, channels: decoded.append(path) or read_image(path, channels))
    for _ in range(2):
        run_cli("check", "net.cfg", "--data", "net.data")
    assert decoded == images
    shutil.copy(images[0], images[1])
    spoil(LABEL, "7 .5 .5 .1 .1")
    assert "class 7" in run_cli("check", "net.cfg", "--data", "net.data", status=1).stderr
    assert set(decoded[4:]) == {images[1], images[2]}
