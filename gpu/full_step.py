"""One training step at full size with every fast path, against the plain kernels in the same precision."""

from pathlib import Path

import click
import numpy as np

from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.engine.core import Engine
from darknet_py.engine.devices import open_backend
from darknet_py.engine.learner import Learner
from darknet_py.formats.cfg import read_cfg
from darknet_py.layers.model import Model
from darknet_py.plan.backend import Backend


def step(backend: Backend, cfg: Path, batch: int) -> tuple[float, list[np.ndarray]]:
    """The loss, and the gradient of each array of weights."""
    model = Model(read_cfg(cfg, {"batch": batch, "subdivisions": 1, "learning_rate": 0, "decay": 0, "momentum": 1}))
    (engine := Engine(model, backend)).load(None)
    s, random = model.settings, np.random.default_rng(0)
    images = random.integers(256, size=(batch, s.height, s.width, s.channels), dtype=np.uint8)
    boxes = random.uniform((0, 0.2, 0.2, 0.05, 0.05), (model.classes, 0.8, 0.8, 0.4, 0.4), (batch, 7, 5))
    labels = np.eye(model.classes, dtype=np.float32)[np.arange(batch) % model.classes]
    loss = (learner := Learner(engine)).step(images, boxes if model.heads else labels).loss
    gradient = learner.state["pending"].read(0, model.floats) / learner.scale.value
    return loss, [gradient[parameter.span] for parameter in model.parameters if parameter.role == "weights"]


@click.command(help=__doc__)
@click.argument("cfg", type=Path)
@click.option("--batch", default=64)
def main(cfg: Path, batch: int) -> None:
    """A deep network on noise magnifies rounding, so the yardstick is how far the plain kernels are from float32."""
    fast, exact = open_backend("cuda", "auto", 0, True), open_backend("cuda", "fp32")
    assert isinstance(fast, CudaBackend) and isinstance(exact, CudaBackend)
    backends = {
        "plain fp32": CudaBackend(exact.device, frozenset()),
        "fast fp32": exact,
        "plain": CudaBackend(fast.device, frozenset()),
        "fast": fast,
    }
    (loss, expected), *others = (step(backend, cfg, batch) for backend in backends.values())
    click.echo(
        f"{cfg.stem}, batch {batch}, on {fast.name} in {fast.precision} with {', '.join(sorted(fast.fast_paths))}"
    )
    errors = {}
    for name, (own_loss, found) in zip(list(backends)[1:], others, strict=True):
        gradients = (np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True))
        errors[name] = np.array([abs(own_loss / loss - 1), *gradients])
        click.echo(f"{name:<10} loss off by {errors[name][0]:.1e}, the worst gradient by {errors[name][1:].max():.1e}")
    if not ((errors["fast fp32"] < 0.02).all() and (errors["fast"] < 1.5 * errors["plain"] + 0.02).all()):
        raise click.ClickException("The fast paths are further from float32 than rounding explains.")


if __name__ == "__main__":
    main()
