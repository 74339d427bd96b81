"""[convolutional], [dilated_convolutional] and [deconvolutional]."""

import math

from darknet_py.layers import convolution_options as options
from darknet_py.layers.activation import CHANNEL_NORMALIZERS, activate, declare_norm, read_activation
from darknet_py.layers.pooling import blur, read_strides
from darknet_py.layers.site import Site, uniform
from darknet_py.plan.primitives import ConvolveBackwardData, Window
from darknet_py.plan.tensor import Tensor

LARGEST_WINDOW = 1024
TO_BACKEND_ORDER = (2, 3, 1, 0)  # from [filter][channel][ky][kx]


def _read_padding(site: Site, size: int) -> int:
    padding = site.section.integer("padding", 0, high=LARGEST_WINDOW)
    return size // 2 if site.section.flag("pad") else padding


def convolutional(site: Site) -> Tensor:
    section = site.section
    size = section.integer("size", 1, 1, LARGEST_WINDOW)
    padding = _read_padding(site, size)
    dilation = section.integer("dilation", 1, 1, LARGEST_WINDOW)
    if size == 1:
        dilation = 1
    if dilation > 1 and 2 * padding != size - 1:
        raise section.fault("dilation", "needs an odd size and pad=1. [dilated_convolutional] takes any padding.")
    return _convolve(site, size, padding * dilation, dilation)


def dilated_convolutional(site: Site) -> Tensor:
    """In the fork that it comes from, `pad` counts pixels and the window starts dilate_rate - 1 pixels in."""
    section = site.section
    size, dilation = (section.integer(key, 1, 1, LARGEST_WINDOW) for key in ("size", "dilate_rate"))
    if "dilation" in section:
        raise section.fault("dilation", "this section calls it dilate_rate.")
    from_pad = section.integer("pad", 0, high=LARGEST_WINDOW) - (dilation - 1)
    return _convolve(site, size, section.integer("padding", from_pad, high=LARGEST_WINDOW), dilation)


def _convolve(site: Site, size: int, padding: int, dilation: int) -> Tensor:
    section, graph, x = site.section, site.graph, site.x
    section.refuse("cbn", "sway", "rotate", "stretch", "stretch_sway", "dot")
    section.ignore("stream", "wait_stream", "bin_output", "angle", "reverse", "grad_centr")
    filters = section.integer("filters", 1, low=1)
    name = read_activation(site, "logistic")
    xnor = section.flag("xnor")
    groups = section.integer("groups", 1, low=1)
    strides = read_strides(site)
    antialiasing = section.integer("antialiasing", 0)
    if xnor:
        groups = 1
    if x.channels % groups or filters % groups:
        raise section.fault("groups", f"must divide both the {x.channels} input channels and the {filters} filters.")
    bias, *norm, weights = _arrays(site, filters, x.channels // groups, size, name)

    window = Window(size, size, *((1, 1) if antialiasing else strides), padding, padding, dilation)
    reach = dilation * (size - 1) + 1
    height, width = ((x.shape[1 + i] + 2 * padding - reach) // window[2 + i] + 1 for i in range(2))
    site.require_size(height, width)
    site.layer.operations = 2 * weights.size * height * width
    site.layer.summary = f"{filters:5d}{f'/{groups}' if groups > 1 else '':<5} {size:2d} x{size:2d}/{strides[1]:2d}"
    site.layer.summary += f"({dilation})" if dilation > 1 else ""

    repair = site.settings.try_fix_nan and site.mode.training
    if repair:
        x = options.with_finite_delta(graph, x)
    if section.flag("binary") or xnor:
        weights = options.binary_weights(graph, weights)
    if xnor:
        x, window = options.binary_input(site, x, window)
    y = activate(site, graph.convolve(x, weights, window, height, width), name, bias, norm)
    if repair:
        y = options.repaired_output(site, y)
    if section.integer("assisted_excitation", 0) and site.mode.training:
        y = options.excited(site, y)
    if antialiasing:
        y = blur(site, y, strides)
    return options.with_coordinates(site, y) if section.flag("coordconv") else y


def _arrays(site: Site, filters: int, channels: int, size: int, activation: str) -> list[Tensor]:
    """Bias, batch norm's three if any, and weights: this layer's own, or those of `share_index`."""
    section, normalized = site.section, site.section.flag("batch_normalize")
    if "share_index" in section:
        arrays = [parameter.tensor for parameter in site.earlier("share_index")[0].parameters]
        if [array.shape for array in arrays] != [(filters,)] * (1 + 3 * normalized) + [(size, size, channels, filters)]:
            raise section.fault("share_index", "must name a convolution with the same shape of weights and batch norm.")
        return arrays
    arrays = [site.parameter("bias", 0.0, filters), *declare_norm(site, filters, normalized)]
    initial = 1.0 if activation in CHANNEL_NORMALIZERS else uniform(math.sqrt(2 / (size * size * channels)))
    if section.flag("flipped"):
        return [*arrays, site.parameter("weights", initial, channels, size, size, filters, axes=(1, 2, 0, 3))]
    return [*arrays, site.parameter("weights", initial, filters, channels, size, size, axes=TO_BACKEND_ORDER)]


def deconvolutional(site: Site) -> Tensor:
    section, x = site.section, site.x
    filters, name = section.integer("filters", 1, low=1), read_activation(site, "logistic")
    size, stride = (section.integer(key, 1, 1, LARGEST_WINDOW) for key in ("size", "stride"))
    padding = _read_padding(site, size)
    bias = site.parameter("bias", 0.0, filters)
    norm = declare_norm(site, filters, section.flag("batch_normalize"))
    initial = uniform(math.sqrt(2 / (max(1, size / stride) ** 2 * x.channels)))  # by the taps that reach an output
    weights = site.parameter("weights", initial, x.channels, filters, size, size, axes=TO_BACKEND_ORDER)
    height, width = ((side - 1) * stride + size - 2 * padding for side in x.shape[1:3])
    site.require_size(height, width)
    site.layer.operations = 2 * weights.size * x.shape[1] * x.shape[2]
    site.layer.summary = f"{filters:5d}      {size:2d} x{size:2d}/{stride:2d}"
    sums = Tensor.new(x.shape[0], height, width, filters)
    site.graph.emit(ConvolveBackwardData(x, weights, sums, Window(size, size, stride, stride, padding, padding)))
    return activate(site, sums, name, bias, norm)
