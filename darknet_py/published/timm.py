"""timm's ResNet, MobileNet and EfficientNet weights as a cfg and the arrays of a .weights file, without PyTorch.

The layers are read off the names and shapes of the arrays. Only strides and activations come from the family.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from darknet_py.support.errors import DarknetError


class Family(NamedTuple):
    activation: str
    strides: tuple[int, ...]  # of each stage's first block


_INVERTED = (1, 2, 2, 2, 1, 2, 1)
FAMILIES = {
    r"(wide_)?resnet(18|26|34|50|101|152)(_2)?|resnext(50|101)_\d+x\d+d": Family("relu", (1, 2, 2, 2)),
    r"mobilenetv2_\d+d?|efficientnet_lite\d": Family("relu6", _INVERTED),
    r"efficientnet_b\d": Family("swish", _INVERTED),
    r"mobilenetv4_conv_(small|small_0\d\d|medium|large)": Family("relu", (2, 2, 2, 2, 1)),
}


def family_of(architecture: str) -> Family:
    for pattern, family in FAMILIES.items():
        if re.fullmatch(pattern, architecture):
            return family
    raise DarknetError(
        f"timm's {architecture} cannot be written in Darknet's layers. Those that can are plain ResNet and ResNeXt, "
        "MobileNetV2, mobilenetv4_conv, efficientnet_b and efficientnet_lite: see `darknet-py models`."
    )


class Conversion:
    def __init__(self, config: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> None:
        """From a model's config.json and its arrays."""
        self._family, facts = family_of(config["architecture"]), config["pretrained_cfg"]
        self._state = {name: array for name, array in state.items() if not name.endswith("num_batches_tracked")}
        self._unused, self._sections, self._channels = set(self._state), list[str](), [3]
        self.arrays: list[np.ndarray] = []
        # A frozen layer, since the normalisation would be wrong under the stem's padding if it were folded into that.
        mean, deviation = np.array(facts["mean"]), np.array(facts["std"])
        self.arrays += [-mean / deviation, np.diag(1 / deviation)]
        self._add("convolutional", 3, filters=3, size=1, stride=1, activation="linear", stopbackward=1)
        try:
            self._resnet() if "conv1.weight" in state else self._inverted_residuals()
            self._add("dropout", self._channels[-1], probability=0)
            self._convolution(facts["classifier"], activation="linear")
        except KeyError as missing:
            raise DarknetError(f"The weights of {config['architecture']} lack {missing}.") from None
        if self._unused:
            raise DarknetError(f"The weights of {config['architecture']} have an unknown part, {min(self._unused)}.")
        self._add("softmax", self._channels[-1])
        _, height, width = facts["input_size"]
        net = f"[net]\nbatch=32\nwidth={width}\nheight={height}\nchannels=3\nhue=0.02\nsaturation=1.2\nexposure=1.2\n"
        self.cfg = "\n".join([net, *self._sections])

    @property
    def _last(self) -> int:
        return len(self._sections) - 1

    def _add(self, kind: str, channels: int, **keys: object) -> None:
        self._sections.append(f"[{kind}]\n" + "".join(f"{key.rstrip('_')}={value}\n" for key, value in keys.items()))
        self._channels.append(channels)

    def _take(self, name: str) -> np.ndarray:
        self._unused.discard(name)
        return self._state[name]

    def _has(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self._state)

    def _numbered(self, prefix: str, first: int = 0) -> Iterator[str]:
        return takewhile(self._has, (f"{prefix}{number}" for number in count(first)))

    def _convolution(self, name: str, norm: str = "", stride: int = 1, activation: str = "") -> None:
        weights = self._take(f"{name}.weight")
        parts = [f"{norm}.{part}" for part in ("bias", "weight", "running_mean", "running_var")]
        self.arrays += [*map(self._take, parts if norm else [f"{name}.bias"]), weights]
        groups = self._channels[-1] // weights.shape[1]
        keys = {"batch_normalize": 1} if norm else {}
        keys |= {
            "filters": len(weights),
            "size": weights.shape[2] if weights.ndim == 4 else 1,
            "stride": stride,
            "pad": 1,
        }
        keys |= {"groups": groups} if groups > 1 else {}
        self._add("convolutional", len(weights), **keys, activation=activation or self._family.activation)

    def _shortcut(self, source: int, activation: str) -> None:
        self._add("shortcut", self._channels[-1], from_=source - len(self._sections), activation=activation)

    def _resnet(self) -> None:
        self._convolution("conv1", "bn1", stride=2)
        self._add("maxpool", self._channels[-1], size=3, stride=2, padding=2)
        for stage, first_stride in zip(self._numbered("layer", 1), self._family.strides, strict=True):
            for index, block in enumerate(self._numbered(f"{stage}.")):
                entry, stride, depth = self._last, 1 if index else first_stride, 2 + self._has(f"{block}.conv3")
                for k in range(1, depth + 1):  # the stride is in the first 3x3 layer
                    own = stride if k == depth - 1 else 1
                    self._convolution(f"{block}.conv{k}", f"{block}.bn{k}", own, "linear" * (k == depth))
                if self._has(f"{block}.downsample"):
                    self._add("route", self._channels[entry + 1], layers=entry - len(self._sections))
                    entry = self._last - 1
                    self._convolution(f"{block}.downsample.0", f"{block}.downsample.1", stride, "linear")
                self._shortcut(entry, "relu")
        self._add("avgpool", self._channels[-1])

    def _inverted_residuals(self) -> None:
        self._convolution("conv_stem", "bn1", stride=2)
        for stage, first_stride in zip(self._numbered("blocks."), self._family.strides, strict=True):
            for index, block in enumerate(self._numbered(f"{stage}.")):
                entry, channels, stride = self._last, self._channels[-1], 1 if index else first_stride
                if self._has(f"{block}.conv"):
                    self._convolution(f"{block}.conv", f"{block}.bn1", stride)
                    continue
                (self._universal if self._has(f"{block}.pw_exp") else self._inverted)(block, stride)
                if stride == 1 and channels == self._channels[-1]:
                    self._shortcut(entry, "linear")
        if self._has("norm_head"):  # MobileNetV4 pools first
            self._add("avgpool", self._channels[-1])
            self._convolution("conv_head", "norm_head")
        else:
            self._convolution("conv_head", "bn2")
            self._add("avgpool", self._channels[-1])

    def _universal(self, block: str, stride: int) -> None:
        strided = "dw_mid" if self._has(f"{block}.dw_mid") else "dw_start"
        for part, activation in (("dw_start", "linear"), ("pw_exp", ""), ("dw_mid", ""), ("pw_proj", "linear")):
            if self._has(name := f"{block}.{part}"):
                self._convolution(f"{name}.conv", f"{name}.bn", stride if part == strided else 1, activation)

    def _inverted(self, block: str, stride: int) -> None:
        """Expand, depthwise and project; or without the first; or with the first two as one layer."""
        order = (
            ("conv_exp", "conv_pw", "conv_dw", "conv_pwl") if self._has(f"{block}.conv_pwl") else ("conv_dw", "conv_pw")
        )
        parts = [part for part in order if self._has(f"{block}.{part}")]
        for number, part in enumerate(parts, 1):
            if part == parts[-1] and self._has(f"{block}.se"):
                self._add("avgpool", channels := self._channels[-1])
                self._convolution(f"{block}.se.conv_reduce")
                self._convolution(f"{block}.se.conv_expand", activation="logistic")
                self._add("scale_channels", channels, from_=-4)
            own = stride if part in ("conv_exp", "conv_dw") else 1
            self._convolution(f"{block}.{part}", f"{block}.bn{number}", own, "linear" * (part == parts[-1]))
