"""A cfg on a backend: its parameters, and plans that run it for inference."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py import storage
from darknet_py.errors import DarknetError, raise_all
from darknet_py.formats.cfg import Cfg
from darknet_py.formats.weights import open_weights, weights_chunks
from darknet_py.layers.blueprint import Blueprint
from darknet_py.layers.loading import layers_covered, split_weights
from darknet_py.layers.settings import read_settings
from darknet_py.layers.site import Mode
from darknet_py.plan.backend import Backend, Memory
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import elide_copies, fuse, prune
from darknet_py.plan.graph import Graph
from darknet_py.plan.tensor import Tensor

PLANS_KEPT = 3
PASS_WORDS = 1 << 23  # inference takes as many images at a time as keep its largest tensor under this


class InferencePlan(NamedTuple):
    executable: Executable
    input: Tensor
    outputs: list[Tensor]


class Engine:
    def __init__(self, cfg: Cfg, backend: Backend, faults: list[str] | None = None) -> None:
        """Reads the layers, and allocates nothing until `load`.

        Faults that the layers could be read past are raised, or added to `faults` if that is given.
        """
        self.cfg = cfg
        self.backend = backend
        self.settings = read_settings(cfg.net, cfg.layers[0])
        self.layout = Blueprint(cfg, self.settings, Mode(1, self.settings.height, self.settings.width))
        if faults is None:
            raise_all(self.layout.faults)
        else:
            faults += self.layout.faults
        self.seen = 0  # images trained on
        self.weights_from_2016 = False
        self._plans: dict[tuple[Mode, tuple[int, ...], bool], InferencePlan] = {}
        self._prepared: set[Executable] = set()
        self._lock = threading.Lock()

    def blueprint(self, mode: Mode) -> Blueprint:
        if mode == Mode(1, self.settings.height, self.settings.width):
            return self.layout
        blueprint = Blueprint(self.cfg, self.settings, mode)
        raise_all(blueprint.faults)
        for layer, usual in zip(blueprint.layers, self.layout.layers, strict=True):
            if [p.file_shape for p in layer.parameters] != [p.file_shape for p in usual.parameters]:
                sizes = f"{self.settings.width}x{self.settings.height}, not {mode.width}x{mode.height}"
                raise layer.section.fault(None, f"has weights for an input of {sizes}. Keep that size, with random=0.")
        return blueprint

    def require_memory(self, words: int, remedy: str = "Lower width and height in [net].") -> None:
        if 4 * words > (capacity := self.backend.capacity()):
            sizes = f"needs {4e-9 * words:.1f} GB, and {self.backend.name} has {1e-9 * capacity:.1f} GB"
            raise DarknetError(f"{self.cfg.path}: the network {sizes}. {remedy}")

    def load(self, path: Path | None, needed: int | None = None, seed: int = 0) -> int:
        """Returns how many layers the file covers: at least `needed`, or all. The others start at random."""
        self.require_memory(2 * self.layout.words, "Give it fewer filters.")
        layers, arrays, covered = self.layout.layers, {}, 0
        if path:
            file = open_weights(path)
            covered = layers_covered(file, self.cfg.path, layers, len(layers) if needed is None else needed)
            arrays, self.seen = split_weights(file, layers[:covered]), file.seen
            self.weights_from_2016 = file.from_2016
        self.values: Memory = self.backend.allocate(self.layout.words)
        self._plans.clear()
        for index, parameter in enumerate(self.layout.parameters):
            array = arrays.get(parameter, parameter.initial)
            if callable(array):
                array = array(np.random.default_rng([seed, index]), parameter.file_shape)
            array = np.broadcast_to(array, parameter.file_shape).transpose(parameter.axes)
            self.values.write(parameter.span.start, np.ascontiguousarray(array, np.float32))
        return covered

    def read_values(self) -> np.ndarray:
        return self.values.read(0, self.layout.words)

    def weights_changed(self) -> None:
        self._prepared.clear()

    def forget_plans(self) -> None:
        self._plans.clear()
        self._prepared.clear()

    def weights_file(self, values: np.ndarray, seen: int, layers: int | None = None) -> Iterator[bytes | memoryview]:
        parameters = (parameter for layer in self.layout.layers[:layers] for parameter in layer.parameters)
        return weights_chunks(seen, (parameter.in_file_order(values) for parameter in parameters))

    def save(self, path: Path) -> None:
        storage.write_atomically(path, self.weights_file(self.read_values(), self.seen))

    def start(self, executable: Executable, blueprint: Blueprint, homes: Mapping[str, Memory]) -> None:
        executable.allocate({"values": self.values, **homes})
        for tensor, make in blueprint.graph.constants.items():
            executable.write(tensor, np.asarray(make(), np.float32))

    @functools.cached_property
    def batch_size(self) -> int:
        """How many images are best run at a time."""
        return max(1, min(64, PASS_WORDS // max(max(layer.x.size, layer.y.size) for layer in self.layout.layers)))

    def infer(self, images: np.ndarray, layers: Sequence[int], activated: bool = False) -> list[np.ndarray]:
        """NHWC floats in, and the NHWC output of each of the layers out.

        A head's is its raw input or, if `activated`, what its `activate_in_plan` makes of that.
        """
        parts = []
        with self._lock:
            for first in range(0, len(images), self.batch_size):
                batch = images[first : first + self.batch_size]
                executable, x, outputs = self._plan(Mode(*batch.shape[:3]), tuple(layers), activated)
                executable.send(x, batch)
                executable.stages[0]()
                arrivals = [executable.receive(y) for y in outputs]
                parts.append([wait().copy() for wait in arrivals])
        return parts[0] if len(parts) == 1 else [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def _plan(self, mode: Mode, layers: tuple[int, ...], activated: bool) -> InferencePlan:
        if not (plan := self._plans.pop(key := (mode, layers, activated), None)):
            while len(self._plans) >= PLANS_KEPT:
                self._prepared.discard(self._plans.pop(next(iter(self._plans))).executable)
            plan = self._new_plan(*key)
        self._plans[key] = plan  # the most recently used comes last
        if plan.executable not in self._prepared:
            plan.executable.prepare()
            self._prepared.add(plan.executable)
        return plan

    def _new_plan(self, mode: Mode, layers: tuple[int, ...], activated: bool) -> InferencePlan:
        blueprint, ending = self.blueprint(mode), Graph()
        outputs = [
            layer.head.activate_in_plan(ending, layer.y) if activated and layer.head else layer.y
            for layer in (blueprint.layers[index] for index in layers)
        ]
        ops = fuse(prune([blueprint.graph.ops + ending.ops], outputs)[0], outputs, training=False)
        ops = elide_copies(ops, [blueprint.input, *outputs])
        executable = Executable(self.backend, [ops], [blueprint.input, *outputs, *blueprint.graph.constants])
        self.require_memory(self.layout.words + executable.words)
        self.start(executable, blueprint, {})
        return InferencePlan(executable, blueprint.input, outputs)
