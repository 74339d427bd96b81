"""`detect` on a video, a stream or a camera."""

import functools
import glob
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from darknet_py.api.pictures import Painter
from darknet_py.formats.film import check_video_name, writing_video
from darknet_py.formats.images import write_picture
from darknet_py.formats.paths import FilePath
from darknet_py.formats.results import claim_json, claim_json_lines, growing_json_list, json_lines
from darknet_py.formats.video import Video, frames_between_stages
from darknet_py.support.errors import remark
from darknet_py.support.outputs import STDOUT, Outputs, is_signed
from darknet_py.support.progress import with_bar
from darknet_py.tasks.detect.results import Detection, as_json, draw_on
from darknet_py.tasks.detect.selection import Selection
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.inference import Inferred

if TYPE_CHECKING:
    from darknet_py.api.ports import JsonPort, PicturePort


class Frame(NamedTuple):
    number: int  # from 1
    seconds: float  # since the first frame
    pixels: np.ndarray  # RGB
    detections: list[Detection]


class Wishes(NamedTuple):
    """Where the results are to go."""

    out: FilePath | bool
    lines: Path | None
    annotated: FilePath | bool
    prefix: FilePath | None
    draw: bool
    json_port: int | None
    mjpeg_port: int | None
    listen: str


def _place(wish: FilePath | bool, usual: str) -> Path | None:
    return Path(usual) if wish is True else None if wish is False else Path(wish)


def _still(prefix: FilePath, number: int) -> Path:
    return Path(f"{os.fspath(prefix)}_{number:08d}.jpg")


class _Recorder:
    """Gives each frame's entry and picture to every output. All are checked before any is begun."""

    def __init__(self, stack: ExitStack, outputs: Outputs, video: Video, wishes: Wishes) -> None:
        out, film = _place(wishes.out, "predictions.json"), _place(wishes.annotated, "predictions.mp4")
        self._video, self._wishes, self._earlier_stills = video, wishes, set[Path]()
        self.files = [str(path) for path in (film, out, wishes.lines) if path not in (None, STDOUT)]
        claim_json(outputs, out, set_aside=wishes.out is True)
        claim_json_lines(outputs, wishes.lines)
        if film:
            check_video_name(outputs.claim(film, is_signed, set_aside=wishes.annotated is True))
        if wishes.prefix is not None:
            pattern = f"{glob.escape(os.fspath(wishes.prefix))}_{'[0-9]' * 8}.jpg"
            self._earlier_stills = set(map(Path, glob.glob(pattern)))
            for still in {_still(wishes.prefix, 1), *self._earlier_stills}:
                outputs.claim(still, is_signed)
            self.files.append(f"{os.fspath(wishes.prefix)}_*.jpg")
        json_port, self._picture_port = _open_ports(stack, wishes)
        outputs.make_room()
        self._entry_takers: list[Callable[[dict[str, Any]], None]] = [
            *([stack.enter_context(growing_json_list(out))] if out else []),
            *([stack.enter_context(json_lines(wishes.lines))] if wishes.lines else []),
            *([json_port.send] if json_port else []),
        ]
        self._film = stack.enter_context(writing_video(film, video.rate)) if film else None
        self._painter = stack.enter_context(Painter())

    def add(self, frame: Frame) -> None:
        if self._entry_takers:
            entry = {"frame_id": frame.number, "filename": self._video.name, "seconds": round(frame.seconds, 3)}
            entry["objects"] = as_json(frame.detections)
            for take in self._entry_takers:
                take(entry)
        if self._film or self._picture_port or self._wishes.prefix is not None:
            own = frame._replace(pixels=frame.pixels.copy(), detections=[*frame.detections])  # the caller may draw too
            most_behind = frames_between_stages(own.pixels) if self._video.is_at_hand else 2
            self._painter.begin(functools.partial(self._add_picture, own), most_behind)

    def _add_picture(self, frame: Frame) -> None:
        picture = draw_on(frame.pixels, frame.detections) if self._wishes.draw else frame.pixels
        if self._picture_port:
            self._picture_port.send(picture)
        if self._film:
            self._film.add(picture, frame.seconds, self._video.pixel_shape())
        if self._wishes.prefix is not None:
            write_picture(still := _still(self._wishes.prefix, frame.number), picture)
            for earlier in self._earlier_stills - {still}:  # or a longer video's last frames would follow these
                earlier.unlink(missing_ok=True)
            self._earlier_stills.clear()


def _open_ports(stack: ExitStack, wishes: Wishes) -> tuple["JsonPort | None", "PicturePort | None"]:
    if wishes.json_port is None and wishes.mjpeg_port is None:
        return None, None
    from darknet_py.api.ports import JsonPort, PicturePort

    return (
        None if wishes.json_port is None else stack.enter_context(JsonPort(wishes.listen, wishes.json_port)),
        None if wishes.mjpeg_port is None else stack.enter_context(PicturePort(wishes.listen, wishes.mjpeg_port)),
    )


def _inferred(task: Detect, video: Video, thresh: float) -> Iterator[tuple[float, Inferred]]:
    """A file goes in batches. A frame that had to be waited for is answered before the next is asked for."""
    if not video.is_at_hand:
        for seconds, pixels in video.frames():
            yield from ((seconds, inferred) for inferred in task.infer([pixels], thresh=thresh))
        return
    times = deque[float]()

    def noting_times() -> Iterator[np.ndarray]:
        for seconds, pixels in video.frames():
            times.append(seconds)
            yield pixels

    yield from ((times.popleft(), inferred) for inferred in task.infer(noting_times(), thresh=thresh))


def detect_video(
    task: Detect,
    outputs: Outputs,
    source: FilePath | int,
    selection: Selection,
    wishes: Wishes,
    stop: Callable[[], bool],
    progress: bool,
) -> Generator[Frame, None, None]:
    count = 0
    with ExitStack() as stack:
        video = stack.enter_context(closing(Video(source if isinstance(source, int) else os.fspath(source), stop)))
        outputs.protect([video.name])
        recorder = _Recorder(stack, outputs, video, wishes)
        task.remark_on_names()
        results = _inferred(task, video, selection.thresh)
        with suppress(GeneratorExit):  # a caller that leaves its loop early gets whole files
            for seconds, inferred in with_bar(results, video.count, unit="frame") if progress else results:
                frame = Frame(count := count + 1, seconds, inferred.pixels(), task.shown(inferred, selection))
                recorder.add(frame)
                yield frame
    if recorder.files and count:
        remark(f"Wrote {count} frames to {' and '.join(recorder.files)}.")
    if video.dropped:
        remark(f"{video.name}: {video.dropped} frames were dropped, to stay up to date.")
