"""Writes a labelled set as each annotation tool does, and reads a project as Darknet does."""

import io
import json
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from PIL import Image

# What turns an upright picture into the one that is stored under each EXIF orientation.
STORED = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


class Photo(NamedTuple):
    name: str
    split: str
    size: tuple[int, int]  # upright
    boxes: list[tuple[str, int, int, int, int]]  # class, left, top, right, bottom
    content: bytes


def photo(random, name, split, boxes=None, size=(60, 40), orientation=1):
    pixels = Image.frombytes("RGB", size, random.randbytes(3 * size[0] * size[1]))
    (tags := Image.Exif())[0x0112] = orientation
    (pixels.transpose(STORED[orientation]) if orientation > 1 else pixels).save(file := io.BytesIO(), "jpeg", exif=tags)
    return Photo(name, split, size, [("cat", 5, 5, 30, 20)] if boxes is None else boxes, file.getvalue())


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def by_split(photos, names, random):
    """Each with its own order of the classes."""
    for split in sorted({photo.split for photo in photos}):
        yield split, [photo for photo in photos if photo.split == split], random.sample(names, len(names))


def _corners(box, random):
    """Two opposite ones, as they were dragged."""
    xs, ys = random.sample(box[1::2], 2), random.sample(box[2::2], 2)
    return [[xs[0], ys[0]], [xs[1], ys[1]]]


def _outline(box, random):
    _, left, top, right, bottom = box
    points = [[left, top], [right, random.uniform(top, bottom)], [random.uniform(left, right), bottom]]
    return points + [[left, (top + bottom) / 2]] * random.randrange(3)


def _rows(photo, names, random, kind="boxes"):
    lines = []
    for box in photo.boxes:
        low, high = np.reshape(box[1:], (2, 2)) / photo.size
        numbers = {
            "boxes": [*(low + high) / 2, *(high - low)],
            "polygons": (np.array(_outline(box, random)) / photo.size).ravel(),
            "oriented": [*low, high[0], low[1], *high, low[0], high[1]],
            "keypoints": [*(low + high) / 2, *(high - low), *low, 2, 0, 0, 0],
        }[kind]
        lines.append(" ".join([str(names.index(box[0])), *(f"{x:.6f}" for x in numbers)]) + "\n")
    return "".join(lines)


def label_img(root, photos, names, random):
    for split, own, order in by_split(photos, names, random):
        put(root / split / "classes.txt", "\n".join(order))
        for x in own:
            put(root / split / f"{x.name}.jpg", x.content), put(root / split / f"{x.name}.txt", _rows(x, order, random))


def _ultralytics(kind):
    def write(root, photos, names, random):
        for x in photos:
            put(root / "images" / x.split / f"{x.name}.jpg", x.content)
            put(root / "labels" / x.split / f"{x.name}.txt", _rows(x, names, random, kind))
        keys = {"train": "images/train", "val": "images/val", "names": names}
        keys |= {"kpt_shape": [2, 3]} if kind == "keypoints" else {}
        put(root / "data.yaml", "".join(f"{k}: {json.dumps(v, ensure_ascii=False)}\n" for k, v in keys.items()))

    return write


def darknet(root, photos, names, random):
    for split, own, _ in by_split(photos, names, random):
        put(root / f"{split}.txt", "".join(f"data/{split}/{x.name}.jpg\r\n" for x in own))
        for x in own:
            put(root / split / f"{x.name}.jpg", x.content), put(root / split / f"{x.name}.txt", _rows(x, names, random))
    put(root / "obj.names", "\n".join(names))
    put(
        root / "obj.data",
        f"classes = {len(names)}\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names",
    )


def _fill(element, **children):
    for tag, text in children.items():
        SubElement(element, tag).text = str(text)
    return element


