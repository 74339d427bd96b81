"""The CPU's passes over a few images at a time, against the float64 reference."""

import copy

import numpy as np
import pytest
import reference
from guards import guarded
from helpers import arrays_of, assert_close, engine_from_text, nhwc, quickly, randomise, short_id
from test_layers import CASES, check_against_reference, random_layers

from darknet_py.backends.cpu import slicing
from darknet_py.engine.exercises import small_network
from darknet_py.engine.learner import Learner, training_bytes
from darknet_py.plan import primitives as p
from darknet_py.plan.tensor import Tensor


@pytest.fixture
def counts(monkeypatch):
    """Slices anything that can be, and lists into how many."""
    found, lower = [], slicing.lower
    monkeypatch.setattr(slicing, "FEWEST_PIXELS", 0.01)
    monkeypatch.setattr(slicing, "FEWEST_FLOATS", 0.01)
    monkeypatch.setattr(slicing, "lower", lambda op, *rest: found.append(op.slices) or lower(op, *rest))
    return found


@pytest.mark.parametrize("layers", CASES, ids=short_id)
def test_every_layer(cpu, monkeypatch, counts, layers):
    with guarded(monkeypatch):
        check_against_reference(cpu, layers, 3, 4, 6, 10)
    assert 4 in counts


def leaky_block(filters, size, more=""):
    return f"[convolutional] filters={filters} size={size} pad=1 batch_normalize=1 activation=leaky {more} "


BLOCKS = leaky_block(24, 1) + leaky_block(24, 3, "groups=24") + leaky_block(8, 1) + "[shortcut] from=-4 "
BLOCKS += leaky_block(16, 3) + "[maxpool] size=2 stride=2 " + leaky_block(16, 3, "stride=2")


@pytest.mark.parametrize(("images", "slices"), [(1, 6), (2, 3), (2.5, 2)])
def test_slices_of_several_images(cpu, monkeypatch, counts, images, slices):
    monkeypatch.setattr(slicing, "FEWEST_PIXELS", images * 12 * 14 / slicing.thread_count())
    check_against_reference(cpu, BLOCKS, 8, 6, 12, 14)
    assert slices in counts


@pytest.mark.parametrize("seed", quickly(4, range(40, 70)))
def test_random_networks(cpu, counts, seed):
    check_against_reference(cpu, *random_layers(seed), seed=seed)
    assert counts


def test_rolling_statistics_are_those_of_the_whole_batch(cpu, counts):
    text = f"[net] batch=4 height=9 width=7 channels=2 learning_rate=0 {leaky_block(5, 3)} [cost]"
    engine = randomise(engine_from_text(cpu, text))
    before = copy.deepcopy(arrays_of(engine))
    x = np.random.default_rng(0).standard_normal((4, 2, 9, 7), np.float32) + np.arange(4).reshape(4, 1, 1, 1)
    Learner(engine).step(nhwc(x.astype(np.float32)), np.zeros((4, 5 * 9 * 7), np.float32))
    plain = "[net] [convolutional] filters=5 size=3 pad=1 activation=linear"
    sums = reference.forward(plain, [[np.zeros(5), before[0][-1]]], x, training=False)
    for index, of_batch in ((2, sums.mean((0, 2, 3))), (3, sums.var((0, 2, 3), ddof=1))):
        assert_close(arrays_of(engine)[0][index], 0.9 * before[0][index] + 0.1 * of_batch)
    assert counts


def test_a_step_from_bytes_with_dropout_and_an_update(cpu, request):
    whole = small_network(cpu)
    counts = request.getfixturevalue("counts")
    for name, found in small_network(cpu).items():
        assert_close(found, whole[name], what=name)
    assert counts


def test_a_result_that_is_read_as_a_whole_is_finished_first(counts):
    x, made, y = Tensor.new(2, 8, 8, 2), Tensor.new(2, 2, 2, 2), Tensor.new(2, 4, 4, 2)
    ops = [p.Activate(Tensor.new(2, 2, 2, 2), made, "leaky"), p.Convolve(x, made, y, p.Window(2, 2, 2, 2))]
    assert slicing.with_slices([ops], [y]) == [ops]


def test_an_image_costs_little_more_memory_than_its_convolutions_sums(cpu, monkeypatch):
    monkeypatch.setattr(slicing, "thread_count", lambda: 2)
    engine = engine_from_text(cpu, f"[net] height=128 width=128 channels=3 {leaky_block(32, 3) * 12} [avgpool] [cost]")
    more = training_bytes(engine, 32, 128, 128) - training_bytes(engine, 16, 128, 128)
    assert more < 16 * (12 + 3) * 128 * 128 * 32 * 4  # keeping each activation too would take 24 maps
