"""The speed of `detect` on a video, beside that of its three stages alone: python benchmarks/video.py [CFG [WEIGHTS]].

Without arguments it takes Yolo-Fastest and yolov4-tiny from DARKNET_PY_SHARED. The video pans over a photo there.
"""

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

FRAMES, SIZE, RATE, ROUNDS = 300, (1280, 720), 30, 3
TARGET = 0.7  # of the slowest stage


def make_video(path: Path, photo: Path) -> None:
    """H.264 as a camera writes it, and not as the product does."""
    scene = cv2.resize(cv2.imread(str(photo)), (SIZE[0] + FRAMES, SIZE[1]))
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", RATE, {"preset": "veryfast"}, width=SIZE[0], height=SIZE[1])
        for shift in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, shift:][:, : SIZE[0]].copy(), "bgr24")))
        container.mux(stream.encode())


def frames_a_second(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return FRAMES / (time.perf_counter() - began)


def row(network: Network, film: Path, thresh: float) -> str:
    def decode(keep: bool = False) -> list[np.ndarray]:
        with closing(Video(str(film))) as video:
            return [pixels for _, pixels in video.frames(lambda: False) if keep]

    def encode() -> None:
        with writing_video(film.with_name("alone.mp4"), Fraction(RATE)) as writer:
            for number, pixels in enumerate(frames):
                writer.add(pixels, number / RATE)

    def together() -> None:
        outputs = {"out": film.with_name("boxes.json"), "annotated": film.with_name("boxes.mp4")}
        assert sum(1 for _ in network.detect_video(film, thresh=thresh, progress=False, **outputs)) == FRAMES

    frames = decode(keep=True)
    stages = {"decode": decode, "network": lambda: network.detect(frames, thresh), "encode": encode, "all": together}
    rounds = [[frames_a_second(run) for run in stages.values()] for _ in range(ROUNDS)]
    *alone, whole = speeds = np.max(rounds, 0)
    figures = ", ".join(f"{name} {speed:.0f}" for name, speed in zip(stages, speeds, strict=True))
    return f"{figures} frames/s: {whole / min(alone):.0%} of the slowest stage (the target is {TARGET:.0%})"


def main() -> None:
    shared = Path(os.environ["DARKNET_PY_SHARED"])
    fastest = shared / "models/yolo-fastest/yolo-fastest-1.1.cfg"
    models = (
        [sys.argv[1:3]]
        if sys.argv[1:]
        else [[fastest, fastest.with_suffix(".weights")], [shared / "zoo/yolov4-tiny.cfg"]]
    )
    with tempfile.TemporaryDirectory() as folder:
        make_video(film := Path(folder, "film.mp4"), shared / "data/photos/dog.jpg")
        for cfg, *weights in models:  # random weights would find nonsense, so they are asked for nothing
            figures = row(Network.load(cfg, *weights), film, 0.25 if weights else 1)
            print(f"{Path(cfg).stem} at {SIZE[0]}x{SIZE[1]}: {figures}", flush=True)


if __name__ == "__main__":
    main()
