"""The same network in PyTorch, as someone would write it there."""

import torch
from torch import nn

from darknet_py.layers.layer import Layer
from darknet_py.plan.primitives import Convolve, Pool, Primitive

ACTIVATIONS = {
    "linear": nn.Identity,
    "leaky": lambda: nn.LeakyReLU(0.1, inplace=True),
    "mish": nn.Mish,
    "swish": nn.SiLU,
    "logistic": nn.Sigmoid,
}


def _module(layer: Layer, ops: list[Primitive]) -> nn.Module:
    section = layer.section
    first = next((op for op in ops if op.layer == layer.index), None)
    if isinstance(first, Convolve):
        w, inputs, normalized = first.window, first.x.channels, section.flag("batch_normalize")
        groups, filters = inputs // first.weights.shape[2], first.y.channels
        convolution = nn.Conv2d(inputs, filters, w[:2], w[2:4], w[4:6], w.dilation, groups, bias=not normalized)
        norm = [nn.BatchNorm2d(filters)] if normalized else []
        return nn.Sequential(convolution, *norm, ACTIVATIONS[section.text("activation")]())
    if isinstance(first, Pool):
        pool = nn.MaxPool2d(first.window[:2], first.window[2:4], first.window[4:6])
        keeps_size = first.window[:4] == (2, 2, 1, 1)
        return nn.Sequential(nn.ConstantPad2d((0, 1, 0, 1), -1e30), pool) if keeps_size else pool
    if layer.kind == "upsample":
        return nn.Upsample(scale_factor=section.integer("stride", 2))
    if layer.kind == "dropout":
        return nn.Dropout(section.number("probability", 0.2))
    if layer.kind == "avgpool":
        return nn.AdaptiveAvgPool2d(1)
    assert layer.kind in ("route", "shortcut", "softmax", "cost", "yolo"), layer.kind
    return nn.Identity()


class Twin(nn.Module):
    """Returns each head's raw input, or a classifier's logits."""

    def __init__(self, layers: list[Layer], ops: list[Primitive]) -> None:
        super().__init__()
        self.layers, self.steps = layers, nn.ModuleList(_module(layer, ops) for layer in layers)
        self.sources = [
            [n + layer.index if n < 0 else n for key in ("layers", "from") for n in layer.section.integers(key)]
            for layer in layers
        ]
        self.needed_later = {source for sources in self.sources for source in sources}

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        kept, heads = {}, []
        for layer, step, sources in zip(self.layers, self.steps, self.sources, strict=True):
            if layer.kind == "route":
                groups, group = layer.section.integer("groups", 1), layer.section.integer("group_id", 0)
                parts = [kept[source].chunk(groups, 1)[group] if groups > 1 else kept[source] for source in sources]
                x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            x = x + kept[sources[0]] if layer.kind == "shortcut" else step(x)
            if layer.index in self.needed_later:
                kept[layer.index] = x
            if layer.head:
                heads.append(x)
        return heads or [x.flatten(1)]
