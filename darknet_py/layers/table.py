"""Which function builds which section."""

from collections.abc import Callable

from darknet_py.formats.cfg import Section
from darknet_py.layers import (
    activation,
    connected,
    convolution,
    dropout,
    flow,
    heads,
    joining,
    losses,
    pooling,
    reshaping,
)
from darknet_py.layers.builder import LayerBuilder
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import suggestion

LAYERS: dict[str, Callable[[LayerBuilder], Tensor]] = {
    "convolutional": convolution.convolutional,
    "dilated_convolutional": convolution.dilated_convolutional,
    "deconvolutional": convolution.deconvolutional,
    "connected": connected.connected,
    "local": connected.local,
    "implicit": connected.implicit,
    "maxpool": pooling.maxpool,
    "local_avgpool": pooling.local_avgpool,
    "avgpool": pooling.avgpool,
    "median": pooling.median,
    "route": joining.route,
    "shortcut": joining.shortcut,
    "scale_channels": joining.scale_channels,
    "sam": joining.sam,
    "upsample": reshaping.upsample,
    "reorg": reshaping.reorg,
    "reorg3d": reshaping.reorg3d,
    "crop": reshaping.crop,
    "empty": reshaping.empty,
    "activation": activation.activation,
    "batchnorm": activation.batchnorm,
    "lrn": activation.lrn,
    "dropout": dropout.dropout,
    "softmax": losses.softmax,
    "cost": losses.cost,
    "flow_loss": flow.flow_loss,
    "yolo": heads.yolo,
    "Gaussian_yolo": heads.yolo,
    "region": heads.region,
    "detection": heads.detection,
}

ALIASES = {
    "conv": "convolutional",
    "diconv": "dilated_convolutional",
    "deconv": "deconvolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "local_avg": "local_avgpool",
    "soft": "softmax",
    "normalization": "lrn",
    "silence": "empty",
}
NOT_IMPLEMENTED = ("rnn", "crnn", "gru", "lstm", "conv_lstm", "history", "contrastive", "l2norm", "iseg", "logistic")


def kind_of(section: Section) -> str:
    kind = ALIASES.get(section.name, section.name)
    if kind in NOT_IMPLEMENTED:
        raise section.fault(None, "is not implemented, like all recurrent and contrastive layers. Use Darknet for it.")
    if kind not in LAYERS:
        raise section.fault(None, f"unknown section. {suggestion(kind, LAYERS)}")
    return kind
