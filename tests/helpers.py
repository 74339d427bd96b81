"""Building small networks from one-line cfgs."""

import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from darknet_py import Network
from darknet_py.cli.main import main
from darknet_py.engine.core import Engine
from darknet_py.formats.cfg import read_cfg
from darknet_py.layers.model import Model
from darknet_py.tasks.table import task_for

ROOT = Path(__file__).parent.parent
RECORDED = ROOT / "tests" / "recorded"


def write_cfg(path, text):
    path.write_text("\n".join(text.split()) + "\n")
    return path


def engine_from_file(backend, cfg, weights=None, **overrides):
    engine = Engine(Model(read_cfg(cfg, overrides)), backend)
    engine.load(weights)
    return engine


def engine_from_text(backend, text, **overrides):
    with tempfile.TemporaryDirectory() as folder:
        return engine_from_file(backend, write_cfg(Path(folder, "net.cfg"), text), **overrides)


def network_of(engine):
    return Network(task_for(engine))


def randomise(engine, seed=0):
    """Moves biases, scales and statistics off their neutral starting values."""
    values, random = engine.read_values(), np.random.default_rng(seed)
    for parameter in engine.model.parameters:
        if parameter.role != "weights":
            values[parameter.span] += random.uniform(-0.3, 0.3, parameter.tensor.size)
    engine.values.write(0, values)
    engine.weights_changed()
    return engine


def arrays_of(engine, values=None):
    """For each layer, its arrays as a .weights file holds them, in float64."""
    values = engine.read_values() if values is None else values
    return [[p.in_file_order(values).astype(np.float64) for p in layer.parameters] for layer in engine.model.layers]


def run_cli(*words, status=0, stdin=None):
    """In this process. Any exception that would be a traceback fails the test."""
    result = CliRunner().invoke(main, list(map(str, words)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def nhwc(x):
    return np.ascontiguousarray(np.transpose(x, (0, 2, 3, 1)), np.float32)


def assert_close(found, expected, tolerance=1e-4, what=""):
    """Within `tolerance` of the largest expected value."""
    expected = np.asarray(expected)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max() + 1e-12, err_msg=what)


def scored(score):
    """Stands in for a validation's result."""
    return SimpleNamespace(score=score, log_figures=dict, training_line=str)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_video(name, frames):
    """From BGR frames."""
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"mp4v"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()


def short_id(cfg):
    """Its sections, for -k. pytest would only number a long text."""
    return "-".join(re.findall(r"\[(\w+)\]", cfg))


def quickly(count, cases):
    """Parameters of which `make test` runs the first `count`, and `make test-thorough` the rest."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=[pytest.mark.thorough] * (index >= count)) for index, row in enumerate(rows)]
