"""No kernel writes outside its tensors, reads far past them, or depends on what lies around them."""

import numpy as np
import pytest
from guards import guarded
from helpers import quickly, short_id
from test_convolution import LARGE, worst_error
from test_layers import CASES, NEEDS_EVEN_SIDES, check_against_reference, random_layers

from darknet_py.engine.exercises import small_network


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


@pytest.mark.parametrize("seed", quickly(2, range(20, 26)))
def test_random_networks(backend, monkeypatch, seed):
    with guarded(monkeypatch):
        check_against_reference(backend, *random_layers(seed), seed=seed)


def test_a_step_from_bytes_with_dropout_and_an_update(backend, monkeypatch):
    plain = small_network(backend)
    with guarded(monkeypatch):
        for name, found in small_network(backend).items():
            assert np.isfinite(found).all() and np.array_equal(found, plain[name]), name
