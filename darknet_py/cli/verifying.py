"""The verify-dilated command."""

from pathlib import Path

import click

from darknet_py import verification
from darknet_py.cli.options import Setup
from darknet_py.devices import open_backend
from darknet_py.errors import DarknetError


def verify_dilated(setup: Setup, dumps: Path | None, only: str | None, geometry: dict[str, int]) -> None:
    if dumps and setup.precision != "fp32":
        raise DarknetError(f"Rounding to {setup.precision} would hide a real difference from the dumps. Use fp32.")
    backends = dict.fromkeys(
        [*[open_backend("cpu")] * (setup.device == "auto"), open_backend(setup.device, setup.precision)]
    )
    cases = [verification.Case(**geometry)] if dumps else list(verification.standard_cases())
    passes = tuple(
        n for n in ("forward", "backprop") if dumps and (n == only or (not only and any(dumps.glob(f"caffe_{n}_*"))))
    )
    if dumps and not passes:
        raise DarknetError(f"{dumps}: holds no caffe_forward_*.txt or caffe_backprop_*.txt files.")
    misses = 0
    for backend in backends:
        click.echo(f"{backend.name:<{len(str(cases[0]))}}" + "".join(f"{name:>17}" for name in verification.RESULTS))
        for case in cases:
            if dumps:
                errors = verification.errors_against_dumps(backend, case, dumps, passes)
            else:
                errors = verification.errors_against_reference(backend, case)
            passed = all(error is None or error <= verification.TOLERANCE for error in errors)
            misses += not passed
            cells = "".join(f"{'-' if error is None else f'{error:.1e}':>17}" for error in errors)
            click.echo(f"{case}{cells}  {'ok' if passed else 'MISS'}")
    measure = f"{verification.TOLERANCE:g} of the largest expected value"
    if misses:
        raise DarknetError(f"{misses} of {len(cases) * len(backends)} cases are off by more than {measure}.")
    click.echo(f"All {len(cases) * len(backends)} cases are within {measure}.")
