"""How training and inference on a CPU speed up from one thread to all of them."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import bench
import click
import contenders

from darknet_py import set_threads
from darknet_py.support.threads import usable_cores


def on_threads(
    count: int, make: Callable[[contenders.Work], contenders.Step], work: contenders.Work
) -> contenders.Step:
    set_threads(count)
    return make(work)


@click.command(help=__doc__)
@click.argument("cfg", type=Path, default=bench.JNET)
def main(cfg: Path) -> None:
    counts = sorted({usable_cores(), *(1 << power for power in range(usable_cores().bit_length()))})
    with tempfile.TemporaryDirectory() as name:
        bench.write_photos(folder := Path(name))
        for title, make, batch in (("train", contenders.train_ours, 16), ("infer", contenders.infer_ours, 1)):
            makers = {str(count): functools.partial(on_threads, count, make) for count in counts}
            results = bench.race(makers, contenders.Work(cfg, batch, "cpu", folder), 2)
            cells = (
                f"{n}: {1e3 * r.seconds:.1f} ms, {results['1'].seconds / r.seconds:.1f}x" for n, r in results.items()
            )
            click.echo(f"{title} {cfg.stem}, batch {batch}, by threads | {' | '.join(cells)}")


if __name__ == "__main__":
    main()
