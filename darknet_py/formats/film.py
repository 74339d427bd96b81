"""Writing a video that browsers play, and that can be played while it grows."""

import errno
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from darknet_py.formats.growing import growing_file
from darknet_py.formats.video import codec_threads, pyav
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import SIGNATURE

TICK = Fraction(1, 90000)  # seconds
MOST_TICKS = 65535  # in a second, for MPEG-4
KEY_SECONDS = 1  # between key frames, and so the most that a killed run loses
BT601, LIMITED_RANGE = 6, 1  # FFmpeg's codes for what OpenCV converts to
# An MP4 file is written in fragments, each of which can be played, and becomes a plain one as it is closed.
_FRAGMENTED = {"movflags": "hybrid_fragmented+frag_keyframe"}


class _Codec(NamedTuple):
    name: str
    options: dict[str, str]
    keeps_times: bool = True  # else its container wants a steady rate


_H264 = _Codec("h264", {"preset": "ultrafast", "tune": "zerolatency", "qp": "25"})
_QUALITY = {"qmin": "3", "qmax": "3"}
_CODECS = {
    **dict.fromkeys((".mp4", ".m4v", ".mov", ".mkv", ".flv", ".ts", ".mts"), _H264),
    **dict.fromkeys((".mpg", ".mpeg"), _Codec("mpeg2video", _QUALITY | {"strict": "experimental"}, False)),
    ".webm": _Codec("libvpx", {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "8M"}),
    ".avi": _Codec("mpeg4", _QUALITY, False),
    ".wmv": _Codec("wmv2", _QUALITY, False),
}


def check_video_name(path: Path) -> Path:
    if path.suffix.lower() not in _CODECS:
        raise DarknetError(f"{path}: the annotated video's name must end in .mp4, .webm, .avi or the like.")
    return path


class Film:
    """Every frame takes the size of the first, made even as players need it."""

    def __init__(self, container: Any, codec: _Codec, rate: Fraction) -> None:
        rate = rate if codec.keeps_times else 1 / (1 / rate).limit_denominator(MOST_TICKS)
        self._container, self._codec, self._rate = container, codec, rate
        self._tick, self._last, self.count = TICK if codec.keeps_times else 1 / rate, -1, 0

    def _begin(self, width: int, height: int, pixel_shape: Fraction) -> None:
        self._stream = self._container.add_stream(self._codec.name, self._rate, dict(self._codec.options))
        self._stream.time_base = self._tick
        context = self._stream.codec_context
        context.width, context.height, context.pix_fmt, context.time_base = width, height, "yuv420p", self._tick
        context.colorspace, context.color_range, context.thread_count = BT601, LIMITED_RANGE, codec_threads()
        context.sample_aspect_ratio = pixel_shape
        self._size, self._key_at = (width, height), 0.0

    def add(self, picture: np.ndarray, seconds: float, pixel_shape: Fraction = Fraction(1)) -> None:
        av, (height, width) = pyav(), picture.shape[:2]
        if width % 2 or height % 2:
            picture = cv2.copyMakeBorder(picture, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if not self.count:
            self._begin(picture.shape[1], picture.shape[0], pixel_shape)
        if picture.shape[1::-1] != self._size:
            picture = cv2.resize(picture, self._size)
        frame = av.VideoFrame.from_numpy_buffer(cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420), "yuv420p")
        frame.pts = self._last = max(round(seconds / self._tick), self._last + 1)
        frame.time_base = self._tick
        if seconds >= self._key_at:
            frame.pict_type, self._key_at = av.video.frame.PictureType.I, seconds + KEY_SECONDS
        self._mux(frame)
        self.count += 1

    def _mux(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = round(1 / self._rate / self._tick)  # which counts for the last frame
            self._container.mux(packet)

    def finish(self) -> None:
        if self.count:
            self._mux(None)
        self._container.close()


@contextmanager
def writing_video(path: Path, rate: Fraction) -> Iterator[Film]:
    """Whatever else ends the run, the frames so far are kept. With none, or with a fault in writing, `path` stays."""
    av, suffix = pyav(), path.suffix.lower()
    options = {"flush_packets": "1"} | (_FRAGMENTED if suffix in (".mp4", ".m4v", ".mov") else {})
    with growing_file(path) as draft:
        container = av.open(f"file:{draft.path}", "w", container_options=options)
        film, whole = Film(container, _CODECS[suffix], rate), True
        try:
            try:
                yield film
            except av.FFmpegError:
                whole = False
                raise
            finally:
                if whole:
                    film.finish()
                if whole and film.count:
                    with draft.path.open("ab") as file:  # as an MP4 box that players skip. Other formats end before it
                        file.write(struct.pack(">I4s", 8 + len(SIGNATURE), b"free") + SIGNATURE)
                    draft.is_whole = True
        except av.FFmpegError as error:
            with suppress(av.FFmpegError):
                container.close()
            full = error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
            remedy = "Is the disk full?" if full else "Try a name that ends in .mp4."
            raise DarknetError(f"{path} was not written ({error.strerror}). {remedy}") from None
