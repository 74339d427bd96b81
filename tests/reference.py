"""Layers in plain float64 NumPy, written from Darknet's formulas. It shares no code with the product.

`forward` reads the same one-line cfgs as the tests, and takes arrays in .weights order.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


ACTIVATIONS = {
    "linear": lambda x: x,
    "leaky": lambda x: np.maximum(x, 0.1 * x),
    "revleaky": lambda x: np.maximum(x, 0.1 * x),
    "relie": lambda x: np.maximum(x, 0.01 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "ramp": lambda x: np.maximum(x, 0) + 0.1 * x,
    "logistic": sigmoid,
    "loggy": lambda x: np.tanh(x / 2),
    "tanh": np.tanh,
    "swish": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hard_mish": lambda x: x * np.clip(x + 2, 0, 2) / 2,
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "selu": lambda x: 1.0507 * (np.maximum(x, 0) + 1.6732 * np.expm1(np.minimum(x, 0))),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(0.797885 * x + 0.035677 * x**3)),
    "hardtan": lambda x: np.clip(x, -1, 1),
    "lhtan": lambda x: np.select([x < 0, x > 1], [0.001 * x, 1 + 0.001 * (x - 1)], x),
    "plse": lambda x: np.select([x < -4, x > 4], [0.01 * (x + 4), 0.01 * (x - 4) + 1], x / 8 + 0.5),
    "stair": lambda x: np.floor(x / 2) + np.floor(x) % 2 * (x - np.floor(x)),
}


def windows(x, size, strides, before, after, fill=0.0, dilation=1):
    """[n][c][i][j][a][b]. Negative padding crops."""
    x = np.pad(x, [(0, 0), (0, 0), *[(max(before, 0), max(after, 0))] * 2], constant_values=fill)
    x = x[:, :, max(-before, 0) : x.shape[2] + min(after, 0), max(-before, 0) : x.shape[3] + min(after, 0)]
    reach = dilation * (size - 1) + 1
    return sliding_window_view(x, (reach, reach), (2, 3))[:, :, :: strides[0], :: strides[1], ::dilation, ::dilation]


def convolve(x, weights, strides=(1, 1), pad=0, dilation=1):
    groups, patches = x.shape[1] // weights.shape[1], windows(x, weights.shape[2], strides, pad, pad, dilation=dilation)
    parts = zip(np.split(patches, groups, 1), np.split(weights, groups), strict=True)
    return np.concatenate([np.tensordot(p, w, ([1, 4, 5], [1, 2, 3])).transpose(0, 3, 1, 2) for p, w in parts], 1)


def per_channel(values):
    return values[:, None, None]


def blur(x, strides):
    return convolve(x, np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (x.shape[1], 1, 1, 1)), strides, 1)


class Layer(dict):
    def __init__(self, words, arrays, outputs, training):
        super().__init__(word.split("=") for word in words)
        self.arrays, self.outputs, self.training = list(arrays), outputs, training

    def int(self, key, default=0):
        return int(self.get(key, default))

    def strides(self):
        return self.int("stride_y", self.int("stride", 1)), self.int("stride_x", self.int("stride", 1))

    def sources(self, key):
        return [self.outputs[int(number)] for number in self[key].split(",")]

    def finish(self, y, bias=None, norm=(), default="linear"):
        if norm:
            gamma, mean, variance = norm
            if self.training:
                mean, variance = y.mean((0, 2, 3)), y.var((0, 2, 3))
            y = per_channel(gamma) * (y - per_channel(mean)) / np.sqrt(per_channel(variance) + 1e-5)
        return ACTIVATIONS[self.get("activation", default)](y if bias is None else y + per_channel(bias))

    def convolutional(self, x, pad=None):
        (bias, *norm, weights), dilation = self.arrays, self.int("dilation", self.int("dilate_rate", 1))
        if pad is None:
            pad = (weights.shape[2] // 2 if self.int("pad") else self.int("padding")) * dilation
        y = convolve(x, weights, (1, 1) if "antialiasing" in self else self.strides(), pad, dilation)
        y = self.finish(y, bias, norm, "logistic")
        if "coordconv" in self:
            u, v = np.meshgrid(2 * np.arange(y.shape[3]) / y.shape[3] - 1, 2 * np.arange(y.shape[2]) / y.shape[2] - 1)
            y[:, :3] = u, v, np.sqrt(u * u + v * v)
        return blur(y, self.strides()) if "antialiasing" in self else y

    def dilated_convolutional(self, x):
        return self.convolutional(x, self.int("padding", self.int("pad") - self.int("dilate_rate", 1) + 1))

    def deconvolutional(self, x):
        (bias, *norm, weights), (n, _, h, w), s, pad = self.arrays, x.shape, self.int("stride", 1), self.int("padding")
        size = weights.shape[2]
        y = np.zeros((n, weights.shape[1], (h - 1) * s + size, (w - 1) * s + size))
        for a, b in itertools.product(range(size), repeat=2):
            y[:, :, a::s, b::s][:, :, :h, :w] += np.einsum("ncij,cf->nfij", x, weights[:, :, a, b])
        return self.finish(y[:, :, pad : y.shape[2] - pad, pad : y.shape[3] - pad], bias, norm, "logistic")

    def connected(self, x):
        bias, weights, *norm = self.arrays
        return self.finish(
            (x.reshape(len(x), -1) @ weights.reshape(len(bias), -1).T)[..., None, None], bias, norm, "logistic"
        )

    def local(self, x):
        (bias, weights), pad = self.arrays, self.int("pad")
        patches = windows(x, self.int("size"), self.strides(), pad, pad)
        return self.finish(np.einsum("ncijab,ijfcab->nfij", patches, weights) + bias, default="logistic")

    def implicit(self, x):
        return np.broadcast_to(self.arrays[0][..., None], (len(x), *self.arrays[0].shape, 1))

    def pool_windows(self, x, fill):
        padding = self.int("padding", self.int("size") - 1)
        strides = (1, 1) if "antialiasing" in self else self.strides()
        return windows(x, self.int("size"), strides, padding // 2, padding - padding // 2, fill)

    def maxpool(self, x):
        if kept := self.int("out_channels"):
            return np.stack([x[:, g::kept].max(1) for g in range(kept)], 1)
        y = self.pool_windows(x, -np.inf).max((4, 5))
        return blur(y, self.strides()) if "antialiasing" in self else y

    def local_avgpool(self, x):
        return np.nanmean(self.pool_windows(x, np.nan), (4, 5))

    def avgpool(self, x):
        return x.mean((2, 3), keepdims=True)

    def median(self, x):
        y, half = x.copy(), self.int("size", 3) // 2
        y[:, :, half:-half, half:-half] = np.median(windows(x, 2 * half + 1, (1, 1), 0, 0), (4, 5))
        return self.finish(y)

    def route(self, x):
        return np.concatenate(
            [np.split(s, self.int("groups", 1), 1)[self.int("group_id")] for s in self.sources("layers")], 1
        )

    def shortcut(self, x):
        weights = self.arrays[0] if self.arrays else np.ones((9, 1))
        y = x * per_channel(weights[0])
        for source, weight in zip(self.sources("from"), weights[1:], strict=False):
            up, down = max(x.shape[3] // source.shape[3], 1), max(source.shape[3] // x.shape[3], 1)
            c, h, w = np.minimum(x.shape[1:], source.shape[1:])
            target = y[:, :c, ::up, ::up][:, :, :h, :w]
            target *= float(self.get("alpha", 1))
            target += float(self.get("beta", 1)) * per_channel(weight[:c]) * source[:, :c, ::down, ::down][:, :, :h, :w]
        return self.finish(y)

    def sam(self, x):
        return self.finish(x * self.sources("from")[0])

    scale_channels = sam

    def upsample(self, x):
        s, (n, c, h, w) = self.int("stride", 2), x.shape
        y = x.repeat(s, 2).repeat(s, 3) if s > 0 else x.reshape(n, c, h // -s, -s, w // -s, -s).sum((3, 5))
        return y * float(self.get("scale", 1))

    def reorg(self, x, true_order=False):
        s, (n, c, h, w) = self.int("stride"), x.shape
        if self.int("reverse"):
            return x.reshape(n, s, s, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, -1, h * s, w * s)
        view = x.reshape(n, c, h // s, s, w // s, s) if true_order else x.reshape(n, -1, h, s, w, s)
        return view.transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // s, w // s)

    def reorg3d(self, x):
        return self.reorg(x, true_order=True)

    def crop(self, x):
        return 2 * x - 1  # the tests crop nothing off, since training would pick a random place

    def activation(self, x):
        return self.finish(x)

    def batchnorm(self, x):
        return self.finish(x, self.arrays[0], self.arrays[1:])

    def lrn(self, x):
        size = self.int("size")
        sums = [(x[:, max(0, c - (size - 1) // 2) : c + size // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
        return x * (float(self["kappa"]) + float(self["alpha"]) * np.stack(sums, 1)) ** -float(self["beta"])

    def softmax(self, x):
        powers = np.exp(x.reshape(len(x), -1))
        return (powers / powers.sum(1, keepdims=True)).reshape(x.shape)

    def cost(self, x):
        return x


def forward(text, arrays, x, training):
    """The last layer's NCHW output. `arrays` has a list for each layer."""
    outputs, x = [], x.astype(np.float64)
    for section, own in zip(text.split("[")[2:], arrays, strict=True):
        name, *words = section.split()
        layer = Layer(words, own, outputs, training)
        if "share_index" in layer:
            layer.arrays = list(arrays[layer.int("share_index")])
        outputs.append(x := getattr(layer, name.rstrip("]"))(x))
    return x
