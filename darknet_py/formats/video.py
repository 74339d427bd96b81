"""The frames of a file, a pipe, a stream or a camera, upright and with their times."""

import errno
import functools
import itertools
import os
import queue
import re
import stat
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any, NamedTuple

import cv2
import numpy as np

from darknet_py.support.addresses import is_address, is_camera, without_secrets
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.threads import thread_count
from darknet_py.support.workers import Job

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ts", ".mts", ".m2ts"),
    *(".3gp", ".ogv", ".h264", ".h265", ".mjpg", ".mjpeg", ".y4m"),
    *(".264", ".265", ".hevc", ".nut", ".asf", ".dav", ".mxf", ".vob"),
}
USUAL_RATE = Fraction(25)
OPEN_SECONDS, SILENT_SECONDS = 10, 5  # after which a stream counts as lost
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 4.0  # seconds between attempts to reconnect
POLL_SECONDS = 0.1
MOST_FRAMES, MOST_BYTES = 64, 64 << 20  # that wait between two stages
PROBE_SECONDS, LONGEST_BURST = 1.5, 30  # a live server sends no more of its past than the second, when it is asked


class Shot(NamedTuple):
    seconds: float | None  # by the source's clock, if it has one
    pixels: Callable[[], np.ndarray]  # RGB. A frame that is dropped is never converted


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise DarknetError("Video needs PyAV. Install it with `pip install av`.") from None
    return av


