"""What follows a layer's sums: batch norm or a bias, then the activation. Also [batchnorm], [activation], [lrn]."""

from darknet_py.errors import DarknetError
from darknet_py.formulas.activations import ACTIVATIONS
from darknet_py.layers.site import Site
from darknet_py.plan.graph import Graph
from darknet_py.plan.primitives import Window
from darknet_py.plan.tensor import Tensor

CHANNEL_NORMALIZERS = ("normalize_channels", "normalize_channels_softmax", "normalize_channels_softmax_maxval")


def read_activation(site: Site, default: str) -> str:
    try:
        return site.section.choice("activation", default, (*ACTIVATIONS, *CHANNEL_NORMALIZERS))
    except DarknetError as fault:
        site.faults.append(fault)
        return default


def declare_norm(site: Site, channels: int, wanted: bool) -> list[Tensor]:
    """gamma, and the rolling mean and variance; or nothing."""
    arrays = (("gamma", 1.0), ("statistic", 0.0), ("statistic", 1.0)) if wanted else ()
    return [site.parameter(role, initial, channels) for role, initial in arrays]


def activate(site: Site, x: Tensor, name: str, bias: Tensor | None = None, norm: list[Tensor] | None = None) -> Tensor:
    function = "linear" if name in CHANNEL_NORMALIZERS else name
    if norm and bias:
        from_batch = site.mode.training and site.layer.index >= site.mode.rolling_before
        keep = site.settings.bn_momentum if from_batch else None
        y = site.graph.normalize(x, function, [norm[0], bias, *norm[1:]], keep)
    else:
        y = site.graph.activate(x, function, bias)
    return _normalize_channels(site.graph, y, name) if name in CHANNEL_NORMALIZERS else y


def shares(graph: Graph, amounts: Tensor) -> Tensor:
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
        y = shares(graph, graph.activate(x, "relu"))
        is_zero = graph.add(graph.activate(graph.multiply(y, scale=-1.0), "sign"), 1.0)  # 2 or 0
        return graph.redirect(y, x, graph.multiply(is_zero, scale=0.5, plus=y))
    y = shares(graph, graph.activate(below_maximum(graph, x) if name.endswith("maxval") else x, "exponential"))
    return graph.redirect(y, x, logistic_factor(graph, y))


def activation(site: Site) -> Tensor:
    return activate(site, site.x, read_activation(site, "linear"))


def batchnorm(site: Site) -> Tensor:
    beta = site.parameter("bias", 0.0, site.x.channels)
    return activate(site, site.x, "linear", beta, declare_norm(site, site.x.channels, True))


def lrn(site: Site) -> Tensor:
    """x * (kappa + alpha * the sum of squares over `size` neighbouring channels) ^ -beta."""
    section, graph, x = site.section, site.graph, site.x.reshape(-1, site.x.channels)
    size, alpha = section.integer("size", 5, 1, 1024), section.number("alpha", 1e-4)
    squares, base, count = graph.multiply(x, x), Tensor.new(*x.shape), x.channels
    graph.write(base, None, scale=section.number("kappa", 1))
    for shift in range(max(-((size - 1) // 2), 1 - count), min(size // 2 + 1, count)):
        low, high = max(0, -shift), min(count, count - shift)
        graph.write(base[:, low:high], squares[:, low + shift : high + shift], scale=alpha, add=True)
    exponent = graph.multiply(graph.activate(base, "logarithm"), scale=-section.number("beta", 0.75))
    return graph.multiply(x, graph.activate(exponent, "exponential")).reshape(*site.x.shape)
