"""The speed of `detect` on a video, beside that of its three stages alone: python benchmarks/video.py [CFG [WEIGHTS]].

Without arguments it takes Yolo-Fastest and yolov4-tiny from DARKNET_PY_SHARED. The video pans over a photo there.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from darknet_py import Network
from darknet_py.formats.film import writing_video
from darknet_py.formats.video import Video
from darknet_py.support.threads import thread_count

FRAMES, SIZES, RATE, ROUNDS = 300, ((640, 360), (1280, 720)), 30, 2
TARGET = 0.7  # of the slowest stage


def make_video(path: Path, photo: Path, width: int, height: int) -> None:
    """H.264 as a camera writes it, and not as the product does."""
    scene = cv2.resize(cv2.imread(str(photo)), (width + FRAMES, height))
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", RATE, {"preset": "veryfast"}, width=width, height=height)
        for shift in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, shift:][:, :width].copy(), "bgr24")))
        container.mux(stream.encode())


def seconds(run: Callable[[], object]) -> np.ndarray:
    """By the clock, and of all cores together."""
    began = time.perf_counter(), time.process_time()
    run()
    return np.subtract((time.perf_counter(), time.process_time()), began)


def row(network: Network, film: Path, thresh: float) -> str:
    def decode(keep: bool = False) -> list[np.ndarray]:
        with closing(Video(str(film))) as video:
            return [pixels for _, pixels in video.frames() if keep]

    def encode() -> None:
        with writing_video(film.with_name("alone.mp4"), Fraction(RATE)) as writer:
            for number, pixels in enumerate(frames):
                writer.add(pixels, number / RATE)

    def together() -> None:
        outputs = {"out": film.with_name("boxes.json"), "annotated": film.with_name("boxes.mp4")}
        assert sum(1 for _ in network.detect_video(film, thresh=thresh, progress=False, **outputs)) == FRAMES

    frames = decode(keep=True)
    stages = {"decode": decode, "network": lambda: network.detect(frames, thresh), "encode": encode, "all": together}
    clock, work = np.min([[seconds(run) for run in stages.values()] for _ in range(ROUNDS)], 0).T
    figures = ", ".join(f"{name} {FRAMES / took:.0f}" for name, took in zip(stages, clock, strict=True))
    # The stages share the cores, so their summed work bounds the whole however well they overlap.
    slowest, least = clock[:-1].max(), work[:-1].sum() / thread_count()
    bound = f"the target is {TARGET:.0%}, and the cores allow {min(1, slowest / least):.0%}"
    return f"{figures} frames/s: {slowest / clock[-1]:.0%} of the slowest stage ({bound})"


def main() -> None:
    shared = Path(os.environ["DARKNET_PY_SHARED"])
    fastest = shared / "models/yolo-fastest/yolo-fastest-1.1.cfg"
    models = (
        [sys.argv[1:3]]
        if sys.argv[1:]
        else [[fastest, fastest.with_suffix(".weights")], [shared / "zoo/yolov4-tiny.cfg"]]
    )
    logging.getLogger("darknet_py").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        for width, height in SIZES:
            make_video(film := Path(folder, "film.mp4"), shared / "data/photos/dog.jpg", width, height)
            for cfg, *weights in models:  # random weights would find nonsense, so they are asked for nothing
                figures = row(Network.load(cfg, *weights), film, 0.25 if weights else 1)
                print(f"{Path(cfg).stem} at {width}x{height}: {figures}", flush=True)


if __name__ == "__main__":
    main()
