"""`detect` on a video or a camera."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.api.pictures import Painter
from darknet_py.formats.paths import FilePath
from darknet_py.formats.results import JsonList, claim_json
from darknet_py.formats.video import Video, check_video_name, writing_video
from darknet_py.support.errors import remark
from darknet_py.support.outputs import Outputs, is_signed
from darknet_py.tasks.detect.results import Detection, as_json
from darknet_py.tasks.detect.task import Detect


class Frame(NamedTuple):
    number: int  # from 1
    seconds: float
    pixels: np.ndarray  # RGB
    detections: list[Detection]


class Wishes(NamedTuple):
    out: FilePath | bool
    annotated: FilePath | bool
    stop: Callable[[], bool]


def _place(wish: FilePath | bool, usual: str) -> Path | None:
    return Path(usual) if wish is True else None if wish is False else Path(wish)


def detect_video(
    task: Detect, outputs: Outputs, source: FilePath | int, thresh: float, nms: float, wishes: Wishes
) -> Iterator[Frame]:
    out, film = _place(wishes.out, "predictions.json"), _place(wishes.annotated, "predictions.mp4")
    video = Video(source if isinstance(source, int) else os.fspath(source))
    outputs.protect([video.name])
    claim_json(outputs, out, set_aside=wishes.out is True)
    if film:
        check_video_name(outputs.claim(film, is_signed, set_aside=wishes.annotated is True))
    outputs.make_room()
    task.remark_on_names()
    with (
        JsonList(out) as entries,
        writing_video(film, video.rate) if film else nullcontext() as write,
        Painter() as painter,
        closing(video.frames(wishes.stop)) as frames,
        suppress(GeneratorExit),  # a caller that leaves its loop early gets whole files
    ):
        for inferred in task.infer(frames, thresh=thresh):
            found, seconds = task.shown(inferred, thresh, nms), entries.count / video.rate
            entry = {"frame_id": entries.count + 1, "filename": video.name, "seconds": round(seconds, 3)}
            entries.append(entry | {"objects": as_json(found) if out else []})
            pixels = inferred.pixels()
            if write:  # on a copy, since the caller may draw on its own
                painter.paint(inferred._replace(held=pixels.copy()), found, write)
            yield Frame(entries.count, seconds, pixels, found)
    if written := " and ".join(str(path) for path in (film, out) if path):
        remark(f"Wrote {entries.count} frames to {written}.")
