"""What follows a layer's sums: batch norm or a bias, then the activation. Also [batchnorm], [activation], [lrn]."""

from darknet_py.formulas.activations import ACTIVATIONS
from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import Window
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import DarknetError

CHANNEL_NORMALIZERS = ("normalize_channels", "normalize_channels_softmax", "normalize_channels_softmax_maxval")


def read_activation(builder: LayerBuilder, default: str) -> str:
    try:
        return builder.section.choice("activation", default, (*ACTIVATIONS, *CHANNEL_NORMALIZERS))
    except DarknetError as fault:
        builder.faults.append(fault)
        return default


def declare_norm(builder: LayerBuilder, channels: int, wanted: bool) -> list[Tensor]:
    """gamma, and the rolling mean and variance; or nothing."""
    arrays = (("gamma", 1.0), ("statistic", 0.0), ("statistic", 1.0)) if wanted else ()
    return [builder.parameter(role, initial, channels) for role, initial in arrays]


def activate(
    builder: LayerBuilder, x: Tensor, name: str, bias: Tensor | None = None, norm: list[Tensor] | None = None
) -> Tensor:
    function = "linear" if name in CHANNEL_NORMALIZERS else name
    if norm and bias:
        from_batch = builder.mode.training and builder.layer.index >= builder.mode.rolling_before
        keep = builder.settings.bn_momentum if from_batch else None
        y = builder.graph.normalize(x, function, [norm[0], bias, *norm[1:]], keep)
    else:
        y = builder.graph.activate(x, function, bias)
    return _normalize_channels(builder.graph, y, name) if name in CHANNEL_NORMALIZERS else y


def normalized(graph: Graph, amounts: Tensor) -> Tensor:
    """amounts / (1e-4 + their sum over the last axis)."""
    total = graph.add(graph.total(amounts, (len(amounts.shape) - 1,)), 1e-4)
    return graph.multiply(amounts, graph.activate(total, "reciprocal"))


def below_maximum(graph: Graph, x: Tensor) -> Tensor:
    """x - its maximum over the last axis."""
    largest = graph.pool(x.reshape(-1, 1, x.channels, 1), Window(1, x.channels), 1, 1)
    return graph.multiply(largest.reshape(*x.shape[:-1], 1), scale=-1.0, plus=x)


def logistic_factor(graph: Graph, y: Tensor) -> Tensor:
    """y (1 - y)."""
    return graph.multiply(y, y, scale=-1.0, plus=y)


def _normalize_channels(graph: Graph, x: Tensor, name: str) -> Tensor:
    """The deltas follow Darknet's GPU rules, which are not the derivatives."""
    if name == "normalize_channels":
        y = normalized(graph, graph.activate(x, "relu"))
        is_zero = graph.add(graph.activate(graph.multiply(y, scale=-1.0), "sign"), 1.0)  # 2 or 0
        return graph.redirect(y, x, graph.multiply(is_zero, scale=0.5, plus=y))
    y = normalized(graph, graph.activate(below_maximum(graph, x) if name.endswith("maxval") else x, "exponential"))
    return graph.redirect(y, x, logistic_factor(graph, y))


def activation(builder: LayerBuilder) -> Tensor:
    return activate(builder, builder.x, read_activation(builder, "linear"))


def batchnorm(builder: LayerBuilder) -> Tensor:
    beta = builder.parameter("bias", 0.0, builder.x.channels)
    return activate(builder, builder.x, "linear", beta, declare_norm(builder, builder.x.channels, True))


def lrn(builder: LayerBuilder) -> Tensor:
    """x * (kappa + alpha * the sum of squares over `size` neighbouring channels) ^ -beta."""
    section, graph, x = builder.section, builder.graph, builder.x.reshape(-1, builder.x.channels)
    size, alpha = section.integer("size", 5, 1, 1024), section.number("alpha", 1e-4)
    squares, base, count = graph.multiply(x, x), Tensor.new(*x.shape), x.channels
    graph.write(base, None, scale=section.number("kappa", 1))
    for shift in range(max(-((size - 1) // 2), 1 - count), min(size // 2 + 1, count)):
        low, high = max(0, -shift), min(count, count - shift)
        graph.write(base[:, low:high], squares[:, low + shift : high + shift], scale=alpha, add=True)
    exponent = graph.multiply(graph.activate(base, "logarithm"), scale=-section.number("beta", 0.75))
    return graph.multiply(x, graph.activate(exponent, "exponential")).reshape(*builder.x.shape)
