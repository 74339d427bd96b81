"""What the cfg says of how each layer trains: whether it does, and by which rule each of its arrays is stepped."""

from dataclasses import dataclass

from darknet_py.layers.layer import Layer, Parameter
from darknet_py.layers.settings import Settings
from darknet_py.plan.primitives import UpdateRule

CONVOLUTIONS = ("convolutional", "dilated_convolutional", "deconvolutional")
UPDATE_KEYS = ("learning_rate", "clip", "stopbackward", "dont_update", "burnin_update", "train_only_bn")


@dataclass(frozen=True)
class LayerTraining:
    stops_backward: int  # 1 for always, else until this iteration
    only_statistics: bool  # this layer and those before it move only their rolling statistics
    frozen_until: int  # the last iteration without an update
    gives_delta: bool  # false for a head with onlyforward
    centres_gradient: bool
    rules: dict[Parameter, UpdateRule]  # for a learning rate of 1, the first step, and no loss scale


def read_training(layer: Layer, s: Settings) -> LayerTraining:
    section = layer.section
    after_burn_in = section.integer("burnin_update", 0) * s.schedule.burn_in - 1
    return LayerTraining(
        stops_backward=section.integer("stopbackward", 0),
        only_statistics=section.flag("train_only_bn"),
        frozen_until=max(section.integer("dont_update", 0), after_burn_in),
        gives_delta=not section.flag("onlyforward"),
        centres_gradient=section.flag("grad_centr") and section.flag("batch_normalize"),
        rules={parameter: _rule(layer, parameter, s) for parameter in layer.parameters},
    )


def _rule(layer: Layer, parameter: Parameter, s: Settings) -> UpdateRule:
    section, shape = layer.section, parameter.tensor.shape
    is_weights, convolves = parameter.role == "weights", layer.kind in CONVOLUTIONS
    moves = parameter.role != "statistic"
    adam = s.adam and convolves and moves
    return UpdateRule(
        rate=moves * section.number("learning_rate", 1, low=0) / (1 if adam else s.batch),
        decay=s.decay * s.batch * (is_weights or adam),
        momentum=0 if adam else s.momentum,
        clip=section.number("clip", s.clip, low=0) * is_weights,
        reverse=section.number("reverse", 0) if is_weights and convolves else 0,
        repair=is_weights or s.try_fix_nan,
        adam=adam,
        beta1=s.beta1,
        beta2=s.beta2,
        bias1=1,
        bias2=1,
        epsilon=s.epsilon,
        average_keep=convolves,
        loss_scale=1,
        taps=shape[0] * shape[1] if len(shape) == 4 else 1,
        channels=shape[2] if len(shape) == 4 else 1,
        filters=shape[3] if len(shape) == 4 else parameter.tensor.size,
    )
