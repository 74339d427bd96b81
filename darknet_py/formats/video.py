"""Reading frames from a video file or a camera, and writing an annotated copy."""

import itertools
import struct
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import cv2
import numpy as np

from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import SIGNATURE
from darknet_py.support.progress import with_bar
from darknet_py.support.workers import prefetched

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ts", ".mts"}
_CODECS = {".avi": "MJPG", ".webm": "VP80"}  # otherwise MPEG-4, which every build of OpenCV writes


class Video:
    def __init__(self, source: str | int) -> None:
        self.name = source if isinstance(source, str) else f"camera {source}"
        if isinstance(source, str) and not Path(source).is_file():
            raise DarknetError(f"{source}: no such file.")
        self._capture = cv2.VideoCapture(source)
        if not self._capture.isOpened():
            raise DarknetError(f"{self.name}: cannot be opened as video. It may be damaged, absent or in use.")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self._count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        self.rate = rate if 0 < rate < 1000 else 25

    def frames(self, stopped: Callable[[], bool]) -> Generator[np.ndarray, None, None]:
        """In RGB, decoded a few ahead on another thread."""

        def read(_: int) -> np.ndarray | None:
            found, frame = self._capture.read()
            return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) if found else None

        total, count = self._count if self._count > 0 else None, 0
        try:
            with closing(prefetched(read, itertools.count(), 4, 1)) as frames:
                for frame in with_bar(frames, total, unit="frame"):
                    if frame is None or stopped():
                        break
                    yield frame
                    count += 1
        finally:
            self._capture.release()
        if stopped():
            return
        if not count:
            raise DarknetError(f"{self.name}: holds no frame that can be read.")
        if total and count < 0.98 * total - 2:
            remark(f"{self.name}: only {count} of its {total} frames could be read. It may be cut short.")


def check_video_name(path: Path) -> Path:
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise DarknetError(f"{path}: the annotated video's name must end in .mp4, .avi or the like.")
    return path


@contextmanager
def writing_video(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds an RGB frame. The file appears at the end, if it is whole."""
    writer, count = cv2.VideoWriter(), 0

    def write(frame: np.ndarray) -> None:
        nonlocal count
        codec = cv2.VideoWriter.fourcc(*_CODECS.get(path.suffix.lower(), "mp4v"))
        if not (writer.isOpened() or writer.open(str(draft), codec, rate, frame.shape[1::-1])):
            raise DarknetError(f"{path}: cannot write this kind of video here. End the name with .mp4 or .avi.")
        if writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR)) is False:  # OpenCV 4 gives None
            raise DarknetError(f"{path} was not written: frame {count + 1} could not be saved. Is the disk full?")
        count += 1

    with storage.replacing(path, path.suffix) as draft:
        try:
            yield write
        finally:
            writer.release()
        # OpenCV does not report every write that fails, so the frames are counted again, without decoding them.
        written = cv2.VideoCapture(str(draft), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
        found = sum(1 for _ in iter(written.grab, False))
        written.release()
        if found < count or not count:
            raise DarknetError(f"{path} was not written: {found} of its {count} frames were saved. Is the disk full?")
        with draft.open("ab") as file:  # as an MP4 box that players skip. Other formats end before it
            file.write(struct.pack(">I4s", 8 + len(SIGNATURE), b"free") + SIGNATURE)
