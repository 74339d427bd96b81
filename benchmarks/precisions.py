"""Trains on the embedded sample in each precision, and fails if bf16 or fp16 falls short of fp32's accuracy."""

import json
import logging
import statistics
import tempfile
from pathlib import Path

import click

import darknet_py
from darknet_py.plan.backend import PRECISIONS

SHORTFALL = 0.015  # of top-1 accuracy. Seeds differ by about as much


def accuracy(cfg: Path, precision: str, seed: int, iterations: int) -> float:
    with tempfile.TemporaryDirectory() as backup:
        overrides = {"batch": 32, "max_batches": iterations, "burn_in": iterations // 10}
        darknet_py.train(
            cfg,
            backup=backup,
            device="cuda",
            precision=precision,
            overrides=overrides,
            seed=seed,
            validate=True,
        )
        (log,) = Path(backup).rglob("*_log.jsonl")
        return float(json.loads(log.read_text().splitlines()[-1])["top1"])


@click.command(help=__doc__)
@click.option("--iterations", default=1000)
@click.option("--seeds", default=3)
@click.option("--cfg", type=Path, default="cfg/fashion.cfg")
def main(iterations: int, seeds: int, cfg: Path) -> None:
    logging.disable()
    means = {}
    for precision in PRECISIONS:
        scores = [accuracy(cfg, precision, seed, iterations) for seed in range(1, seeds + 1)]
        means[precision] = statistics.mean(scores)
        click.echo(f"{precision}  top-1 {means[precision]:.1%}  ({', '.join(f'{score:.1%}' for score in scores)})")
    if short := [name for name, mean in means.items() if mean < means["fp32"] - SHORTFALL]:
        raise click.ClickException(f"{' and '.join(short)} fell more than {SHORTFALL:.1%} short of fp32.")


if __name__ == "__main__":
    main()
