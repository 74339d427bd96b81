"""The operations that a backend implements.

Tensors are dense floats unless a primitive says otherwise. Convolution weights are [ky][kx][channel in group][filter].
As in Darknet, a delta (dx, dy, dweights) is the negative gradient, summed over the images.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

from darknet_py.plan.tensor import Buffer, Tensor


class Window(NamedTuple):
    """Tap (a, b) of output (i, j) reads row i * stride_y - pad_y + a * dilation, and likewise for columns."""

    size_y: int
    size_x: int
    stride_y: int = 1
    stride_x: int = 1
    pad_y: int = 0
    pad_x: int = 0
    dilation: int = 1

    @property
    def taps(self) -> int:
        return self.size_y * self.size_x


@dataclass
class Primitive:
    WRITES: ClassVar[tuple[str, ...]] = ("y",)
    layer: int = field(default=-1, kw_only=True)

    def outputs(self) -> list[Tensor]:
        return [tensor for name in self.WRITES if (tensor := getattr(self, name)) is not None]

    def inputs(self) -> list[Tensor]:
        return [value for name, value in vars(self).items() if isinstance(value, Tensor) and name not in self.WRITES]

    def with_buffers(self, others: Mapping[Buffer, Buffer]) -> Self:
        """A copy whose tensors are the same views of other buffers."""

        def changed(value: Any) -> Any:
            if isinstance(value, Tensor) and value.buffer in others:
                return replace(value, buffer=others[value.buffer])
            return value.with_buffers(others) if isinstance(value, Primitive) else value

        return type(self)(**{name: changed(value) for name, value in vars(self).items()})


@dataclass
class Convolve(Primitive):
    """y = function(convolution(x, weights) * scale + shift) + addend. The weights' shape implies the groups.

    x and y may be some channels of wider tensors. addend is laid out like y.
    """

    x: Tensor
    weights: Tensor
    y: Tensor
    window: Window
    scale: Tensor | None = None
    shift: Tensor | None = None
    function: str = "linear"
    addend: Tensor | None = None

    @property
    def plain(self) -> bool:
        """Whether y is just the sums."""
        return self.function == "linear" and not (self.scale or self.shift or self.addend)


@dataclass
class ConvolveBackwardData(Primitive):
    """dx = transposed convolution of dy, plus addend."""

    WRITES = ("dx",)
    dy: Tensor
    weights: Tensor
    dx: Tensor
    window: Window
    addend: Tensor | None = None


@dataclass
class ConvolveBackwardWeights(Primitive):
    """Adds to dweights."""

    WRITES = ("dweights",)
    x: Tensor
    dy: Tensor
    dweights: Tensor
    window: Window


@dataclass
class NormCoefficients(Primitive):
    """Batch norm as y = [scale, shift, mean, 1 / deviation] for each channel.

    With x they come from its statistics, which also move the rolling ones. Otherwise they come from the rolling ones.
    """

    x: Tensor | None
    gamma: Tensor
    beta: Tensor
    rolling_mean: Tensor
    rolling_variance: Tensor
    y: Tensor
    keep: float  # the old statistics' fraction


@dataclass
class Activate(Primitive):
    """y = function(x * scale + shift) per channel; if `pooled`, then the maximum of each 2x2 block.

    y may be some channels of a wider tensor, and so may the dy of its ActivateBackward.
    """

    x: Tensor
    y: Tensor
    function: str
    scale: Tensor | None = None
    shift: Tensor | None = None
    pooled: bool = False
    norm: NormCoefficients | None = None  # where scale and shift come from


@dataclass
class ActivateBackward(Primitive):
    """The deltas of `forward`, whose values are recomputed from its x. dx may be x. Adds to dgamma and dshift."""

    WRITES = ("dx", "dgamma", "dshift")
    forward: Activate
    dy: Tensor
    dx: Tensor | None
    dgamma: Tensor | None
    dshift: Tensor | None

    @property
    def through_statistics(self) -> bool:
        return self.forward.norm is not None and self.forward.norm.x is not None

    def inputs(self) -> list[Tensor]:
        return [self.dy, *self.forward.inputs()]


@dataclass
class Pool(Primitive):
    """y = the first maximum of each window, or its median. `chosen` gets the number of that tap.

    A maximum ignores taps outside the image. A median with such taps takes the centre.
    """

    WRITES = ("y", "chosen")
    x: Tensor
    y: Tensor
    window: Window
    median: bool = False
    chosen: Tensor | None = None


@dataclass
class PoolBackward(Primitive):
    """dx = addend + the dy of every window that chose this pixel."""

    WRITES = ("dx",)
    dy: Tensor
    chosen: Tensor
    dx: Tensor
    window: Window
    addend: Tensor | None = None


@dataclass
class Contract(Primitive):
    """y = addend + scale * sum(a * b), over views of any strides that broadcast as in NumPy.

    The sum is over the axes where y has length 1. A missing a or b is 1. addend is laid out like y, and may be y.
    This one primitive copies, fills, joins, permutes, repeats, adds, scales and averages; its gradient is itself.
    """

    y: Tensor
    a: Tensor | None
    b: Tensor | None = None
    scale: float = 1.0
    addend: Tensor | None = None


@dataclass
class Softmax(Primitive):
    """Over the last axis of x / temperature."""

    x: Tensor
    y: Tensor
    temperature: float = 1.0


@dataclass
class Loss(Primitive):
    """Compares [rows][n] outputs with targets by a rule in formulas/losses.py: a cost per row, and scaled deltas."""

    WRITES = ("delta", "costs")
    output: Tensor
    target: Tensor
    delta: Tensor
    costs: Tensor
    rule: str
    scale: float


@dataclass
class Dropout(Primitive):
    """Zeroes each value with `probability` and scales up the rest. `seed` is one int32, so it is its own gradient."""

    x: Tensor
    y: Tensor
    seed: Tensor
    probability: float


@dataclass
class BytesToFloats(Primitive):
    """y = x / 255, where x is uint8."""

    x: Tensor
    y: Tensor


@dataclass
class Sift(Primitive):
    """Keeps the rows of x[image][row] whose value in `column` is above `limit`, or that have one that is not finite.

    They go into y in order, each after its number in its image. Only a backend that is `apart` needs this.
    """

    WRITES = ("counts", "y")
    x: Tensor
    limit: Tensor
    counts: Tensor  # for each image
    y: Tensor
    column: int


@dataclass
class Seed(Primitive):
    """Adds scale * delta to x's delta. Like Redirect, it only steers the backward pass and reaches no backend."""

    WRITES = ()
    x: Tensor
    delta: Tensor
    scale: float = 1.0


