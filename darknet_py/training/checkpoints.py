"""A run's files: Darknet's .weights, each with a state file that lets training continue exactly.

A state file is named after a digest of its weights, and is written before them. Whenever a run is killed, the
weights on disk therefore have their own state beside them, and no state can be mistaken for another's.
"""

import contextlib
import glob
import hashlib
import io
import json
import zipfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from darknet_py.formats.data import names_beside, names_text
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.outputs import Attic, unwritable
from darknet_py.training.resuming import Conditions

STATE_VERSION = 2


def base_name(cfg: Path) -> str:
    """As in Darknet, up to the first dot."""
    return cfg.name.split(".")[0] or "net"


@dataclass
class RunState:
    """With the weights, all that the next iteration depends on."""

    run: str  # the same for a run and its resumptions
    seed: int
    iteration: int = 0
    adam_steps: int = 0
    loss_scale: float = 1.0
    average_loss: float | None = None
    best_score: float | None = None
    validated_at: int = 0
    stale_validations: int = 0  # since the best
    conditions: Conditions | None = None  # version 1 has none
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # the updater's, each in .weights order


def _states_of(weights: Path) -> list[Path]:
    return list(weights.parent.glob(f"{glob.escape(weights.stem)}.{'[0-9a-f]' * 16}.state"))


def read_state(weights: Path, with_arrays: bool = True) -> RunState | None:
    """The state saved with exactly these weights, even if they have been renamed."""
    if not weights.is_file() or not any(weights.parent.glob("*.state")):
        return None
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    own = weights.with_suffix(f".{digest}.state")
    if not (path := own if own.exists() else next(weights.parent.glob(f"*.{digest}.state"), None)):
        return None
    try:
        with np.load(path, allow_pickle=False) as saved:
            facts = json.loads(str(saved["facts"]))
            if (version := facts.pop("version")) > STATE_VERSION:
                raise DarknetError(f"{path}: has format {version}, from a newer darknet-py. Upgrade, or pass -clear.")
            facts["conditions"] = facts.get("conditions") and Conditions(**facts["conditions"])
            return RunState(**facts, arrays={name: saved[name] for name in saved if with_arrays and name != "facts"})
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        remark(f"{path} is damaged, and is ignored.")
        return None


class Checkpoints:
    """The files of one cfg in one folder, which one run at a time may hold."""

    def __init__(self, folder: Path, cfg: Path) -> None:
        self.folder, self.base = folder, base_name(cfg)
        self._lock = FileLock(folder / f".{self.base}.lock", timeout=0)
        self._ours: set[Path] = set()
        self.attic = Attic()

    def path(self, tag: str | int) -> Path:
        return self.folder / f"{self.base}_{tag}.weights"

    def obstacle(self) -> str | None:
        """Why nothing could be saved here, if that is so."""
        if not (nearest := unwritable(self.folder)):
            return None
        return (
            f"{self.folder}: cannot save weights there, as {nearest} is not a writable folder. "
            "Choose another with --backup."
        )

    def __enter__(self) -> "Checkpoints":
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise DarknetError(
                f"Another run is saving to {self.path('*')}. Stop it, or choose another --backup."
            ) from None
        for leftover in self.folder.glob(f".{glob.escape(self.base)}_*.partial"):
            if "_" not in leftover.name[len(self.base) + 2 :]:  # not of a cfg whose name merely starts alike
                leftover.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def adopt(self, state: RunState) -> RunState | None:
        """A resumed run may replace the files that it wrote on its way here. Returns the state of its _best."""
        for tag in ("last", "ema"):
            earlier = read_state(self.path(tag), with_arrays=False)
            if earlier and earlier.run == state.run and earlier.iteration <= state.iteration:
                self._ours.add(self.path(tag))
        best = read_state(self.path("best"), with_arrays=False)
        return best if best and best.run == state.run else None

    def may_replace(self, tag: str) -> None:
        self._ours.add(self.path(tag))

    def unfinished(self) -> RunState | None:
        """The state of _last, if its run was stopped before its end."""
        last, final = (read_state(self.path(tag), with_arrays=False) for tag in ("last", "final"))
        return None if last and final and final.run == last.run and final.iteration >= last.iteration else last

    def save(self, tag: str | int, chunks: Iterable[bytes | memoryview], state: RunState, names: list[str]) -> Path:
        """Returns the file, which has a spare name if a program on Windows holds the usual one."""
        path, content = self.path(tag), b"".join(chunks)
        try:
            return self._save_as(path, content, state, names)
        except storage.HeldFileError as error:
            spare = self._save_as(self.path(f"{tag}-spare"), content, state, names)
            remark(f"{path} could not be replaced, as another program has {error.filename} open. Use {spare} instead.")
            return spare

    def _save_as(self, path: Path, content: bytes, state: RunState, names: list[str]) -> Path:
        self.make_room(path, *_states_of(path), *filter(None, [names_beside(path)]))
        if not names:
            path.with_suffix(".names").unlink(missing_ok=True)
        elif not (names_beside(path) and path.with_suffix(".names").read_bytes() == names_text(names)):
            storage.write_atomically(path.with_suffix(".names"), [names_text(names)])
        facts = {"version": STATE_VERSION, **asdict(replace(state, arrays={}))}
        del facts["arrays"]
        np.savez(packed := io.BytesIO(), facts=json.dumps(facts), **state.arrays)  # type: ignore[arg-type]
        own = path.with_suffix(f".{hashlib.sha256(content).hexdigest()[:16]}.state")
        storage.write_atomically(own, [packed.getvalue()])
        storage.write_atomically(path, [content])
        for stale in set(_states_of(path)) - {own}:
            with contextlib.suppress(PermissionError):  # it is open, on Windows. The next save removes it
                stale.unlink()
        return path

    def make_room(self, path: Path, *companions: Path) -> None:
        """Moves another run's file into a folder of its own, rather than overwrite it."""
        if path not in self._ours and path.exists():
            self.attic.take(path, *companions)
        self._ours.add(path)
