"""A cfg built for one mode: its layers, parameters and forward pass. Nothing is allocated."""

from darknet_py.errors import DarknetError, raise_all
from darknet_py.formats.cfg import Cfg
from darknet_py.layers.joining import SizeMismatchError
from darknet_py.layers.settings import UNTRAINABLE_KEYS, Settings
from darknet_py.layers.site import Layer, Mode, Site
from darknet_py.layers.table import LAYERS, kind_of
from darknet_py.plan.tensor import Tensor
from darknet_py.rounding import round_up

LARGEST_TENSOR = 2**31 - 1  # values: kernels index with 32 bits
UPDATE_KEYS = ("learning_rate", "clip", "stopbackward", "dont_update", "burnin_update", "train_only_bn")


class Blueprint:
    def __init__(self, cfg: Cfg, settings: Settings, mode: Mode) -> None:
        self.input = Tensor.new(mode.batch, mode.height, mode.width, settings.channels)
        site = Site(cfg, settings, mode)
        try:
            _build(site, self.input)
        except DarknetError as fault:
            site.faults.append(fault)
            raise_all(_explain(site))
        self.faults = _explain(site)  # the layers are all there, but the network must not be run
        self.graph, self.layers, self.words = site.graph, site.layers, site.words
        self.parameters = [parameter for layer in self.layers for parameter in layer.parameters]
        self.heads = [layer for layer in self.layers if layer.head]
        self.last = next((layer for layer in reversed(self.layers) if layer.kind != "cost"), self.layers[0])
        self.last_head = self.heads[-1].head if self.heads else None  # whose jitter, nms_kind and random count
        flows = any(layer.kind == "flow_loss" for layer in self.layers)
        self.task = "detect" if self.heads else "flow" if flows else "classify"
        self.has_loss = any(layer.head or layer.kind in ("softmax", "cost", "flow_loss") for layer in self.layers)
        self._net = cfg.net
        for layer in self.heads:
            if layer.head and layer.head.classes != self.classes:
                self.faults.append(layer.section.describe("classes", f"must equal the last head's {self.classes}."))
        cfg.net.ignore(*UNTRAINABLE_KEYS)
        for section in (cfg.net, *cfg.layers):
            section.remark_unknown_keys()

    @property
    def classes(self) -> int:
        return self.last_head.classes if self.last_head else self.last.y.size // self.input.shape[0]

    def require_task(self, task: str) -> None:
        if task != self.task:
            raise self.last.section.fault(None, f"by its last layers this network is for `{self.task}`, not `{task}`.")

    def require_pictures(self) -> None:
        if self.input.channels not in (allowed := (2, 6) if self.task == "flow" else (1, 3)):
            raise self._net.fault("channels", f"must be {allowed[0]} (grey) or {allowed[1]} (RGB) to read image files.")


def _build(site: Site, x: Tensor) -> None:
    cfg, mode = site.cfg, site.mode
    kinds = [kind_of(section) for section in cfg.layers]
    for index, (section, kind) in enumerate(zip(cfg.layers, kinds, strict=True)):
        site.layers.append(layer := Layer(index, kind, section, x, x))
        site.graph.layer = index
        x = LAYERS[kind](site)
        if section.flag("onlyforward") and mode.training and not layer.head:
            x = site.graph.redirect(site.graph.multiply(x), None)
        layer.y = x
        section.ignore(*UPDATE_KEYS)
        skip_all, skip_norm = section.flag("dontload"), section.flag("dontloadscales")
        for parameter in layer.parameters:
            parameter.loaded = not (skip_all or (skip_norm and parameter.role in ("gamma", "statistic")))
        if (largest := max(layer.x.size, x.size, site.words)) > LARGEST_TENSOR:
            remedy = "Lower its filters, or width and height in [net]" + ", or raise subdivisions" * (mode.batch > 1)
            raise section.fault(None, f"needs an array of {largest * 4e-9:,.0f} GB, and the limit is 8 GB. {remedy}.")


def _explain(site: Site) -> list[str]:
    mismatched = any(isinstance(fault, SizeMismatchError) for fault in site.faults)
    advice = f" {_sizes_that_work(site.cfg, site.settings, site.mode)}" if mismatched else ""
    return [f"{fault}{advice if isinstance(fault, SizeMismatchError) else ''}" for fault in site.faults]


def _sizes_that_work(cfg: Cfg, settings: Settings, mode: Mode) -> str:
    """The nearest multiples of the smallest power of two that mends the network."""

    def works(height: int, width: int) -> bool:
        site = Site(cfg, settings, Mode(1, height, width))
        try:
            _build(site, Tensor.new(1, height, width, settings.channels))
        except DarknetError:
            return False
        return not any(isinstance(fault, SizeMismatchError) for fault in site.faults)

    for step in (2, 4, 8, 16, 32, 64, 128, 256):
        below = mode.height // step * step, mode.width // step * step
        above = round_up(mode.height, step), round_up(mode.width, step)
        if works(*above) and works(above[0] + step, above[1] + step):
            sizes = [above] if min(below) == 0 or below == above else [below, above]
            nearest = " or ".join(f"width={width} height={height}" for height, width in sizes)
            return f"In [net], use multiples of {step}: the nearest are {nearest}."
    return "Check the layer numbers."
