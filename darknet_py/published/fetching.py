"""Brings a published model into the cache, as a cfg with its .weights and .names files."""

import contextlib
import hashlib
import json
import logging
import os
import sys
from pathlib import Path

from darknet_py.formats.data import names_text
from darknet_py.formats.weights import weights_chunks
from darknet_py.published import timm
from darknet_py.published.catalogue import COCO_CLASSES, TIMM, Download, Published
from darknet_py.support import storage
from darknet_py.support.errors import DarknetError, remark

IMAGENET_NAMES = "microsoft/resnet-50"  # whose config.json lists them, as timm's do not


class UnreachableError(DarknetError):
    """A model's files could not be fetched."""


def _models_folder() -> Path:
    return storage.cache_folder() / "models"


def folder_of(model: Published) -> Path:
    return _models_folder() / model.name


def is_published(cfg: Path) -> bool:
    return cfg.is_relative_to(_models_folder())


def is_fetched(model: Published) -> bool:
    return any(folder_of(model).glob("*.names"))  # which is written last


def fetch(model: Published) -> tuple[Path, Path]:
    """Its cfg and its weights."""
    folder = folder_of(model)
    folder.mkdir(parents=True, exist_ok=True)
    with storage.turn_at(f"fetching_{storage.digest(model.name)}"):
        if not model.name.startswith(TIMM):
            cfg, weights = (_download(model, file) for file in model.files)
            if not is_fetched(model):
                names = (name.strip() for name in COCO_CLASSES.split(","))
                storage.write_atomically(weights.with_suffix(".names"), [names_text(names)])
            return cfg, weights
        cfg = folder / f"{folder.name.partition('.')[0]}.cfg"
        if not (is_fetched(model) and cfg.is_file() and cfg.with_suffix(".weights").is_file()):
            _convert(model, cfg)
        return cfg, cfg.with_suffix(".weights")


def _shows_progress() -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) and logging.getLogger("darknet_py").isEnabledFor(logging.WARNING)


def _download(model: Published, file: Download) -> Path:
    import pooch

    folder, name = folder_of(model), file.address.rpartition("/")[2]
    mirror = os.environ.get("DARKNET_PY_MIRROR", "").rstrip("/")
    address = f"{mirror}/{name}" if mirror else file.address
    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise DarknetError(f"DARKNET_PY_MIRROR must start with http:// or https://. Files can be copied into {folder}.")
    if not (folder / name).exists():
        remark(f"Fetching {address}, once.")
    pooch.get_logger().setLevel(logging.ERROR)
    way_on = f"Put {name} into {folder}, or set DARKNET_PY_MIRROR to an address that has it."
    try:
        return Path(pooch.retrieve(address, file.digest, name, folder, progressbar=_shows_progress()))
    except ValueError:
        wrong = f"{address} is not the published file, whose digest is {file.digest}, and was not kept."
        raise DarknetError(f"{wrong} {way_on}") from None
    except OSError as error:  # which those of requests are too
        if (folder / name).exists():
            raise DarknetError(f"{folder / name} lacks the published digest, {file.digest}. Replace it.") from None
        cause = getattr(getattr(error, "response", None), "reason", None) or error.strerror or "no connection"
        raise UnreachableError(f"{address} cannot be fetched ({cause}). {way_on}") from None


def _from_hub(repository: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download, utils

    try:
        with contextlib.nullcontext() if _shows_progress() else utils.disable_progress_bars():
            return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # its HTTP library's, which changes with its version, pass through
        raise UnreachableError(
            f"{name} of {repository} cannot be fetched from Hugging Face ({type(error).__name__}). Check the name and "
            f"the connection, set HF_ENDPOINT to a mirror, or copy {_models_folder()} from a machine "
            "that has it."
        ) from None


def _convert(model: Published, cfg: Path) -> None:
    from safetensors.numpy import load_file

    timm.family_of(cfg.stem)  # before a long download
    revision, digest = model.files[0] if model.files else (None, None)
    remark(f"Fetching {model.name} from Hugging Face, once.")
    config = json.loads(_from_hub(model.name, "config.json", revision).read_bytes())
    with (arrays := _from_hub(model.name, "model.safetensors", revision)).open("rb") as file:
        if digest not in (None, f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"):
            raise DarknetError(f"{arrays.resolve()} is not the published file, whose digest is {digest}. Delete it.")
    conversion, classes = timm.Conversion(config, load_file(arrays)), config["num_classes"]
    names = config.get("label_names") or list(map(str, range(classes)))
    if model.name.endswith("in1k") and classes == 1000:
        labels = json.loads(_from_hub(IMAGENET_NAMES, "config.json").read_bytes())["id2label"]
        names = [labels[str(index)].partition(",")[0] for index in range(classes)]
    storage.write_atomically(cfg, [conversion.cfg.encode()])
    storage.write_atomically(cfg.with_suffix(".weights"), weights_chunks(0, conversion.arrays))
    storage.write_atomically(cfg.with_suffix(".names"), [names_text(names)])
