"""CVAT's own XML, "for images" and "for video". CVAT shows a photo upright."""

from collections import defaultdict
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from darknet_py.projects.sources.finder import ImageFinder
from darknet_py.projects.sources.records import Box, Reading, Record, around, number, split_named_in, turned
from darknet_py.support.errors import DarknetError


def _points(shape: Element) -> list[list[str]]:
    return [pair.split(",") for pair in shape.attrib["points"].split(";")]


def _box(shape: Element, name: str) -> Box:
    def values(*keys: str) -> list[float]:
        return [number(shape.attrib[key]) for key in keys]

    rotation = number(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            return Box(name, turned(values("xtl", "ytl", "xbr", "ybr"), rotation))
        case "ellipse":
            x, y, across, down = values("cx", "cy", "rx", "ry")
            return Box(name, turned((x - across, y - down, x + across, y + down), rotation, ellipse=True))
        case "polygon":
            return Box(name, around(_points(shape)))
        case "mask":
            left, top, width, height = values("left", "top", "width", "height")
            return Box(name, (left, top, left + width, top + height))
        case "cuboid":
            corners = (corner + face for corner in ("tl", "bl", "tr", "br") for face in "12")
            return Box(name, around(values(f"x{corner}", f"y{corner}") for corner in corners))
        case "skeleton" if joints := [
            _points(joint)[0] for joint in shape.findall("points") if joint.get("outside") != "1"
        ]:
            return Box(name, around(joints))
    return Box(name, (), "are points or lines")


def _record(file: str, name: str, subset: str, size: tuple[float, float]) -> Record:
    return Record(name, file, split=split_named_in(subset), in_pixels=True, size=size, shown_upright=True)


def _by_subset(file: str, tree: Element) -> dict[str, list[Record]]:
    subsets = defaultdict[str, list[Record]](list)
    usual = tree.findtext("meta/task/subset") or tree.findtext("meta/job/subset") or ""
    for image in tree.findall("image"):
        size = number(image.get("width", 0)), number(image.get("height", 0))
        record = _record(file, image.attrib["name"], image.get("subset", usual), size)
        record.boxes = [_box(shape, shape.attrib["label"]) for shape in image if shape.tag != "tag"]
        subsets[image.get("subset", "")].append(record)
    frames = dict[int, Record]()
    for track in tree.findall("track"):
        if len(tree.findall("meta/project/tasks/task")) > 1:
            raise DarknetError(f'{file}: holds the tracks of several tasks. Export it as "CVAT for images".')
        width, height = (number(tree.findtext(f".//original_size/{side}") or 0) for side in ("width", "height"))
        for shape in (shape for shape in track if shape.get("outside") != "1"):  # which ends a track
            if (frame := int(shape.attrib["frame"])) not in frames:
                frames[frame] = _record(file, f"frame_{frame:06d}.png", track.get("subset", usual), (width, height))
            frames[frame].boxes.append(_box(shape, track.attrib["label"]))
    subsets[""] += frames.values()
    return subsets


def read_cvat(trees: Mapping[str, Element], finder: ImageFinder) -> Reading:
    reading = Reading("CVAT labels", [], [], "CVAT's subsets")
    for file, tree in trees.items():
        try:
            subsets = _by_subset(file, tree)
        except (LookupError, ValueError) as error:
            raise DarknetError(
                f"{file}: not CVAT's shapes ({type(error).__name__}: {error}). Export it again."
            ) from None
        for subset, records in subsets.items():
            for record in records:  # a project's images lie in images/SUBSET/
                record.image = f"{subset}/{record.image}" if subset else record.image
                record.split = record.split or split_named_in(*finder.parts_of(file))
            finder.place(records)
            reading.records += records
        labels = tree.findall("meta/*/labels/label")
        objects = (
            x for x in labels if x.find("parent") is None and x.findtext("type") not in ("tag", "points", "polyline")
        )
        reading.names += [label.findtext("name", "") for label in objects]
    return reading
