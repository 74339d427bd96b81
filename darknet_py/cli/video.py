"""Reading frames from a video file or a camera, and writing an annotated copy."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from darknet_py.errors import DarknetError, remark
from darknet_py.prefetch import prefetched

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ts", ".mts"}
_CODECS = {".avi": "MJPG", ".webm": "VP80"}  # otherwise MPEG-4, which every build of OpenCV writes


class Video:
    def __init__(self, source: str | int) -> None:
        self.is_camera = isinstance(source, int)
        self.name = source if isinstance(source, str) else f"camera {source}"
        if isinstance(source, str) and not Path(source).is_file():
            raise DarknetError(f"{source}: no such file.")
        self._capture = cv2.VideoCapture(source)
        if not self._capture.isOpened():
            raise DarknetError(f"{self.name}: cannot be opened as video. It may be damaged, absent or in use.")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self._count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        self.rate = rate if 0 < rate < 1000 else 25

    def frames(self, stopped: Callable[[], bool]) -> Iterator[np.ndarray]:
        """In RGB, decoded a few ahead on another thread."""

        def read(_: int) -> np.ndarray | None:
            found, frame = self._capture.read()
            return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) if found else None

        total, count = self._count if self._count > 0 else None, 0
        with (
            closing(prefetched(read, itertools.count(), 4, 1)) as frames,
            tqdm(total=total, unit="frame", disable=None) as bar,
        ):
            while not stopped() and (frame := next(frames)) is not None:
                yield frame
                count += 1
                bar.update()
        self._capture.release()
        if stopped():
            return
        if not count:
            raise DarknetError(f"{self.name}: holds no frame that can be read.")
        if total and count < 0.98 * total - 2:
            remark(f"{self.name}: only {count} of its {total} frames could be read. It may be cut short.")


class VideoWriter:
    def __init__(self, path: Path, rate: float) -> None:
        if path.suffix.lower() not in VIDEO_SUFFIXES:
            raise DarknetError(f"{path}: the annotated video's name must end in .mp4, .avi or the like.")
        self.path, self._rate = path, rate
        self._writer: cv2.VideoWriter | None = None

    def write(self, frame: np.ndarray) -> None:
        if self._writer is None:
            codec = cv2.VideoWriter.fourcc(*_CODECS.get(self.path.suffix.lower(), "mp4v"))
            self._writer = cv2.VideoWriter(str(self.path), codec, self._rate, frame.shape[1::-1])
        if not self._writer.isOpened():
            raise DarknetError(f"{self.path}: cannot write this kind of video. End the name with .mp4 or .avi.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.release()
