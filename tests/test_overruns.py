"""No kernel writes outside its tensors, reads far past them, or depends on what lies around them."""

import re

import numpy as np
import pytest
from guards import bytes_before_a_fault, guarded
from helpers import quickly, short_id
from test_convolution import LARGE, worst_error
from test_layers import CASES, NEEDS_EVEN_SIDES, check_against_reference, random_layers

from darknet_py.engine.exercises import small_network
from darknet_py.tasks.resizing import stretch


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_convolutions(backend, monkeypatch, case):
    with guarded(monkeypatch):
        assert worst_error(backend, case) < 3e-5


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("layers", CASES, ids=short_id)
def test_layers(backend, monkeypatch, layers, channels):
    sides = (6, 10) if any(word in layers for word in NEEDS_EVEN_SIDES) else (9, 7)
    with guarded(monkeypatch):
        check_against_reference(backend, layers, channels, 5, *sides)


@pytest.mark.parametrize("layers", [case for case in CASES if re.search(r"avgpool|sam]|scale_ch", case)], ids=short_id)
def test_sums_and_products_of_many_channels(cpu, monkeypatch, layers):
    with guarded(monkeypatch):
        check_against_reference(cpu, layers, 150, 2, 6, 4)


@pytest.mark.parametrize("seed", quickly(2, range(20, 26)))
def test_random_networks(backend, monkeypatch, seed):
    with guarded(monkeypatch):
        check_against_reference(backend, *random_layers(seed), seed=seed)


def test_a_step_from_bytes_with_dropout_and_an_update(backend, monkeypatch):
    plain = small_network(backend)
    with guarded(monkeypatch):
        for name, found in small_network(backend).items():
            assert np.isfinite(found).all() and np.array_equal(found, plain[name]), name


@pytest.mark.parametrize("channels", [1, 2, 3, 6])
@pytest.mark.parametrize("sides", [(1, 1), (5, 1), (1, 7), (2, 2), (23, 17)], ids=str)
def test_resizing_reads_nothing_past_the_image(sides, channels):
    image = bytes_before_a_fault(np.random.default_rng(0).integers(256, size=(*sides, channels), dtype=np.uint8))
    rows, columns = (np.linspace(0, side - 1, new) for side, new in zip(sides, (9, 12), strict=True))
    expected = np.apply_along_axis(lambda line: np.interp(rows, range(len(line)), line), 0, image / 255)
    expected = np.apply_along_axis(lambda line: np.interp(columns, range(len(line)), line), 1, expected)
    assert np.abs(stretch(image, 12, 9) - expected).max() < 3e-7
    assert np.array_equal(stretch(image, *sides[::-1]), image / np.float32(255))
