"""Random graphs of routes, with frozen layers and stopped deltas, give the same with their copies left out."""

import random

import numpy as np
import pytest
import reference
from helpers import arrays_of, assert_close, engine_from_text, network_of, randomise

from darknet_py.engine import step_plan
from darknet_py.engine.learner import Learner
from darknet_py.plan.fusion import elide_copies, fuse
from darknet_py.plan.primitives import Contract, Convolve

OPTIONS = [""] * 12 + ["stopbackward=1", "dont_update=1", "onlyforward=1", "train_only_bn=1"]
OTHERS = ["[maxpool] size=3 stride=1", "[dropout] probability=.2", "[activation] activation=tanh", "[shortcut] from=0"]


def random_graph(chance):
    layers, channels = [], []
    for _ in range(chance.randint(4, 11)):
        kind = chance.random() if layers else 0
        if kind < 0.5:
            count, activation = chance.choice([4, 8, 16]), chance.choice(["mish", "linear", "normalize_channels"])
            groups = chance.choice([1, 2, count]) if channels[-1:] == [count] else 1
            text = f"[convolutional] filters={count} groups={groups} size={chance.choice([1, 3])} pad=1"
            text += f" batch_normalize={chance.randint(0, 1)} activation={activation}"
        elif kind < 0.85:
            sources = chance.choices(range(len(layers)), k=chance.randint(1, 3))
            groups = 1 if any(channels[source] % 2 for source in sources) else chance.randint(1, 2)
            count = sum(channels[source] for source in sources) // groups
            text = f"[route] layers={','.join(map(str, sources))} groups={groups} group_id={chance.randrange(groups)}"
        else:
            count, text = channels[-1], chance.choice(OTHERS)
        layers.append(f"{text} {chance.choice(OPTIONS)}")
        channels.append(count)
    return " ".join(layers)


@pytest.mark.parametrize("seed", range(40))
def test_eliding_copies_changes_no_gradient(backend, monkeypatch, seed):
    text = f"[net] batch=2 width=6 height=5 channels=3 momentum=1 decay=0 {random_graph(random.Random(seed))} [cost]"

    def step():
        learner, generator = Learner(randomise(engine_from_text(backend, text))), np.random.default_rng(0)
        layout = learner.engine.model
        x, target = generator.standard_normal((2, 5, 6, 3), np.float32), generator.standard_normal((2, layout.classes))
        return learner.step(x, target).loss, learner.state["pending"].read(0, layout.floats)

    loss, deltas = step()
    monkeypatch.setattr(step_plan, "elide_copies", lambda ops, _: list(ops))
    expected_loss, expected = step()
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(deltas, expected, 1e-4, text)


def test_a_chain_of_convolutions_is_written_straight_into_its_route(cpu):
    chain = "[convolutional] filters=8 size=3 pad=1 activation=leaky " * 4
    text = f"[net] width=6 height=5 channels=3 {chain} [route] layers=0,1,2,3 [convolutional] filters=8 size=1"
    model = engine_from_text(cpu, text).model
    ops = elide_copies(fuse(model.graph.ops, [model.last.y]), [model.input, model.last.y])
    assert not [op for op in ops if isinstance(op, Contract)]


def test_outputs_belong_to_the_caller(backend):
    """Also those that later layers read, that are named twice, or that are only the input."""
    text = "[net] height=9 width=7 channels=3 [activation] activation=linear "
    text += "[convolutional] filters=5 size=3 pad=1 activation=leaky "
    text += "[route] layers=-1 [convolutional] filters=4 size=1 activation=leaky [route] layers=-1,-3"
    engine = randomise(engine_from_text(backend, text))
    inputs = np.random.default_rng(0).standard_normal((3, 2, 3, 9, 7), np.float32)
    results = [network_of(engine).forward(x, range(5)) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        joined = reference.forward(text, arrays_of(engine), x, training=False)
        for layer, expected in enumerate((x, joined[:, 4:], joined[:, 4:], joined[:, :4], joined)):
            assert_close(result[layer], expected)
            result[layer][...] = np.nan


@pytest.mark.parametrize("stop", range(5))
def test_frozen_layers_run_as_in_inference_and_change_no_gradient(backend, monkeypatch, stop):
    keys = ["filters=8 size=1", "filters=24 size=1", "filters=24 size=3 groups=24", "filters=8 size=1"]
    layers = [f"[convolutional] {own} pad=1 batch_normalize=1 activation=mish" for own in keys]
    layers += ["[shortcut] from=0", "[convolutional] filters=4 size=3 batch_normalize=1 activation=tanh"]
    layers[stop] += " stopbackward=1"
    text = f"[net] batch=2 width=12 height=10 channels=3 momentum=1 decay=0 {' '.join(layers)} [cost]"

    def step():
        learner, generator = Learner(randomise(engine_from_text(backend, text))), np.random.default_rng(0)
        learner.step(generator.standard_normal((2, 10, 12, 3), np.float32), generator.standard_normal((2, 4 * 8 * 10)))
        finished = sum(isinstance(op, Convolve) and op.function == "mish" for op in learner._bound[0].forward)
        return finished, learner.state["pending"].read(0, learner.engine.model.floats)

    finished, deltas = step()
    monkeypatch.setattr(step_plan, "fuse", lambda ops, *_: list(ops))
    assert finished == stop
    assert_close(deltas, step()[1], 1e-4)
