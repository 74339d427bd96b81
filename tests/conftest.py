import os
from pathlib import Path

import pytest
from emulation import EmulatedDevice
from hypothesis import settings

from darknet_py.backends.cuda.backend import CudaBackend
from darknet_py.devices import open_backend

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=int(os.environ.get("FUZZ_EXAMPLES", "1")))
settings.load_profile("fuzz" if "FUZZ_EXAMPLES" in os.environ else "seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA cases on a real GPU instead of in emulation")


@pytest.fixture(scope="session")
def cpu():
    return open_backend("cpu")


@pytest.fixture(scope="session")
def cuda(request):
    return open_backend("cuda") if request.config.getoption("--gpu") else CudaBackend(EmulatedDevice())


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared():
    """The folder of published models and data sets that the project may not hold."""
    if not os.environ.get("DARKNET_PY_SHARED"):
        pytest.skip("needs published models and data: set DARKNET_PY_SHARED")
    return Path(os.environ["DARKNET_PY_SHARED"]).resolve()