def voc(root, photos, names, random):
    for x in photos:
        tree = _fill(Element("annotation"), filename=f"{x.name}.jpg")
        _fill(SubElement(tree, "size"), width=x.size[0], height=x.size[1])
        for name, left, top, right, bottom in x.boxes:
            (xmin, xmax), (ymin, ymax) = random.sample([left + 1, right], 2), random.sample([top + 1, bottom], 2)
            found = _fill(SubElement(tree, "object"), name=name)
            _fill(SubElement(found, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        put(root / x.split / f"{x.name}.jpg", x.content), put(root / x.split / f"{x.name}.xml", tostring(tree, "utf-8"))


def coco(root, photos, names, random):
    for split, own, order in by_split(photos, names, random):
        ids = dict(zip(order, random.sample(range(90), len(order)), strict=True))
        content = {"categories": [{"id": k, "name": name} for name, k in ids.items()], "images": [], "annotations": []}
        for index, x in enumerate(own):
            put(root / f"{split}2017" / f"{x.name}.jpg", x.content)
            content["images"].append(
                {"id": index, "file_name": f"{x.name}.jpg", "width": x.size[0], "height": x.size[1]}
            )
            for box in x.boxes:
                (x0, y0), (x1, y1) = _corners(box, random)
                content["annotations"].append(
                    {"image_id": index, "category_id": ids[box[0]], "bbox": [x0, y0, x1 - x0, y1 - y0]}
                )
        put(root / "annotations" / f"instances_{split}2017.json", json.dumps(content))


def labelme(root, photos, names, random):
    for x in photos:
        kinds = [random.choice([("rectangle", _corners), ("polygon", _outline)]) for _ in x.boxes]
        shapes = [
            {"label": box[0], "shape_type": kind, "points": points(box, random), "group_id": None}
            for box, (kind, points) in zip(x.boxes, kinds, strict=True)
        ]
        content = {
            "shapes": shapes,
            "imagePath": f"..\\photos\\{x.name}.jpg",
            "imageWidth": x.size[0],
            "imageHeight": x.size[1],
        }
        put(root / x.split / "photos" / f"{x.name}.jpg", x.content)
        put(root / x.split / "labels" / f"{x.name}.json", json.dumps(content, ensure_ascii=False))


def cvat(root, photos, names, random):
    labels = SubElement(SubElement(SubElement(tree := Element("annotations"), "meta"), "project"), "labels")
    for name in names:
        _fill(SubElement(labels, "label"), name=name, type="any")
    for x in photos:
        put(root / "images" / x.split / f"{x.name}.jpg", x.content)
        image = SubElement(
            tree, "image", name=f"{x.name}.jpg", subset=x.split, width=str(x.size[0]), height=str(x.size[1])
        )
        for box in x.boxes:
            if random.random() < 0.5:
                SubElement(
                    image, "polygon", label=box[0], points=";".join(f"{u},{v}" for u, v in _outline(box, random))
                )
            else:
                SubElement(image, "box", dict(zip(("label", "xtl", "ytl", "xbr", "ybr"), map(str, box), strict=True)))
    put(root / "annotations.xml", tostring(tree, "utf-8"))


WRITERS = {writer.__name__: writer for writer in (label_img, darknet, voc, coco, labelme, cvat)}
WRITERS |= {f"ultralytics {kind}": _ultralytics(kind) for kind in ("boxes", "polygons", "oriented", "keypoints")}


def read_project(folder):
    """{an image's bytes: (its side, [(class, left, top, right, bottom in fractions)])}"""
    names, found = Path(folder, "net.names").read_text().splitlines(), {}
    for file in (file for side in ("train", "valid", "test") if (file := Path(folder, f"{side}.txt")).exists()):
        for image in map(Path(folder).joinpath, file.read_text().splitlines()):
            rows = [map(float, line.split()) for line in image.with_suffix(".txt").read_text().splitlines()]
            boxes = [(names[int(k)], x - w / 2, y - h / 2, x + w / 2, y + h / 2) for k, x, y, w, h in rows]
            assert found.setdefault(image.read_bytes(), (file.stem, boxes))[0] == file.stem
    return found