@dataclass
class Redirect(Primitive):
    """Takes y's delta from whatever made y, and gives factor * limit * function(delta / limit) to `to`, if any."""

    WRITES = ()
    y: Tensor
    to: Tensor | None
    factor: Tensor | None = None
    function: str = "linear"
    limit: float = 1.0


class UpdateRule(NamedTuple):
    """How one parameter array is stepped. A row of float32, in the order of UpdateRule in kernels/update.cu."""

    rate: float  # times the update buffer, or times Adam's direction
    decay: float  # times the weights, taken from the update buffer
    momentum: float
    clip: float  # the largest magnitude of a weight, or 0
    reverse: float
    repair: float  # whether non-finite values are replaced: 0 or 1, like the next
    adam: float
    beta1: float
    beta2: float
    bias1: float  # 1 - beta1^n
    bias2: float
    epsilon: float
    average_keep: float  # the old EMA's fraction
    loss_scale: float  # by which the update buffer is too large
    taps: float  # with the next two, the array's shape
    channels: float
    filters: float


UPDATE_CHUNK = 16384  # values in a task or a thread block. The repair reads them twice, the second time from cache


@dataclass
class Update(Primitive):
    """Steps every parameter, in chunks of at most UPDATE_CHUNK values.

    chunks: int32 [count][rule, start of the array, start within it, length].
    repairs: [count][update values zeroed, weights replaced].
    overflow: [whether to skip the step if `pending` is not finite, 0]. The second becomes 1 if it is skipped.
    backup: a copy of `pending` as the last step left it, which a skipped one returns to. Both are for fp16 alone.
    """

    WRITES = ("values", "pending", "means", "squares", "averages", "repairs", "overflow", "backup")
    values: Tensor
    pending: Tensor
    means: Tensor | None  # Adam's moments
    squares: Tensor | None
    averages: Tensor | None  # the EMA
    rules: Tensor
    chunks: Tensor
    repairs: Tensor
    overflow: Tensor | None = None
    backup: Tensor | None = None
