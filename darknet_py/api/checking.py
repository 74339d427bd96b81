"""`check`: a network's size, and all that is wrong with it and its data, without training."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from darknet_py.api.setup import Setup, as_path
from darknet_py.formats.paths import FilePath
from darknet_py.layers.summary import layer_table
from darknet_py.projects.refreshing import refresh
from darknet_py.support.errors import DarknetError, collecting, remark
from darknet_py.training import preflight
from darknet_py.training.options import RunOptions


@dataclass
class CheckReport:
    summary: str = field(repr=False)  # Darknet's table of layers
    layers: int
    parameters: int
    device: str
    images_in_a_pass: int
    training_bytes: int | None = None  # if it can be trained here
    too_large: str = ""  # why not. Without data this is no fault of the cfg
    loaded_layers: int | None = None  # that the weights cover
    images: dict[str, int] = field(default_factory=dict)  # in each split
    faults: list[str] = field(default_factory=list)  # each would stop training
    doubts: list[str] = field(default_factory=list)  # dirty data, which would not


def check(
    cfg: FilePath,
    weights: FilePath | None = None,
    *,
    data: FilePath | None = None,
    backup: FilePath | None = None,
    clear: bool = False,
    device: str = "auto",
    precision: str = "auto",
    overrides: Mapping[str, object] | None = None,
) -> CheckReport:
    """Does what `darknet-py check` does. It raises only for a cfg that cannot be read to its end."""
    if (backup or clear) and not data:
        raise DarknetError("--backup and --clear are checked as part of a run. Give --data too.")
    setup, weights, faults = Setup(device, precision, overrides), as_path(weights), list[str]()
    parsed, saved, options = (
        setup.read(cfg),
        None,
        RunOptions(as_path(data), as_path(backup), clear=clear, validate=True),
    )
    if data:
        saved, options = preflight.earlier_run(parsed, weights, options)
    task = setup.task(parsed, faults, training=True)
    model, s, memory_faults = task.model, task.settings, list[str]()
    report = CheckReport(
        summary=layer_table(model),
        layers=len(model.layers),
        parameters=sum(parameter.tensor.size for parameter in model.parameters),
        device=task.engine.backend.name,
        images_in_a_pass=s.batch // s.subdivisions,
    )
    if data:
        with collecting(faults):
            refresh(options.data, for_training=True)
        if job := preflight.inspect(task, weights, saved, options, faults):
            report.images = {split: len(found) for split, found in job.examples.items()}
            report.doubts = [] if faults else list(task.doubts(job.examples))
    elif not model.has_loss:
        remark(f"{cfg} has no loss, so it can be run but not trained.")
    else:
        preflight.check_network(task, faults, memory_faults)
    if model.has_loss and not faults and not memory_faults:
        report.training_bytes = preflight.training_memory(task)
    with collecting(faults):
        if weights and not model.faults:
            report.loaded_layers = preflight.check_weights(model, weights)
    report.too_large, report.faults = " ".join(memory_faults), list(dict.fromkeys(faults))
    return report
