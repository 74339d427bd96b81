"""The [net] section."""

from dataclasses import dataclass

from darknet_py.formats.cfg import Section, TrainingKeys

POLICIES = ("constant", "step", "steps", "exp", "poly", "sigmoid", "random", "sgdr")
LARGEST_SIDE = 32768


@dataclass(frozen=True)
class Schedule:
    policy: str
    learning_rate: float
    max_batches: int
    burn_in: int
    power: float
    step: int
    scale: float
    gamma: float
    steps: tuple[tuple[int, float], ...]  # iterations, each with its scale
    learning_rate_min: float
    sgdr_cycle: int
    sgdr_mult: int


@dataclass(frozen=True)
class Augmentation:
    flip: bool
    hue: float
    saturation: float
    exposure: float
    blur: int
    mixup: bool
    cutmix: bool
    mosaic: bool
    angle: float  # this and the next four are for classifiers
    aspect: float
    min_crop: int
    max_crop: int
    label_smooth_eps: float
    mosaic_bound: bool  # this and the next three are for detectors
    mosaic_until: int  # the last iteration with mosaics or blends, or 0
    gaussian_noise: int
    resize_step: int


@dataclass(frozen=True)
class Settings:
    width: int
    height: int
    channels: int
    batch: int
    subdivisions: int
    letter_box: bool
    tiles: bool  # a detector sees pictures at their own resolution, a piece at a time
    momentum: float
    decay: float
    bn_momentum: float  # the old statistics' fraction
    loss_scale: float | None  # None leaves it to the precision
    try_fix_nan: bool
    ema_alpha: float
    clip: float
    adam: bool
    beta1: float
    beta2: float
    epsilon: float
    schedule: Schedule
    augmentation: Augmentation


def read_schedule(net: Section) -> Schedule:
    policy = net.choice("policy", "constant", POLICIES)
    max_batches = net.integer("max_batches", 0)
    steps, scales = net.integers("steps"), net.numbers("scales")
    if policy == "steps" and not 0 < len(steps) <= len(scales):
        net.reject("steps", "policy=steps needs steps= and scales=, with a scale for each step.")
    if policy == "steps" and len(scales) > len(steps):
        if 0 in scales:
            net.reject("scales", "has more numbers than steps. Write decimal points, as in 0.1,0.1.")
        else:
            net.remark("scales", f"only the first {len(steps)} are used, one for each step.")
    return Schedule(
        policy=policy,
        learning_rate=net.number("learning_rate", 0.001, low=0),
        max_batches=max_batches,
        burn_in=net.integer("burn_in", 0),
        power=net.number("power", 4, low=0),
        step=net.integer("step", 1, low=1),
        scale=net.number("scale", 1, low=0),
        gamma=net.number("gamma", 1),
        steps=tuple(zip(steps, scales, strict=False)),
        learning_rate_min=net.number("learning_rate_min", 1e-5, low=0),
        sgdr_cycle=net.integer("sgdr_cycle", max_batches, low=1),
        sgdr_mult=net.integer("sgdr_mult", 2, low=1),
    )


def _read_augmentation(net: Section, first_layer: Section, width: int) -> Augmentation:
    def jitter(key: str, neutral: float, low: float) -> float:
        """The turns and colours of a leading [crop] layer are made by the loader."""
        source = first_layer if first_layer.name == "crop" and net.number(key, neutral) == neutral else net
        return source.number(key, neutral, low, 1000)

    mode = net.integer("mixup", 0, high=4)
    cutmix = net.flag("cutmix")
    mosaic = net.flag("mosaic")
    if cutmix or mosaic:
        mode = 4 if cutmix and mosaic else 2 if cutmix else 3
    net.ignore("min_ratio", "max_ratio")
    return Augmentation(
        flip=net.flag("flip", True),
        hue=net.number("hue", 0, -1, 1),
        saturation=jitter("saturation", 1, 0) or 1,
        exposure=jitter("exposure", 1, 0) or 1,
        blur=net.integer("blur", 0, high=255),
        mixup=mode == 1,
        cutmix=mode in (2, 4),
        mosaic=mode in (3, 4),
        angle=jitter("angle", 0, -1000),
        aspect=net.number("aspect", 1, 0, 1000) or 1,
        min_crop=net.integer("min_crop", width, 1, LARGEST_SIDE),
        max_crop=net.integer("max_crop", 2 * width, 1, LARGEST_SIDE),
        label_smooth_eps=net.number("label_smooth_eps", 0, 0, 1),
        mosaic_bound=net.flag("mosaic_bound"),
        mosaic_until=net.integer("mosaic_until", 0),
        gaussian_noise=net.integer("gaussian_noise", 0),
        resize_step=net.integer("resize_step", 32, 1, LARGEST_SIDE),
    )


def read_settings(net: Section, first_layer: Section, training_faults: list[str]) -> Settings:
    """What is wrong with a key that only training reads goes to `training_faults`."""
    training = TrainingKeys(net, training_faults)
    width, height = (net.integer(key, 0, high=LARGEST_SIDE) for key in ("width", "height"))
    channels, inputs = net.integer("channels", 0), net.integer("inputs", 0)
    if inputs and not (width or height):
        width, height, channels = 1, 1, inputs
    for key, value in (("width", width), ("height", height), ("channels", channels)):
        if not value:
            raise net.fault(key, "the input needs a width, a height and channels, all above 0.")
    net.ignore("max_chart_loss", "show_receptive_field", "optimized_memory", "workspace_size_limit_MB")
    net.ignore("use_cuda_graph", "time_steps", "augment_speed", "sequential_subdivisions", "seq_scales")
    net.ignore("dynamic_minibatch", "contrastive_jit_flip", "contrastive_color")
    return Settings(
        width=width,
        height=height,
        channels=channels,
        batch=training.integer("batch", 1, 1, 1 << 20),
        subdivisions=training.integer("subdivisions", 1, low=1),
        letter_box=net.flag("letter_box"),
        tiles=net.flag("tiles"),
        momentum=training.number("momentum", 0.9, 0, 1),
        decay=training.number("decay", 0.0001, low=0),
        bn_momentum=training.number("bn_momentum", 0.9, 0, 1),
        loss_scale=training.number("loss_scale", 0, 1e-12, 1e12) or None,
        try_fix_nan=net.flag("try_fix_nan"),
        ema_alpha=training.number("ema_alpha", 0, 0, 1),
        clip=training.number("clip", 0, low=0),
        adam=training.flag("adam"),
        beta1=training.number("B1", 0.9, 0, 0.999999),
        beta2=training.number("B2", 0.999, 0, 0.999999),
        epsilon=training.number("eps", 1e-6, low=1e-30),
        schedule=read_schedule(training),
        augmentation=_read_augmentation(training, TrainingKeys(first_layer, training_faults), width),
    )


# Experiments that change how Darknet trains. A cfg that sets one can still be run, but not trained.
UNTRAINABLE_KEYS = (
    *("track", "contrastive", "unsupervised", "adversarial_lr", "attention", "weights_reject_freq"),
    *("equidistant_point", "badlabels_rejection_percentage", "num_sigmas_reject_badlabels"),
)
