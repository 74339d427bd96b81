"""The detect command on a video, a stream or a camera."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import click

from darknet_py.api.network import Network
from darknet_py.cli.box_lines import frame_lines
from darknet_py.cli.loading import STDOUT
from darknet_py.cli.options import Common
from darknet_py.support.addresses import is_address, is_camera
from darknet_py.support.signals import deferred_signals

if TYPE_CHECKING:
    from darknet_py.cli.detecting import Arguments


class _Speedometer:
    def __init__(self) -> None:
        self._began = self._last = time.perf_counter()
        self._frames, self._pace = 0, 0.0  # seconds a frame, smoothed

    def line(self) -> str:
        """For the frame that has just been done."""
        now, self._frames = time.perf_counter(), self._frames + 1
        self._pace += (now - self._last - self._pace) / min(self._frames, 30)
        self._last = now
        return f"\nFPS:{1 / self._pace:.1f} \t AVG_FPS:{self._frames / (now - self._began):.1f}"


def detect_in_video(common: Common, network: Network, a: "Arguments") -> None:
    """Ctrl-C finishes the frames in hand and closes the files, since that is how a live source is stopped."""
    source, deadline = a.images[0] if a.images else a.camera or 0, time.monotonic() + (a.time_limit or math.inf)
    with deferred_signals() as signals:

        def stop() -> bool:
            return bool(signals) or time.monotonic() > deadline

        for text in _benchmark(network, source, a, stop) if a.benchmark else _watch(common, network, source, a, stop):
            click.echo(text)
    if signals and a.images:
        sys.exit(128 + signals[0])


def _watch(
    common: Common, network: Network, source: str | int, a: "Arguments", stop: Callable[[], bool]
) -> Iterator[str]:
    is_stream = isinstance(source, str) and is_address(source)
    # What may never end is not recorded unasked. Nor would a script that was written for Darknet expect it.
    unrecorded = is_stream or (common.as_darknet and is_camera(source))
    prints = (common.as_darknet or a.ext_output or is_stream) and STDOUT not in (a.out, a.json_lines)
    frames = network.detect_video(
        source,
        thresh=a.thresh,
        out=a.out or not (unrecorded or a.json_lines),
        json_lines=a.json_lines,
        annotated=a.video or a.pictures or not (a.no_pictures or unrecorded or a.prefix),
        prefix=a.prefix,
        draw=not a.no_boxes,
        json_port=a.json_port,
        mjpeg_port=a.mjpeg_port,
        listen=a.listen,
        stop=stop,
        progress=not (sys.stdout.isatty() and (prints or STDOUT in (a.out, a.json_lines))),
        **a.filters(),
    )
    speed = _Speedometer()
    with closing(frames):
        for frame in frames:
            if prints:
                yield "\n".join([*frame_lines(frame.detections, a.ext_output), speed.line()])


def _benchmark(network: Network, source: str | int, a: "Arguments", stop: Callable[[], bool]) -> Iterator[str]:
    """As in Darknet: the first frame again and again, without decoding or drawing."""
    frames = network.detect_video(source, stop=stop, progress=False)
    with closing(frames):
        first = next(frames, None)
    speed = _Speedometer()
    while first and not stop():
        network.detect(first.pixels, a.thresh, **a.filters())
        yield speed.line()