def codec_threads() -> int:
    """The network runs meanwhile, and more threads than cores would only hold each other up."""
    return max(1, thread_count() // 2)


def frames_between_stages(frame: np.ndarray) -> int:
    """The network takes and gives a batch at once. With room for that, the other stages need not wait for it."""
    return max(2, min(MOST_FRAMES, MOST_BYTES // frame.nbytes))


def is_video(source: str) -> bool:
    """As opposed to an image or a folder."""
    suffix = os.path.splitext(source)[1].lower()
    return source == "-" or is_camera(source) or is_address(source) or suffix in VIDEO_SUFFIXES


def _kind_of(source: str | int) -> str:
    if isinstance(source, int):
        return "camera"
    if source == "-" or is_address(source):
        return "pipe" if source == "-" else "address"
    with suppress(OSError, ValueError):
        mode = os.stat(source).st_mode
        return "camera" if stat.S_ISCHR(mode) else "pipe" if stat.S_ISFIFO(mode) else "file"
    if " ! " in source:
        raise DarknetError("GStreamer pipelines are not read. Give the stream's address, or pipe the video to -.")
    if not re.search(r"%\d*d", source):  # numbered pictures, as in frame%04d.jpg
        raise DarknetError(f"{without_secrets(source)}: no such file.")
    return "file"


class _Camera:
    """OpenCV finds a camera by its number on every system."""

    live, count, pixel_shape = True, None, Fraction(1)

    def __init__(self, source: str | int, name: str) -> None:
        self._capture = cv2.VideoCapture(source)
        if not self._capture.isOpened():
            raise DarknetError(f"{name}: cannot be opened as video. It may be absent or in use.")
        self.rate = _plausible(self._capture.get(cv2.CAP_PROP_FPS))

    def shots(self) -> Iterator[Shot]:
        while (read := self._capture.read())[0]:
            yield Shot(None, functools.partial(cv2.cvtColor, read[1], cv2.COLOR_BGR2RGB))

    def close(self) -> None:
        self._capture.release()


class _Container:
    """Whatever FFmpeg reads."""

    def __init__(self, source: str, name: str, kind: str) -> None:
        av, remote, self._name = pyav(), kind == "address", name
        try:
            self._container = container = av.open(
                source if remote else "pipe:0" if source == "-" else f"file:{source}",
                container_options={"rtsp_flags": "prefer_tcp"} if source.lower().startswith("rtsp") else {},
                timeout=(OPEN_SECONDS, SILENT_SECONDS) if remote else None,
            )
        except av.FFmpegError as error:  # whose own text has the whole address
            reason = "no answer" if isinstance(error, av.ExitError) else error.strerror
            remedy = "Check the address, and that its server is up." if remote else "It may be damaged."
            raise DarknetError(f"{name}: cannot be opened as video ({reason}). {remedy}") from None
        self._stream = stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            container.close()
            raise DarknetError(f"{name}: holds no video that can be decoded.")
        self._packets, self.count, form = container.demux(stream), stream.frames or None, container.format.name
        has_end = container.duration is not None or ((container.size or 0) > 0 and form not in ("hls", "dash"))
        may_end = source.lower().startswith("http") and form not in ("hls", "dash") and "jpeg" not in form
        self.live = remote and not (has_end or (may_end and self._outruns_the_clock()))
        self.pixel_shape = stream.sample_aspect_ratio or Fraction(1)
        self._matrix: np.ndarray = np.eye(2)
        self.rate = _plausible(stream.guessed_rate or stream.average_rate)
        self._has_clock = not (self.live and "jpeg" in form)  # whose times FFmpeg makes up
        stream.codec_context.thread_count = codec_threads()
        # A thread for each frame would add delay.
        stream.codec_context.thread_type = "SLICE" if self.live or kind == "pipe" else "AUTO"

    def _until_closed(self, packets: Iterator[Any]) -> Iterator[Any]:
        """FFmpeg takes the end of a reply of no stated length for a fault."""
        try:
            yield from packets
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            (empty := pyav().Packet()).stream = self._stream  # for the frames that the decoder still holds
            yield empty

    def _outruns_the_clock(self) -> bool:
        """Whether a reply of no stated length comes as a file does, and not as it is filmed."""
        deadline, early, stamps, is_file = time.monotonic() + PROBE_SECONDS, [], [], False
        self._packets = self._until_closed(self._packets)
        with suppress(pyav().FFmpegError):
            for packet in self._packets:
                early.append(packet)
                stamps += [packet.dts * packet.time_base] if packet.dts is not None else []
                is_file = bool(stamps) and stamps[-1] - stamps[0] > LONGEST_BURST
                if is_file or time.monotonic() > deadline:
                    break
            else:
                is_file = True
        self._packets = itertools.chain(early, self._packets)
        return is_file

    def _note_orientation(self, frame: Any) -> None:
        if (stored := frame.side_data.get("DISPLAYMATRIX")) is not None:
            self._matrix = np.frombuffer(stored, np.int32).reshape(3, 3)[:2, :2].copy()
        if _swaps_sides(self._matrix):
            self.pixel_shape = 1 / self.pixel_shape

    def shots(self) -> Iterator[Shot]:
        av, damaged, first = pyav(), 0, True
        convert = functools.partial(_upright_rgb, av.video.reformatter.VideoReformatter())
        try:
            for packet in self._packets:
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    damaged, frames = damaged + 1, []
                for frame in frames:
                    if first:
                        self._note_orientation(frame)
                        first = False
                    stamp = frame.best_effort_timestamp if self._has_clock else None
                    seconds = None if stamp is None else float(stamp * self._stream.time_base)
                    yield Shot(seconds, functools.partial(convert, self._matrix, frame))
        except av.FFmpegError as error:
            if not self.live:
                raise DarknetError(f"{self._name}: cannot be read to its end ({error.strerror}).") from None
        if damaged and not self.live:
            remark(f"{self._name}: {damaged} damaged frames were left out.")

    def close(self) -> None:
        self._container.close()


def _plausible(rate: Fraction | float | None) -> Fraction:
    return Fraction(rate).limit_denominator(1001) if rate and 0.01 < rate < 1000 else USUAL_RATE


def _swaps_sides(matrix: np.ndarray) -> bool:
    return bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))


def _upright_rgb(reformatter: Any, matrix: np.ndarray, frame: Any) -> np.ndarray:
    """A stored pixel (x, y) is shown at (x, y) @ matrix, which turns by quarters or mirrors."""
    pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    if _swaps_sides(matrix):
        pixels, matrix = cv2.transpose(pixels), matrix[::-1]
    for code, direction in ((1, matrix[0, 0]), (0, matrix[1, 1])):
        pixels = cv2.flip(pixels, code) if direction < 0 else pixels
    return np.ascontiguousarray(pixels)


class Video:
    """A live source gives its newest frame, and is opened again when it is lost. Any other gives every frame."""

    def __init__(self, source: str | int, stopped: Callable[[], bool] = lambda: False) -> None:
        self._source, self._kind, self._stopped = source, _kind_of(source), stopped
        self.name = f"camera {source}" if isinstance(source, int) else without_secrets(source)
        self._reader = self._open_unless_stopped() if self._kind in ("pipe", "address") else self._open()
        self.live, self.rate, self.count = self._reader.live, self._reader.rate, self._reader.count
        self.is_at_hand = not self.live and self._kind != "pipe"  # its next frame need not be waited for
        self.dropped = 0
        self._closed, self._thread = threading.Event(), threading.Thread(target=self._relay, daemon=True)
        self._waiting = queue.Queue[Shot | BaseException | None](1)

    def pixel_shape(self) -> Fraction:
        """A pixel's width over its height, once a frame has come."""
        return self._reader.pixel_shape

    def _open(self) -> _Camera | _Container:
        if self._kind == "camera":
            return _Camera(self._source, self.name)
        return _Container(str(self._source), self.name, self._kind)

    def _open_unless_stopped(self) -> _Camera | _Container:
        """FFmpeg waits for a source's first bytes without heeding Ctrl-C."""
        (opener := threading.Thread(target=(job := Job(self._open)).run, args=(False,), daemon=True)).start()
        while not job.done:
            if self._stopped():
                raise DarknetError(f"{self.name}: the run was stopped before any video came.")
            opener.join(POLL_SECONDS)
        return job.result()

    def frames(self) -> Generator[tuple[float, np.ndarray], None, None]:
        """Each with its seconds since the first. They are decoded on another thread."""
        self._thread.start()
        count = 0
        while not self._stopped():
            try:
                shot = self._waiting.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(shot, BaseException):
                raise shot
            if shot is None:
                if not count:
                    raise DarknetError(f"{self.name}: holds no frame that can be read.")
                if self.count and count < 0.98 * self.count - 2:
                    remark(f"{self.name}: only {count} of its {self.count} frames could be read. It may be cut short.")
                return
            yield shot.seconds or 0.0, shot.pixels()
            count += 1

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident is None:
            self._reader.close()
        else:  # a silent pipe is not waited for
            self._thread.join(1 if self._kind == "pipe" else OPEN_SECONDS + 1)

    def _relay(self) -> None:
        try:
            with closing(self._timed_shots()) as shots:
                for shot in shots:
                    if not self.live:
                        pixels = shot.pixels()  # on this thread, since it will be wanted
                        shot = shot._replace(pixels=functools.partial(np.asarray, pixels))
                        self._waiting.maxsize = frames_between_stages(pixels)
                    self._hand_over(shot)
                    if self._closed.is_set():
                        return
            self._hand_over(None)
        except BaseException as error:
            self._hand_over(error)

    def _hand_over(self, item: Shot | BaseException | None) -> None:
        if self.live:
            with suppress(queue.Empty):
                self._waiting.get_nowait()
                self.dropped += 1
        while not self._closed.is_set():
            with suppress(queue.Full):
                return self._waiting.put(item, timeout=POLL_SECONDS)
        return None

    def _timed_shots(self) -> Generator[Shot, None, None]:
        """Times rise, also where the source's clock starts again. The gap of a lost connection is kept."""
        began, step = None, float(1 / self.rate)
        last = -step
        while True:
            offset = None  # from this connection's clock to ours
            with closing(self._reader):
                for stamp, pixels in self._reader.shots():
                    now = time.monotonic()
                    began = now if began is None else began
                    seconds = now - began if self.live else last + step
                    if stamp is not None:
                        if offset is None or stamp + offset < last - 1:
                            offset = max(seconds, last + step) - stamp
                        seconds = stamp + offset
                    yield Shot(last := max(seconds, last + 0.001), pixels)
            if not (self.live and self._reconnect()):
                return

    def _reconnect(self) -> bool:
        """False if the video was closed meanwhile."""
        if not self._closed.is_set():
            remark(f"{self.name}: the stream was lost. Reconnecting.")
        pause = FIRST_PAUSE
        while not self._closed.wait(pause):
            with suppress(DarknetError):
                self._reader = self._open()
                remark(f"{self.name}: reconnected.")
                return True
            pause = min(2 * pause, LONGEST_PAUSE)
        return False
