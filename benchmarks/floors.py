"""Times each primitive of a training step alone, and lists those furthest above their floor.

The floor is the larger of a primitive's operations at --tflops and its tensors' bytes at --gbps.
On a CPU, Winograd can go below it.
"""

import time
from pathlib import Path

import click
from contenders import Work

from darknet_py.engine.scaling import LossScale
from darknet_py.engine.schedule import Freezer
from darknet_py.engine.step_plan import StepPlan, StepShape
from darknet_py.engine.updater import state_arrays
from darknet_py.plan import primitives as p
from darknet_py.plan.executable import Executable

REPEATS = 10


def operations(op: p.Primitive) -> int:
    match op:
        case (
            p.Convolve(y=y, weights=weights)
            | p.ConvolveBackwardData(dy=y, weights=weights)
            | p.ConvolveBackwardWeights(dy=y, dweights=weights)
        ):
            return 2 * weights.size * y.size // y.channels
    return 0


@click.command(help=__doc__)
@click.argument("cfg", type=click.Path(exists=True, path_type=Path))
@click.option("--batch", default=64)
@click.option("--device", default="cuda", help="A GPU computes in bf16.")
@click.option("--tflops", type=float, required=True)
@click.option("--gbps", type=float, required=True)
def main(cfg: Path, batch: int, device: str, tflops: float, gbps: float) -> None:
    engine = Work(cfg, batch, device, Path()).engine(device)
    engine.load(None)
    s, backend, freeze = engine.settings, engine.backend, Freezer(engine.model.training()).at(1)
    plan = StepPlan(engine, StepShape(batch, s.height, s.width, True, freeze, LossScale.first(engine)))
    ops = [*plan.forward, *plan.backward]
    executable = Executable(backend, [[op] for op in ops], plan.kept)
    engine.start(executable, plan.model, {name: backend.allocate(engine.model.floats) for name in state_arrays(s)})
    executable.prepare()

    rows = []
    for op, parts, stage in zip(ops, executable.primitives, executable.stages, strict=True):
        for count in (2, REPEATS):  # the first are to warm up
            began = time.perf_counter()
            for _ in range(count):
                stage()
            engine.values.read(0, 1)  # waits for the device
        took = (time.perf_counter() - began) / REPEATS
        moved = sum(t.size * t.dtype.itemsize for part in parts for t in (*part.inputs(), *part.outputs()))
        rows.append((took, max(operations(op) / tflops * 1e-12, moved / gbps * 1e-9), op))
    click.echo(
        f"{backend.name}: {1e3 * sum(r[0] for r in rows):.2f} ms, and a floor of {1e3 * sum(r[1] for r in rows):.2f}"
    )
    for took, floor, op in sorted(rows, key=lambda row: row[1] - row[0])[:25]:
        shape = "x".join(map(str, op.outputs()[0].shape))
        click.echo(
            f"layer {op.layer:3} {type(op).__name__:<24}{shape:<20}{1e3 * took:8.3f} ms, floor {1e3 * floor:8.3f}"
        )


if __name__ == "__main__":
    main()
