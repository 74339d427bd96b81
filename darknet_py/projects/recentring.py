"""Lets pretrained batch norm start training as the function that it was.

Training normalises by each batch's statistics, and those of new pictures are far from the rolling ones. So the rolling
ones become the new data's, and the scales and biases take up the difference.
"""

from collections.abc import Iterable

import numpy as np

from darknet_py.engine.core import Engine
from darknet_py.formulas.updates import inverse_deviation
from darknet_py.layers.layer import Mode
from darknet_py.plan.executable import Executable
from darknet_py.plan.fusion import prune
from darknet_py.plan.primitives import Activate
from darknet_py.plan.tensor import Tensor


def recentre(engine: Engine, batches: Iterable[np.ndarray], mode: Mode) -> None:
    """The batches are NHWC floats of the mode's shape."""
    model = engine.model.for_mode(mode)
    graph, norms = model.graph, [(op.x, op.norm) for op in model.graph.ops if isinstance(op, Activate) and op.norm]
    moments = [
        [graph.total(rows, (0,), other, x.channels / x.size) for other in (None, rows)]
        for x, _ in norms
        for rows in [x.reshape(-1, x.channels)]
    ]
    kept = [tensor for pair in moments for tensor in pair]
    executable = Executable(engine.backend, prune([graph.ops], kept), [model.input, *kept, *graph.constants])
    engine.start(executable, model, {})
    executable.prepare()
    found = []
    for batch in batches:
        executable.send(model.input, batch)
        executable.stages[0]()
        found.append([np.concatenate([executable.read(tensor) for tensor in pair]) for pair in moments])
    values = engine.read_values()

    def array(tensor: Tensor) -> np.ndarray:
        return values[tensor.buffer.start :][: tensor.size]

    for (_, norm), own in zip(norms, zip(*found, strict=True), strict=True):
        gamma, beta, mean, variance = map(array, (norm.gamma, norm.beta, norm.rolling_mean, norm.rolling_variance))
        new_mean, squares = np.array(own, np.float64).mean(0)
        new_variance, scale = (squares - new_mean**2).clip(0), gamma * inverse_deviation(variance)
        beta += scale * (new_mean - mean)
        gamma[:], mean[:], variance[:] = scale / inverse_deviation(new_variance), new_mean, new_variance
    engine.load_values(values, seen=0)
