"""Which values of a .weights file belong to which parameter, and whether the file fits the cfg at all."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from darknet_py.formats.weights import WeightsFile
from darknet_py.layers.layer import Layer, Parameter
from darknet_py.support.errors import DarknetError


def layers_covered(file: WeightsFile, cfg: Path, layers: Sequence[Layer], needed: int) -> int:
    """The file must end where a layer does, and cover the first `needed` layers."""
    file = _with_true_header(file, layers)
    count, odd_bytes = divmod(file.size - file.header_size, 4)
    ends = _ends(layers, with_moments=False)
    moments = _has_moments(file, layers)
    covered = len(layers) if moments else sum(end <= count for end in ends)
    on_boundary = not odd_bytes and (moments or (count in ends and (count > 0 or ends[-1] == 0)))
    if not on_boundary or covered < needed:
        sizes = f"{file.path} has {file.size:,} bytes, but {cfg} needs {file.header_size + 4 * ends[-1]:,}."
        if covered == len(layers):
            remedy = "They are for another network. To start training from their first N layers, cut them with "
            raise DarknetError(f"{sizes} {remedy}`darknet-py partial THEIR_CFG {file.path} OUT N`.")
        if on_boundary:
            raise DarknetError(f"{sizes} It holds only the first {covered} layers: a backbone to train from.")
        place = f"layer {covered} ({layers[covered].section.place})"
        raise DarknetError(f"{sizes} It ends inside {place}, so it is cut short or for another network.")
    return covered


def split_weights(file: WeightsFile, layers: Sequence[Layer]) -> dict[Parameter, np.ndarray]:
    """Each parameter's values in file order. `layers` are those that the file covers."""
    file = _with_true_header(file, layers)
    values, at, arrays, moments = file.values(), 0, {}, _has_moments(file, layers)
    for layer in layers:
        for parameter in (parameter for parameter in layer.parameters if parameter.loaded):
            array = values[at : at + parameter.tensor.size]
            if file.transposed and layer.kind == "connected" and parameter.role == "weights":
                array = array.reshape(-1, parameter.file_shape[0]).T
            arrays[parameter] = array.reshape(parameter.file_shape)
            at += _stored_size(layer, parameter, moments)
    return arrays


def _with_true_header(file: WeightsFile, layers: Sequence[Layer]) -> WeightsFile:
    """Version 0.0 has a header of 16 bytes, unless only one of 20 lets the file end where a layer does."""
    sizes = [file.size - 4 * end for end in _ends(layers, with_moments=False)]
    return file._replace(header_size=20) if file.unversioned and 20 in sizes and 16 not in sizes else file


def _has_moments(file: WeightsFile, layers: Sequence[Layer]) -> bool:
    plain, longer = (_ends(layers, with_moments)[-1] for with_moments in (False, True))
    return file.size - file.header_size == 4 * longer != 4 * plain


def _stored_size(layer: Layer, parameter: Parameter, with_moments: bool) -> int:
    """With adam=1, the Darknet of 2016 wrote two moments after a convolution's weights. They are skipped."""
    tripled = with_moments and layer.kind == "convolutional" and parameter.role == "weights"
    return parameter.tensor.size * (3 if tripled else 1) if parameter.loaded else 0


def _ends(layers: Sequence[Layer], with_moments: bool) -> list[int]:
    sizes = (sum(_stored_size(layer, parameter, with_moments) for parameter in layer.parameters) for layer in layers)
    return list(itertools.accumulate(sizes))
