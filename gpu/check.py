"""Checks a GPU in parts, the most valuable first, and writes one report. It installs nothing.

A part that fails, runs out of time or lacks something says so, and the others still run. PARTS picks those whose
names start with any of the words.
"""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

ROOT = Path(__file__).resolve().parent.parent
PRODUCT = [sys.executable, "-m", "darknet_py"]
PUBLISHED = {"yolov4-tiny": "zoo/yolov4-tiny.cfg", "yolo-fastest": "models/yolo-fastest/yolo-fastest-1.1.cfg"}


class Part(NamedTuple):
    name: str
    command: list[str]
    needs: tuple[str, ...] = ()  # modules, programs or files
    checks_anew: bool = False  # with a cache that has the compiled kernels, and no verdict on them


def _script(path: str, *words: object) -> list[str]:
    return [sys.executable, path, *map(str, words)]


def parts(shared: Path, small: bool) -> Iterator[Part]:
    cfgs = {"jnet19": "cfg/jnet19.cfg"} | {name: str(shared / path) for name, path in PUBLISHED.items()}
    tiny = {"jnet19": "cfg/fashion.cfg", "yolov4-tiny": "cfg/self-check-detector.cfg"}
    for precision in ("auto", "fp16", "fp32"):
        words = ["check", "cfg/fashion.cfg", "--device", "cuda", "--precision", precision]
        yield Part(f"self-check {precision}", [*PRODUCT, *words])
    for name, cfg in (tiny if small else cfgs).items():
        yield Part(f"step {name}", _script("gpu/full_step.py", cfg, *["--batch", 2] * small), (cfg,))
    bench = _script("benchmarks/bench.py", "--device", "cuda")
    for row in ["train"] if small else [*(f"train {name}" for name in cfgs), "infer"]:
        yield Part(f"benchmark {row}", [*bench, *(["--cfg", "gpu/rehearsal.cfg"] if small else [row])], ("torch",))
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "--quiet",
        "--gpu",
        "-k",
        "cuda and every_tile or cuda and yolo" if small else "cuda",
    ]
    pytest += ["--numprocesses", "4"] * bool(importlib.util.find_spec("xdist") and not small)
    for names in ("convolution recorded", "layers layer_options updater", "precision gpu_detector")[
        : 1 if small else 3
    ]:
        files = [f"tests/test_{name}.py" for name in names.split()]
        yield Part(f"tests {names}", [*pytest, *files], ("pytest", "hypothesis"))
    yield Part(
        "accuracy",
        _script("benchmarks/precisions.py", *["--iterations", 1, "--seeds", 1, "--cfg", "gpu/rehearsal.cfg"] * small),
    )
    for tool in ("memcheck", "racecheck", "synccheck"):  # the self-check reaches every kernel
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        words = ["check", "cfg/fashion.cfg", "--device", "cuda", "--precision", "fp16"]
        yield Part(f"sanitizer {tool}", [*sanitizer, *PRODUCT, *words], ("compute-sanitizer",), checks_anew=True)
    yield Part("cpu scaling", _script("benchmarks/scaling.py", *["gpu/rehearsal.cfg"] * small))


def _is_at_hand(need: str) -> bool:
    return bool(Path(need).is_file() or shutil.which(need) or (need.isidentifier() and importlib.util.find_spec(need)))


def run(part: Part, environment: dict[str, str], seconds: int) -> tuple[str, str]:
    """Its verdict, and what it printed."""
    if lacking := [need for need in part.needs if not _is_at_hand(need)]:
        return f"NOT RUN: it lacks {', '.join(lacking)}", ""
    for verdict in Path(environment["DARKNET_PY_CACHE"]).glob("self_check_*") if part.checks_anew else ():
        verdict.unlink()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(part.command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            outcome = f"FAILED with status {process.returncode}" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"FAILED: not done in {seconds} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        printed = log.read()
    if outcome == "passed" and any(sign in printed for sign in ("Doing without", "Trying fp32")):
        outcome = "FAILED: a fast path was left out"
    return outcome, printed


@click.command(help=__doc__)
@click.argument("words", nargs=-1, metavar="[PARTS]...")
@click.option(
    "--report", type=click.Path(path_type=Path, resolve_path=True), default="gpu-report.txt", show_default=True
)
@click.option("--seconds", default=290, show_default=True, help="The limit on each part.")
@click.option("--small", is_flag=True, help="Tiny networks, to rehearse on an emulated GPU.")
def main(words: tuple[str, ...], report: Path, seconds: int, small: bool) -> None:
    shared = Path(os.environ.get("DARKNET_PY_SHARED", ROOT / "shared")).resolve()
    os.chdir(ROOT)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "site"), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "DARKNET_PY_CACHE": str(ROOT / "build/gpu-cache"),
    }
    chosen, outcomes = [part for part in parts(shared, small) if not words or part.name.startswith(words)], []
    if not chosen:
        raise click.UsageError(f"The parts are: {', '.join(part.name for part in parts(shared, small))}.")
    for part in chosen:
        began = time.monotonic()
        # The tests would take a bundle's two cfgs for the whole collection.
        own = environment | {"DARKNET_PY_SHARED": "" if part.name.startswith("tests") else str(shared)}
        outcome, printed = run(part, own, seconds)
        click.echo(line := f"== {part.name}: {outcome} ({time.monotonic() - began:.0f} s)")
        with report.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n{printed}\n")
        outcomes.append(outcome)
    click.echo(f"{outcomes.count('passed')} of {len(outcomes)} parts passed. See {report}.")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
