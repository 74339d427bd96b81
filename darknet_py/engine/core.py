"""A model on a backend: its parameters, and plans that run it for inference."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from darknet_py.engine.inference_plan import InferencePlan, Outputs, Wanted, all_finite
from darknet_py.formats.weights import open_weights, weights_chunks
from darknet_py.layers.layer import Mode
from darknet_py.layers.loading import layers_covered, split_weights
from darknet_py.layers.model import Model
from darknet_py.plan.backend import Backend, Memory
from darknet_py.plan.executable import Executable
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.workers import fork_safe_lock, holding

PLANS_KEPT = 3  # for a full batch, a last short one, and a single image
MOST_IMAGES = 64  # in a pass of inference: more gain nothing
# Inference takes as many images at a time as keep its largest tensor under this, on a CPU and on a GPU.
PASS_FLOATS, GPU_PASS_FLOATS = 1 << 23, 1 << 27


class Engine:
    def __init__(self, model: Model, backend: Backend) -> None:
        """Allocates nothing until `load`."""
        self.model, self.settings, self.backend = model, model.settings, backend
        self.seen = 0  # images trained on
        largest = max(max(layer.x.size, layer.y.size) for layer in model.layers)
        room = min(GPU_PASS_FLOATS, backend.capacity() // 128) if backend.apart else PASS_FLOATS
        self.batch_size = max(1, min(MOST_IMAGES, room // largest))  # that inference runs at a time
        self.wider: Callable[[], Backend] | None = None  # to turn to, if inference overflows
        self._plans: dict[tuple[Mode, Wanted], InferencePlan] = {}
        self._running: Callable[[], Outputs] | None = None  # waits for the latest pass
        self._prepared: set[Executable] = set()
        self._lock = fork_safe_lock()

    def require_memory(self, floats: int, remedy: str = "Lower width and height in [net].") -> None:
        if 4 * floats > (capacity := self.backend.capacity()):
            sizes = f"needs {4e-9 * floats:.1f} GB, and {self.backend.name} has {1e-9 * capacity:.1f} GB"
            raise DarknetError(f"{self.model.cfg.path}: the network {sizes}. {remedy}")

    def load(self, path: Path | None, needed: int | None = None, seed: int = 0) -> int:
        """Returns how many layers the file covers: at least `needed`, or all. The others start at random."""
        self.require_memory(2 * self.model.floats, "Give it fewer filters.")
        layers, arrays, covered = self.model.layers, {}, 0
        if path:
            file = open_weights(path)
            covered = layers_covered(file, self.model.cfg.path, layers, len(layers) if needed is None else needed)
            arrays, self.seen = split_weights(file, layers[:covered]), file.seen
        self.values: Memory = self.backend.allocate(self.model.floats)
        self._plans.clear()
        for index, parameter in enumerate(self.model.parameters):
            array = arrays.get(parameter, parameter.initial)
            if callable(array):
                array = array(np.random.default_rng([seed, index]), parameter.file_shape)
            array = np.broadcast_to(array, parameter.file_shape).transpose(parameter.axes)
            self.values.write(parameter.span.start, np.ascontiguousarray(array, np.float32))
        return covered

    def load_values(self, values: np.ndarray, seen: int) -> None:
        """From `read_values` of the same model."""
        self.values, self.seen = self.backend.allocate(self.model.floats), seen
        self.values.write(0, values)
        self.forget_plans()

    def read_values(self) -> np.ndarray:
        return self.values.read(0, self.model.floats)

    def weights_changed(self) -> None:
        self._prepared.clear()

    def forget_plans(self) -> None:
        self._plans.clear()
        self._prepared.clear()

    def weights_file(self, values: np.ndarray, seen: int, layers: int | None = None) -> Iterator[bytes | memoryview]:
        parameters = (parameter for layer in self.model.layers[:layers] for parameter in layer.parameters)
        return weights_chunks(seen, (parameter.in_file_order(values) for parameter in parameters))

    def save(self, path: Path) -> None:
        storage.write_atomically(path, self.weights_file(self.read_values(), self.seen))

    def start(self, executable: Executable, model: Model, arrays: Mapping[str, Memory]) -> None:
        executable.allocate({"values": self.values, **arrays})
        for tensor, make in model.graph.constants.items():
            executable.write(tensor, np.asarray(make(), np.float32))

    def infer(self, images: np.ndarray, layers: Sequence[int], activated: bool = False) -> list[np.ndarray]:
        """NHWC floats in, and the NHWC output of each of the layers out.

        A head's is its raw input or, if `activated`, what its `activate_in_plan` makes of that.
        """
        starts = range(0, len(images), self.batch_size)
        waits = [self.begin(images[first : first + self.batch_size], layers, activated) for first in starts]
        parts = [wait() for wait in waits]
        return parts[0] if len(parts) == 1 else [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def begin(
        self, batch: np.ndarray, layers: Sequence[int], activated: bool = False, thresh: float | None = None
    ) -> Callable[[], Outputs]:
        """Starts one pass as `infer` would, and returns the function that waits for it.

        A GPU uploads it while the pass before runs. With `thresh`, its heads may give only Slots that could pass that.
        """

        def fed_plan() -> InferencePlan:
            sifted = self.backend.apart and thresh is not None
            plan = self._plan(Mode(*batch.shape[:3]), Wanted(tuple(layers), activated, sifted))
            plan.executable.send(plan.model.input, batch, overlap=self._running is not None)
            return plan

        if not self.backend.apart:
            outputs = holding(self._lock, lambda: fed_plan().launch(0.0)())
            return lambda: outputs

        def launch() -> tuple[Callable[[], Outputs], bool]:
            plan = fed_plan()
            self._collect()
            self._running = fetch = functools.cache(plan.launch(thresh or 0.0))
            return fetch, self.wider is not None

        fetch, narrow = holding(self._lock, launch)

        def is_sound() -> bool:
            if self._running is fetch:
                self._collect()
            if not narrow or all_finite(fetch()):
                return True
            self._widen()
            return False

        return lambda: fetch() if holding(self._lock, is_sound) else self.begin(batch, layers, activated, thresh)()

    def _collect(self) -> None:
        running, self._running = self._running, None
        if running:
            running()

    def _widen(self) -> None:
        if self.wider:
            remark(f"The network's values overflow {self.backend.precision}, so it goes on in fp32.")
            values, self.backend, self.wider = self.read_values(), self.wider(), None
            self.load_values(values, self.seen)

    def _plan(self, mode: Mode, wanted: Wanted) -> InferencePlan:
        if not (plan := self._plans.pop((mode, wanted), None)):
            while len(self._plans) >= PLANS_KEPT:
                self._prepared.discard(self._plans.pop(next(iter(self._plans))).executable)
            plan = InferencePlan(self.backend, self.model.for_mode(mode), wanted)
            self.require_memory(self.model.floats + plan.executable.floats)
            self.start(plan.executable, plan.model, {})
        self._plans[mode, wanted] = plan  # the most recently used comes last
        if plan.executable not in self._prepared:
            plan.executable.prepare()
            self._prepared.add(plan.executable)
        return plan
