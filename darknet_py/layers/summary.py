"""Darknet's table of layers."""

from darknet_py.layers.model import Model
from darknet_py.plan.tensor import Tensor

_SHORT_NAMES = {
    "convolutional": "conv",
    "dilated_convolutional": "diconv",
    "deconvolutional": "deconv",
    "maxpool": "max",
}


def layer_table(model: Model) -> str:
    def shape(tensor: Tensor) -> str:
        return f"{tensor.shape[2]:4d} x{tensor.shape[1]:4d} x{tensor.channels:4d}"

    lines = ["   layer   filters  size/strd(dil)      input                output"]
    for layer in model.layers:
        title = f"{_SHORT_NAMES.get(layer.kind, layer.kind):<6} {layer.summary}"
        cost = f" {layer.operations * 1e-9:5.3f} BF" if layer.operations else ""
        lines.append(
            f"{layer.index:4d} {title:<30}{'' if layer.kind == 'route' else shape(layer.x):16} ->{shape(layer.y)}{cost}"
        )
    return "\n".join([*lines, f"Total BFLOPS {sum(layer.operations for layer in model.layers) * 1e-9:5.3f} "])
