"""A cfg built for one mode: its layers, parameters and forward pass. Nothing is allocated."""

from darknet_py.formats.cfg import Cfg
from darknet_py.layers.builder import LayerBuilder
from darknet_py.layers.joining import SizeMismatchError
from darknet_py.layers.layer import Layer, Mode
from darknet_py.layers.settings import UNTRAINABLE_KEYS, Settings, read_settings
from darknet_py.layers.table import LAYERS, kind_of
from darknet_py.layers.update_rules import UPDATE_KEYS, LayerTraining, read_training
from darknet_py.plan.tensor import Tensor
from darknet_py.support.errors import DarknetError, raise_all
from darknet_py.support.rounding import round_up

LARGEST_TENSOR = 2**31 - 1  # values: kernels index with 32 bits


class Model:
    def __init__(self, cfg: Cfg, mode: Mode | None = None, faults: list[str] | None = None) -> None:
        """By default for inference on one image. Faults that the layers can be read past go to `faults`, if given."""
        self.cfg = cfg
        self._training_faults: list[str] = []
        self.settings = settings = read_settings(cfg.net, cfg.layers[0], self._training_faults)
        self.mode = mode = mode or Mode(1, settings.height, settings.width)
        self.input = Tensor.new(mode.batch, mode.height, mode.width, settings.channels)
        builder = LayerBuilder(cfg, settings, mode, training_faults=self._training_faults)
        try:
            _build(builder, self.input)
        except DarknetError as fault:
            builder.faults.append(fault)
            raise_all(_explain(builder))
        self.faults = _explain(builder)  # the layers are all there, but the network must not be run
        self.graph, self.layers, self.floats = builder.graph, builder.layers, builder.floats
        self.parameters = [parameter for layer in self.layers for parameter in layer.parameters]
        self.heads = [layer for layer in self.layers if layer.head]
        self.last = next((layer for layer in reversed(self.layers) if layer.kind != "cost"), self.layers[0])
        self.last_head = self.heads[-1].head if self.heads else None  # whose jitter, nms_kind and random count
        self.flow_losses = [layer for layer in self.layers if layer.kind == "flow_loss"]
        self.has_loss = any(layer.head or layer.kind in ("softmax", "cost", "flow_loss") for layer in self.layers)
        for layer in self.heads:
            if layer.head and layer.head.classes != self.classes:
                self.faults.append(layer.section.describe("classes", f"must equal the last head's {self.classes}."))
        cfg.net.ignore(*UNTRAINABLE_KEYS)
        for section in (cfg.net, *cfg.layers):
            section.remark_unknown_keys()
        self.faults += cfg.net.unknown_overrides()
        if faults is None:
            raise_all(self.faults)
        else:
            faults += self.faults

    @property
    def classes(self) -> int:
        return self.last_head.classes if self.last_head else self.last.y.size // self.input.shape[0]

    def for_mode(self, mode: Mode) -> "Model":
        """The same network, with the same parameters."""
        if mode == self.mode:
            return self
        other = Model(self.cfg, mode)
        for layer, usual in zip(other.layers, self.layers, strict=True):
            if [p.file_shape for p in layer.parameters] != [p.file_shape for p in usual.parameters]:
                sizes = f"{self.settings.width}x{self.settings.height}, not {mode.width}x{mode.height}"
                raise layer.section.fault(None, f"has weights for an input of {sizes}. Keep that size, with random=0.")
        return other

    def training(self) -> list[LayerTraining]:
        """Of each layer. These keys are read only now, so that a fault in them does not stop inference."""
        return [read_training(layer, self.settings) for layer in self.layers]

    def check_trainable(self) -> None:
        s, net = self.settings, self.cfg.net
        raise_all(self._training_faults)
        net.refuse(*UNTRAINABLE_KEYS)
        if s.batch % s.subdivisions:
            fitting = max(count for count in range(1, min(s.subdivisions, s.batch) + 1) if s.batch % count == 0)
            raise net.fault("subdivisions", f"must divide batch={s.batch}. Use subdivisions={fitting}.")
        if not self.has_loss:
            raise self.cfg.layers[-1].fault(None, "the network has no loss. End it with [softmax], [cost] or a head.")


def _build(builder: LayerBuilder, x: Tensor) -> None:
    cfg, mode = builder.cfg, builder.mode
    kinds = [kind_of(section) for section in cfg.layers]
    for index, (section, kind) in enumerate(zip(cfg.layers, kinds, strict=True)):
        builder.layers.append(layer := Layer(index, kind, section, x, x))
        builder.graph.layer = index
        earlier_ops = len(builder.graph.ops)
        x = LAYERS[kind](builder)
        if builder.training_keys.flag("onlyforward") and mode.training and not layer.head:
            x = builder.graph.redirect(builder.graph.multiply(x), None)
        layer.y = x
        section.ignore(*UPDATE_KEYS)
        skip_all, skip_norm = section.flag("dontload"), section.flag("dontloadscales")
        for parameter in layer.parameters:
            parameter.loaded = not (skip_all or (skip_norm and parameter.role in ("gamma", "statistic")))
        inner = (tensor.buffer.size for op in builder.graph.ops[earlier_ops:] for tensor in op.outputs())
        if (largest := max(layer.x.size, x.size, builder.floats, *inner)) > LARGEST_TENSOR:
            remedy = "Lower its filters, or width and height in [net]" + ", or raise subdivisions" * (mode.batch > 1)
            raise section.fault(None, f"needs an array of {largest * 4e-9:,.0f} GB, and the limit is 8 GB. {remedy}.")


def _explain(builder: LayerBuilder) -> list[str]:
    mismatched = any(isinstance(fault, SizeMismatchError) for fault in builder.faults)
    advice = f" {_sizes_that_work(builder.cfg, builder.settings, builder.mode)}" if mismatched else ""
    return [f"{fault}{advice if isinstance(fault, SizeMismatchError) else ''}" for fault in builder.faults]


def _sizes_that_work(cfg: Cfg, settings: Settings, mode: Mode) -> str:
    """The nearest multiples of the smallest power of two that mends the network."""

    def works(height: int, width: int) -> bool:
        builder = LayerBuilder(cfg, settings, Mode(1, height, width))
        try:
            _build(builder, Tensor.new(1, height, width, settings.channels))
        except DarknetError:
            return False
        return not any(isinstance(fault, SizeMismatchError) for fault in builder.faults)

    for step in (2, 4, 8, 16, 32, 64, 128, 256):
        below = mode.height // step * step, mode.width // step * step
        above = round_up(mode.height, step), round_up(mode.width, step)
        if works(*above) and works(above[0] + step, above[1] + step):
            sizes = [above] if min(below) == 0 or below == above else [below, above]
            nearest = " or ".join(f"width={width} height={height}" for height, width in sizes)
            return f"In [net], use multiples of {step}: the nearest are {nearest}."
    return "Check the layer numbers."
