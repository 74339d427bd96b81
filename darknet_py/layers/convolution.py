"""[convolutional], [dilated_convolutional] and [deconvolutional]."""

import math

from darknet_py.layers import convolution_options as options
from darknet_py.layers.activation import CHANNEL_NORMALIZERS, activate, declare_norm, read_activation
from darknet_py.layers.builder import LayerBuilder, uniform
from darknet_py.layers.pooling import blur, read_strides
from darknet_py.plan.primitives import ConvolveBackwardData, Window
from darknet_py.plan.tensor import Tensor

LARGEST_WINDOW = 1024
TO_BACKEND_ORDER = (2, 3, 1, 0)  # from [filter][channel][ky][kx]


def _read_padding(builder: LayerBuilder, size: int) -> int:
    padding = builder.section.integer("padding", 0, high=LARGEST_WINDOW)
    return size // 2 if builder.section.flag("pad") else padding


def convolutional(builder: LayerBuilder) -> Tensor:
    section = builder.section
    size = section.integer("size", 1, 1, LARGEST_WINDOW)
    padding = _read_padding(builder, size)
    dilation = section.integer("dilation", 1, 1, LARGEST_WINDOW)
    if size == 1:
        dilation = 1
    if dilation > 1 and 2 * padding != size - 1:
        raise section.fault("dilation", "needs an odd size and pad=1. [dilated_convolutional] takes any padding.")
    return _convolve(builder, size, padding * dilation, dilation)


def dilated_convolutional(builder: LayerBuilder) -> Tensor:
    """In the fork that it comes from, `pad` counts pixels and the window starts dilate_rate - 1 pixels in."""
    section = builder.section
    size, dilation = (section.integer(key, 1, 1, LARGEST_WINDOW) for key in ("size", "dilate_rate"))
    if "dilation" in section:
        raise section.fault("dilation", "this section calls it dilate_rate.")
    from_pad = section.integer("pad", 0, high=LARGEST_WINDOW) - (dilation - 1)
    return _convolve(builder, size, section.integer("padding", from_pad, high=LARGEST_WINDOW), dilation)


def _convolve(builder: LayerBuilder, size: int, padding: int, dilation: int) -> Tensor:
    section, graph, x = builder.section, builder.graph, builder.x
    section.refuse("cbn", "sway", "rotate", "stretch", "stretch_sway", "dot")
    section.ignore("stream", "wait_stream", "bin_output", "angle", "reverse", "grad_centr")
    filters = section.integer("filters", 1, low=1)
    name = read_activation(builder, "logistic")
    xnor = section.flag("xnor")
    groups = section.integer("groups", 1, low=1)
    strides = read_strides(builder)
    antialiasing = section.integer("antialiasing", 0)
    if xnor:
        groups = 1
    if x.channels % groups or filters % groups:
        raise section.fault("groups", f"must divide both the {x.channels} input channels and the {filters} filters.")
    bias, *norm, weights = _arrays(builder, filters, x.channels // groups, size, name)

    window = Window(size, size, *((1, 1) if antialiasing else strides), padding, padding, dilation)
    reach = dilation * (size - 1) + 1
    height, width = ((x.shape[1 + i] + 2 * padding - reach) // window[2 + i] + 1 for i in range(2))
    builder.require_size(height, width)
    builder.layer.operations = 2 * weights.size * height * width
    builder.layer.summary = f"{filters:5d}{f'/{groups}' if groups > 1 else '':<5} {size:2d} x{size:2d}/{strides[1]:2d}"
    builder.layer.summary += f"({dilation})" if dilation > 1 else ""

    repair = builder.settings.try_fix_nan and builder.mode.training
    if repair:
        x = options.with_finite_delta(graph, x)
    if section.flag("binary") or xnor:
        weights = options.binary_weights(graph, weights)
    if xnor:
        x, window = options.binary_input(builder, x, window)
    y = activate(builder, graph.convolve(x, weights, window, height, width), name, bias, norm)
    if repair:
        y = options.repaired_output(builder, y)
    if section.integer("assisted_excitation", 0) and builder.mode.training:
        y = options.excited(builder, y)
    if antialiasing:
        y = blur(builder, y, strides)
    return options.with_coordinates(builder, y) if section.flag("coordconv") else y


def _arrays(builder: LayerBuilder, filters: int, channels: int, size: int, activation: str) -> list[Tensor]:
    """Bias, batch norm's three if any, and weights: this layer's own, or those of `share_index`."""
    section, normalized = builder.section, builder.section.flag("batch_normalize")
    if "share_index" in section:
        arrays = [parameter.tensor for parameter in builder.earlier("share_index")[0].parameters]
        if [array.shape for array in arrays] != [(filters,)] * (1 + 3 * normalized) + [(size, size, channels, filters)]:
            raise section.fault("share_index", "must name a convolution with the same shape of weights and batch norm.")
        return arrays
    arrays = [builder.parameter("bias", 0.0, filters), *declare_norm(builder, filters, normalized)]
    initial = 1.0 if activation in CHANNEL_NORMALIZERS else uniform(math.sqrt(2 / (size * size * channels)))
    if section.flag("flipped"):
        return [*arrays, builder.parameter("weights", initial, channels, size, size, filters, axes=(1, 2, 0, 3))]
    return [*arrays, builder.parameter("weights", initial, filters, channels, size, size, axes=TO_BACKEND_ORDER)]


def deconvolutional(builder: LayerBuilder) -> Tensor:
    section, x = builder.section, builder.x
    filters, name = section.integer("filters", 1, low=1), read_activation(builder, "logistic")
    size, stride = (section.integer(key, 1, 1, LARGEST_WINDOW) for key in ("size", "stride"))
    padding = _read_padding(builder, size)
    bias = builder.parameter("bias", 0.0, filters)
    norm = declare_norm(builder, filters, section.flag("batch_normalize"))
    initial = uniform(math.sqrt(2 / (max(1, size / stride) ** 2 * x.channels)))  # by the taps that reach an output
    weights = builder.parameter("weights", initial, x.channels, filters, size, size, axes=TO_BACKEND_ORDER)
    height, width = ((side - 1) * stride + size - 2 * padding for side in x.shape[1:3])
    builder.require_size(height, width)
    builder.layer.operations = 2 * weights.size * x.shape[1] * x.shape[2]
    builder.layer.summary = f"{filters:5d}      {size:2d} x{size:2d}/{stride:2d}"
    sums = Tensor.new(x.shape[0], height, width, filters)
    builder.graph.emit(ConvolveBackwardData(x, weights, sums, Window(size, size, stride, stride, padding, padding)))
    return activate(builder, sums, name, bias, norm)
