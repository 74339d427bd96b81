"""Times darknet-py beside its peers, in one run. Each contender has a process, and they take turns on the machine.

ROWS picks the rows whose titles contain any of the words, or `parts`. Rows for published cfgs need DARKNET_PY_SHARED.
"""

import contextlib
import functools
import importlib.util
import itertools
import logging
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click
import contenders
import cv2
import numpy as np
import parts
from contenders import Step, Work

from darknet_py.datasets.sample import compose_scene
from darknet_py.formats.cfg import read_cfg
from darknet_py.jit.simd import HOST_FEATURES, LANES
from darknet_py.layers.model import Model
from darknet_py.support.resources import shipped
from darknet_py.support.threads import thread_count

SHARED = Path(os.environ.get("DARKNET_PY_SHARED", "shared")).resolve()
FASTEST = SHARED / "models/yolo-fastest/yolo-fastest-1.1.cfg"
TINY = SHARED / "models/tiny-darknet/tiny.cfg"
JNET, V4_TINY = shipped("cfg") / "jnet19.cfg", SHARED / "zoo/yolov4-tiny.cfg"
HAS_BF16 = any(HOST_FEATURES.get(name) for name in ("avx512bf16", "amx-bf16", "bf16"))  # else the peers emulate it
TRAINING = {
    "cpu": [
        (JNET, 16),
        (JNET, 128),
        (V4_TINY, 8),
        (FASTEST, 16),
        (shipped("cfg") / "yolo-d-tiny.cfg", 8),
        (SHARED / "zoo/yolov7-tiny.cfg", 8),
    ],
    "cuda": [(JNET, 128), (V4_TINY, 64), (FASTEST, 64)],
}
ZOO = SHARED / "zoo"
INFERENCE = [  # cfg, batch, and side if not its own
    *((cfg, 1, 0) for cfg in (JNET, V4_TINY, FASTEST)),
    *((ZOO / f"{name}.cfg", 1, 0) for name in ("darknet53", "yolov3", "yolov4")),
    (V4_TINY, 8, 0),
    (ZOO / "yolov7-tiny.cfg", 1, 0),
    (FASTEST.with_stem("yolo-fastest-1.1-xl"), 1, 0),
    # Nothing was tuned on these.
    (ZOO / "darknet53.cfg", 8, 0),
    (ZOO / "yolov3.cfg", 1, 320),
    (ZOO / "yolov4.cfg", 1, 352),
    (V4_TINY, 1, 640),
    (FASTEST, 8, 0),
    *((ZOO / f"{name}.cfg", 1, 0) for name in ("yolov3-tiny", "densenet201")),
]


class Result(NamedTuple):
    seconds: float  # the median step
    memory: float  # GB


ROUNDS = 5
_step: Step | None = None  # in a contender's process


def _start(make: Callable[[Work], Step | None], work: Work) -> None:
    global _step
    warnings.simplefilter("ignore")
    logging.disable()
    cv2.setNumThreads(1)
    if _step := make(work):
        _step()


