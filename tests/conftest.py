import contextlib
import functools
import logging
import os
import shutil
from pathlib import Path

import pytest
from emulation import emulated
from helpers import run_cli
from hypothesis import settings
from projects import make_project, train_words

from darknet_py.engine.devices import open_backend

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=int(os.environ.get("FUZZ_EXAMPLES", "1")))
settings.load_profile("fuzz" if "FUZZ_EXAMPLES" in os.environ else "seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA cases on a real GPU instead of in emulation")


@pytest.fixture(scope="session")
def cpu():
    return open_backend("cpu")


@pytest.fixture(scope="session")
def cpu16():
    return open_backend("cpu", "int16")


@pytest.fixture(scope="session")
def cuda_in(request):
    """The CUDA backend for a precision. On a GPU, no fast path may have failed its self-check."""

    def on_gpu(precision):
        backend = open_backend("cuda", precision)
        assert backend.fast_paths == backend.device.fast_paths
        return backend

    return on_gpu if request.config.getoption("--gpu") else emulated


@pytest.fixture(scope="session")
def cuda(cuda_in):
    return cuda_in("fp32")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared():
    """The folder of published models and data sets that the project may not hold."""
    if not os.environ.get("DARKNET_PY_SHARED"):
        pytest.skip("needs published models and data: set DARKNET_PY_SHARED")
    return Path(os.environ["DARKNET_PY_SHARED"]).resolve()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Copies a project whose final.weights have learned its task into the working directory."""

    @functools.cache
    def build(kind):
        with contextlib.chdir(folder := tmp_path_factory.mktemp(kind)):
            make_project(kind, 24)
            run_cli(
                *train_words(),
                "--max-batches",
                100 if kind == "classifier" else 600,
                "--seed",
                1,
                "--set",
                "policy=poly",
                "--set",
                "power=1",
            )
            Path("backup/net_final.weights").rename("final.weights")
            shutil.rmtree("backup")
        return folder

    return lambda kind: shutil.copytree(build(kind), Path.cwd(), dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def _quiet_after_commands():
    """A command run in this process leaves its handler for remarks behind."""
    yield
    logging.getLogger("darknet_py").handlers = []
