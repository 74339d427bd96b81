"""Which picture a record's numbers refer to: the photo as stored or upright, at its own size or the declared one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from darknet_py.formats.images import Header
from darknet_py.projects.account import Tally
from darknet_py.projects.sources.records import Choices, Record
from darknet_py.support.errors import DarknetError

Size = tuple[float, float]
Seen = tuple[Record, Header]


class Frame(NamedTuple):
    size: Size  # that turns the numbers into fractions
    orientation: int  # EXIF's, that is still to be applied to them


def _reach(record: Record) -> Size:
    corners = [box.corners for box in record.boxes if not box.left_out]
    return max((max(c[::2]) for c in corners), default=0), max((max(c[1::2]) for c in corners), default=0)


def _only_fit(record: Record, sizes: dict[str, Size]) -> str:
    """The one size that holds the boxes, if just one does. Tools let a box overshoot a little."""
    reach = _reach(record)
    fitting = [name for name, size in sizes.items() if all(r <= 1.03 * s + 2 for r, s in zip(reach, size, strict=True))]
    return fitting[0] if len(fitting) == 1 else ""


def _lies_like(a: Size, b: Size) -> bool:
    return (a[0] > a[1]) == (b[0] > b[1])


def _exif_evidence(record: Record, header: Header) -> tuple[str, str]:
    """What its declared size looks like, and the reading that this record alone proves, if any."""
    if header.orientation < 5 or header.width == header.height:
        return "either", ""
    if min(record.size) > 0 and _lies_like(record.size, header.upright_size):
        return "upright", "upright"
    # Label Studio declares the stored size, and still shows the photo upright.
    stored = record.size if min(record.size) > 0 else (header.width, header.height)
    return "stored", _only_fit(record, {"stored": stored, "upright": (stored[1], stored[0])})


def _exif_readings(seen: Sequence[Seen], choice: str) -> list[str]:
    """One tool shows all photos alike, so a record without evidence follows those that have it, if they agree."""
    evidence = [_exif_evidence(*pair) for pair in seen]
    proven = defaultdict[str, set[str]](set)
    for declares, reading in (pair for pair in evidence if pair[1]):
        proven[declares].add(reading)
        proven["either"].add(reading)
    readings = []
    for (record, header), (declares, own) in zip(seen, evidence, strict=True):
        agreed = next(iter(proven[declares])) if len(proven[declares]) == 1 else ""
        plain = header.orientation == 1 or record.shown_upright or declares == "upright" or not any(_reach(record))
        if not (reading := "upright" if plain else choice or own or agreed):
            raise DarknetError(
                f"{record.image} is turned by its EXIF tag, and {record.origin} does not show whether its boxes were "
                "drawn on the upright photo or on the stored one. Say which with --exif upright or --exif stored, "
                "and look at the project's labels.jpg. Label Studio and today's LabelImg show photos upright."
            )
        readings.append(reading)
    return readings


def _sizes(seen: Sequence[Seen], readings: Sequence[str], choice: str, notes: Tally) -> list[Size]:
    options = []
    for (record, header), reading in zip(seen, readings, strict=True):
        actual: Size = header.upright_size if reading == "upright" else (header.width, header.height)
        declared = record.size if min(record.size) > 0 and any(_reach(record)) else actual
        if header.orientation > 4 and not _lies_like(declared, actual):
            declared = declared[1], declared[0]
        same = all(abs(a - b) <= 1 for a, b in zip(declared, actual, strict=True))
        options.append({"actual": actual} if same else {"actual": actual, "declared": declared})
    differing = [(record, sizes) for (record, _), sizes in zip(seen, options, strict=True) if "declared" in sizes]
    proven = {_only_fit(record, sizes) for record, sizes in differing} - {""}
    for record, sizes in differing:
        (w, h), (width, height) = sizes["declared"], sizes["actual"]
        resized = abs(w * height - h * width) <= 0.01 * w * height
        evidence = proven if len(proven) == 1 else {_only_fit(record, sizes)} - {""}
        if (w, h) == (height, width):  # either its sides were swapped, or the picture has been turned since
            evidence = evidence - {"declared"}
        if not (chosen := choice or "".join(evidence) or ("declared" if resized and not proven else "")):
            raise DarknetError(
                f"{record.origin} declares {w:g}x{h:g} pixels, but {record.image} has {width:g}x{height:g}. If it was "
                "only resized after it was labelled, give --sizes declared. If the declared size is wrong, give "
                "--sizes actual. If it was rotated or cropped, label it again."
            )
        notes.add(f"images differ from their declared size. Their boxes are taken at the {chosen} size", record.image)
        sizes["actual"] = sizes[chosen]
    return [sizes["actual"] for sizes in options]


def frames_of(seen: Sequence[Seen], choices: Choices, notes: Tally) -> list[Frame]:
    """For the records of one reading."""
    if not any(record.in_pixels for record, _ in seen):
        return [Frame((1, 1), header.orientation if choices.exif == "stored" else 1) for _, header in seen]
    readings = _exif_readings(seen, choices.exif)
    sizes = _sizes(seen, readings, choices.sizes, notes)
    # Some converters write fractions where pixels belong. No set has all its objects in the first pixel.
    shared = Counter(record.origin for record, _ in seen)
    groups = [record.origin if shared[record.origin] > 1 else "" for record, _ in seen]
    in_pixels = {group for group, (record, _) in zip(groups, seen, strict=True) if max(_reach(record)) > 1.05}
    frames = []
    for (record, header), reading, size, group in zip(seen, readings, sizes, groups, strict=True):
        if group not in in_pixels and any(_reach(record)):
            notes.add("images have their boxes in fractions, not pixels, and are read so", record.origin)
        if header.orientation > 1 and any(_reach(record)):
            notes.add(f"photos are turned by EXIF. Their boxes are taken as drawn on the {reading} photo", record.image)
        frames.append(Frame(size if group in in_pixels else (1, 1), header.orientation if reading == "stored" else 1))
    return frames