def _round(seconds: float) -> tuple[list[float], float]:
    """The time of each step after the first, and the peak memory in GB."""
    times = list[float]()
    time.sleep(0.3)  # the previous contender's threads may still be spinning
    while _step and (len(times) < 2 or sum(times[1:]) < seconds):
        began = time.perf_counter()
        _step()
        times.append(time.perf_counter() - began)
    if isinstance(_step, contenders.OnGpu):
        return times[1:], _step.peak_bytes() * 1e-9
    return times[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9


def race(makers: Mapping[str, Callable[[Work], Step | None]], work: Work, seconds: float) -> dict[str, Result]:
    """The contenders take turns, so that a change in the host's speed falls on them all."""
    with contextlib.ExitStack() as stack:
        pools = {}
        for name, make in makers.items():
            pools[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            pools[name].submit(_start, make, work).result()
        rounds = [
            {name: pool.submit(_round, seconds / ROUNDS).result() for name, pool in pools.items()}
            for _ in range(ROUNDS)
        ]
    times = {name: [took for turns in rounds for took in turns[name][0]] for name in makers}
    return {name: Result(statistics.median(times[name]), rounds[-1][name][1]) for name in makers if times[name]}


def _pytorch(work: Work, make: Callable[..., Step]) -> dict[str, Callable[[Work], Step]]:
    if not importlib.util.find_spec("torch"):
        return {}
    if work.device != "cpu" and not importlib.import_module("torch").backends.cuda.is_built():
        return {}
    compiles = work.device != "cpu" and importlib.util.find_spec("triton")
    return {"PyTorch": make} | ({"torch.compile": functools.partial(make, compiled=True)} if compiles else {})


def training_row(work: Work) -> str:
    ours: dict[str, Callable[[Work], Step]] = {"ours": contenders.train_ours}
    if work.device != "cpu":
        ours["on ready bytes"] = functools.partial(contenders.train_ours, ready=True)
    peers = _pytorch(work, contenders.train_pytorch)
    if work.device == "cpu":
        ours["in fp32"] = functools.partial(contenders.in_fp32, contenders.train_ours)
        peers |= {"PyTorch bf16": functools.partial(contenders.train_pytorch, bf16=True)} if peers and HAS_BF16 else {}
    results = race(ours | peers, work, 8)
    cells = [f"{name} {work.batch / r.seconds:.1f} images/s, {r.memory:.2f} GB" for name, r in results.items()]
    if baselines := [results[name].seconds for name in peers if name != "torch.compile"]:
        cells += [f"{name} {min(baselines) / results[name].seconds:.2f}x" for name in ours]
    return " | ".join([*cells, f"{3e-9 * work.operations / results['ours'].seconds:.0f} GFLOP/s"])


def large_photos_row(work: Work) -> str:
    (work.folder / "large").mkdir(exist_ok=True)
    for index in range(64):
        photo = cv2.resize(cv2.imread(str(work.folder / f"{index}.jpg")), (4000, 3000))
        cv2.imwrite(str(work.folder / f"large/{index}.jpg"), photo)
    small, large = race({"small": contenders.train_ours, "large": contenders.train_on_large_photos}, work, 5).values()
    slower = f"{large.seconds / small.seconds:.2f} times as long as on small ones"
    return f"{work.batch / large.seconds:.1f} images/s | {slower}"


def inference_row(work: Work) -> str:
    peers, others = _pytorch(work, contenders.infer_pytorch), {}
    if work.device == "cpu":
        race({"export": contenders.export_onnx}, work, 0)
        peers = {
            "ONNX Runtime": contenders.infer_onnxruntime,
            "OpenVINO": contenders.infer_openvino,
            "OpenCV": contenders.infer_opencv,
        }
        peers |= {"OpenVINO bf16": functools.partial(contenders.infer_openvino, precision="bf16")} if HAS_BF16 else {}
        others["ours in fp32"] = functools.partial(contenders.in_fp32, contenders.infer_ours)
        others["OpenVINO int8"] = functools.partial(contenders.infer_openvino, precision="int8")  # needs calibration
    times = {name: r.seconds for name, r in race({"ours": contenders.infer_ours, **peers, **others}, work, 2.5).items()}
    cells = [f"{name} {1e3 * took:.2f} ms" for name, took in times.items()]
    if baselines := [times[name] for name in peers if name != "torch.compile"]:
        cells.append(f"{min(baselines) / times['ours']:.2f}x")
    return " | ".join([*cells, f"{1e-9 * work.operations / times['ours']:.0f} GFLOP/s"])


def process_row(folder: Path, *words: object, cold: bool = False) -> str:
    environment = {**os.environ, "DARKNET_PY_CACHE": str(folder / "empty-cache")} if cold else None
    command, times = [sys.executable, "-m", "darknet_py", *map(str, words)], []
    for _ in range(1 if cold else 5):
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.2f} s"


def write_photos(folder: Path) -> None:
    """Grainy 500x375 JPEG files, which take about as long to decode as photos, and a video of them."""
    film = cv2.VideoWriter(str(folder / "film.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 25, (500, 375))
    for index in range(256):
        grain = np.random.default_rng(index).integers(24, size=(375, 500, 3), dtype=np.uint8)
        photo = cv2.add(cv2.resize(compose_scene("train", index), (500, 375)), grain)
        cv2.imwrite(str(folder / f"{index}.jpg"), photo, [cv2.IMWRITE_JPEG_QUALITY, 90])
        film.write(photo)
    film.release()


@click.command(help=__doc__)
@click.argument("rows", nargs=-1)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--cfg", "own", type=Path, help="Time only this network, at its own batch.")
def main(rows: tuple[str, ...], device: str, own: Path | None) -> None:
    def show(title: str, needs: Path, row: Callable[..., str], *arguments: object, **options: bool) -> None:
        if not rows or any(word in title for word in rows):
            click.echo(
                f"{title:<44}{row(*arguments, **options) if needs.exists() else 'skipped: no DARKNET_PY_SHARED'}"
            )

    click.echo(f"{contenders.open_backend(device).name}, {thread_count()} threads, {LANES} lanes")
    with tempfile.TemporaryDirectory() as name:
        write_photos(folder := Path(name))
        for cfg, batch in [(own, Model(read_cfg(own)).settings.batch)] if own else TRAINING[device]:
            show(f"train {cfg.stem}, batch {batch}", cfg, training_row, Work(cfg, batch, device, folder))
        for cfg, batch, side in [(own, 1, 0)] if own else INFERENCE if device == "cpu" else INFERENCE[:3]:
            title = f"infer {cfg.stem}{f' at {side}' if side else ''}, batch {batch}"
            show(title, cfg, inference_row, Work(cfg, batch, device, folder, side))
        if device == "cpu" and not own:
            if not rows or "parts" in rows:
                cv2.setNumThreads(1)
                pipeline = parts.pipeline_rows(folder, FASTEST, SHARED / "zoo/yolov3.cfg") if FASTEST.exists() else ()
                for title, row in itertools.chain(parts.layer_rows(folder), pipeline):
                    click.echo(f"{title:<44}{row}")
            show("train on 12-megapixel photos", FASTEST, large_photos_row, Work(FASTEST, 16, device, folder))
            video = "detect", FASTEST, FASTEST.with_suffix(".weights"), "film.avi"
            show("process detect, a video of 256 frames", FASTEST, process_row, folder, *video)
            show("process --help", JNET, process_row, folder, "--help")
            show("process detect, empty cache", FASTEST, process_row, folder, *video[:3], "0.jpg", cold=True)
            for command, cfg, images in (
                ("classify", TINY, "0.jpg"),
                ("detect", FASTEST, "0.jpg"),
                ("detect", FASTEST, folder),
            ):
                words = command, cfg, cfg.with_suffix(".weights"), images, *["--no-pictures"] * (images == folder)
                show(
                    f"process {command} {cfg.stem}, {256 if images == folder else 1}", cfg, process_row, folder, *words
                )


if __name__ == "__main__":
    main()
