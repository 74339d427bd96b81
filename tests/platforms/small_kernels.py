"""Each way to convolve, at sizes that an emulator can bear. These run after the other tests of the kernels."""

import numpy as np
import pytest
from crossing import kernels
from guards import guarded
from test_convolution import worst_error
from test_int16 import errors, noise

from darknet_py.engine.devices import open_backend
from darknet_py.engine.verification import Case
from darknet_py.jit.crew import crew
from darknet_py.jit.simd import INT16_LANES

CASES = [
    Case(2, 3, 20, 31, 8, 3, 2, 1, 1, 1),  # direct, with few filters
    Case(2, 40, 21, 26, 48, 3, 1, 2, 2, 1),  # Winograd, dilated
    Case(2, 20, 24, 33, 24, 3, 2, 1, 0, 1),  # Winograd at stride 2
    Case(1, 70, 9, 9, 67, 1, 1, 1, 0, 1),
    Case(2, 19, 23, 20, 19, 5, 1, 1, 2, 19),  # depthwise
    Case(2, 16, 9, 9, 32, 3, 1, 1, 1, 8),  # narrow groups
]
ROUNDED = [Case(3, 64, 19, 21, 70, 3, 1, 1, 1, 1), Case(2, 260, 9, 9, 132, 1, 1, 1, 0, 2)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_fp32(cpu, monkeypatch, case):
    assert worst_error(cpu, case) < 3e-5
    with guarded(monkeypatch):  # which has one thread
        assert worst_error(cpu, case) < 3e-5


@pytest.mark.parametrize("case", ROUNDED, ids=str)
def test_in_int16_where_there_is_that(case):
    found = errors(open_backend("cpu", "int16"), case, noise(case))
    assert np.all((found > 2e-5) & (found < 2e-3) if INT16_LANES else found < 1e-5)


def test_every_kernel_has_been_used_and_on_two_threads():
    unused = [name.split()[1] for name, kernel in kernels().items() if not kernel._address]
    assert unused == ["round_panel"] * (not INT16_LANES) and crew()._size >= 2
