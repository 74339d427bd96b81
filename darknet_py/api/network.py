"""The Python interface to a network."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np

from darknet_py.api import exporting, files, video
from darknet_py.api.files import FileResult
from darknet_py.api.models import files_of, is_exported
from darknet_py.api.ranges import require_ranges
from darknet_py.api.setup import Setup, as_path
from darknet_py.api.video import Frame
from darknet_py.formats.cfg import Cfg
from darknet_py.formats.data import names_beside, read_names
from darknet_py.formats.paths import FilePath
from darknet_py.layers.summary import layer_table
from darknet_py.support.errors import DarknetError
from darknet_py.support.outputs import Outputs, starts_like
from darknet_py.tasks.classify.task import Classify, Prediction
from darknet_py.tasks.detect.results import Detection, drawn
from darknet_py.tasks.detect.selection import Classes, Selection, unwanted_classes
from darknet_py.tasks.detect.task import Detect
from darknet_py.tasks.flow.task import Flow
from darknet_py.tasks.inference import Image, pixels_of
from darknet_py.tasks.task import Task


class Filters(TypedDict, total=False):
    """Keywords of every call that detects."""

    classes: Classes | None  # only these
    skip_classes: Classes
    agnostic: bool  # a box has only its best class, and suppresses those of any class


class Network:
    """A Darknet network with its weights. It is safe to call from several threads, and can be pickled."""

    def __init__(self, task: Task, sources: Iterable[Path | str | None] = ()) -> None:
        """Use `load`. `sources` are the files that it came from, which no output may replace."""
        self._task, self._sources, self.engine = task, list(sources), task.engine
        self.top: int | None = None  # the .data file's, if it has one

    @classmethod
    def load(
        cls,
        cfg: FilePath,
        weights: FilePath | None = None,
        device: str = "auto",
        *,
        precision: str = "auto",
        names: FilePath | Sequence[str] = (),
        data: FilePath | None = None,
        overrides: Mapping[str, object] | None = None,
        seed: int = 0,
    ) -> Self:
        """`cfg` may be a published model's name, or an exported .onnx file.

        `names` is a file or a list; else they are those of `data`, or those saved with the weights.

        `overrides` replace keys of [net]. `seed` is for random weights.
        """
        require_ranges(seed=seed)
        setup, (cfg, weights) = Setup(device, precision, overrides), files_of(cfg, as_path(weights))
        if is_exported(cfg):
            from darknet_py.api.exported import open_exported

            task = open_exported(Path(cfg), weights, setup)
        else:
            task = setup.task(setup.read(cfg))
            task.engine.load(weights, seed=seed)
        network = cls(task, [task.model.cfg.path, weights])
        chosen = names or names_beside(weights) or task.names
        if isinstance(chosen, str | PathLike):
            network._sources.append(Path(chosen))
            chosen = read_names(Path(chosen), task.model.classes)
        network.names = () if names else chosen
        if data is not None:
            network.use_names_of(data)
        if names:
            network.names = chosen
        return network

    def use_names_of(self, data: FilePath) -> None:
        """Takes the class names of a .data file, a project or a folder of class folders."""
        source = self._task.open_source(Path(data), self.names)
        self.names, self.top = source.names or self.names, source.integer("top", 0) or None
        if source.data and source.names_file and len(self.names) < self.classes:  # blank lines may be classes
            self.names = read_names(source.names_file, self.classes)
        self._sources += source.files

    def __reduce__(self) -> tuple[Any, ...]:
        engine = self.engine
        setup = Setup(engine.backend.name.split()[0], engine.backend.precision)
        own = {"names": self.names, "top": self.top, "_sources": self._sources}
        return _restored, (setup, engine.model.cfg, engine.read_values(), engine.seen), own

    def __setstate__(self, own: dict[str, Any]) -> None:
        for name, value in own.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"<Network {self.engine.model.cfg.path.name}: {self.task} at {self.size[0]}x{self.size[1]}>"

    @property
    def task(self) -> str:
        """classify, detect or flow."""
        return self._task.name

    @property
    def names(self) -> list[str]:
        return self._task.names

    @names.setter
    def names(self, names: Sequence[str]) -> None:
        self._task.names = list(names)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the network's input."""
        return self._task.size

    @property
    def channels(self) -> int:
        return self.engine.settings.channels

    @property
    def classes(self) -> int:
        return self.engine.model.classes

    @property
    def fit(self) -> str:
        """How an image is brought to that size: stretch, centre_crop or letterbox."""
        return self._task.fit

    @property
    def tiles(self) -> bool:
        """Whether a detector sees an image at its own resolution instead, a tile at a time."""
        return self.task == "detect" and self.engine.settings.tiles

    @property
    def layers(self) -> list[str]:
        """The name of each layer's section."""
        return [layer.kind for layer in self.engine.model.layers]

    def summary(self) -> str:
        """Darknet's table of layers."""
        return layer_table(self.engine.model)

    def save(self, path: FilePath) -> None:
        """Replaces other weights, but no other kind of file."""
        (outputs := Outputs()).claim(Path(path), starts_like(rb"[\0-\x09]\0\0\0[\0-\x09]\0\0\0"))  # a version
        outputs.make_room()
        self.engine.save(Path(path))

    def _as[SomeTask: Task](self, kind: type[SomeTask]) -> SomeTask:
        if not isinstance(self._task, kind):
            fault = f"by its last layers this network is for `{self.task}`, not `{kind.name}`."
            raise self.engine.model.last.section.fault(None, fault)
        return self._task

    def _outputs(self) -> Outputs:
        return Outputs(self._sources)

    def forward(self, x: np.ndarray, layers: Iterable[int] | None = None) -> dict[int, np.ndarray]:
        """Float NCHW in, and NCHW out for every head and the last layer, or for the layers named."""
        model, x = self.engine.model, np.asarray(x)
        if x.ndim != 4 or x.shape[1] != self.channels or x.size == 0 or x.dtype.kind != "f":
            expected = f"floats of shape (images, {self.channels}, height, width)"
            raise DarknetError(f"x must be {expected}, not {x.dtype} {x.shape}.")
        usual = (layer.index for layer in (*model.heads, model.last))
        wanted = list(dict.fromkeys(usual if layers is None else layers))
        if not all(-len(model.layers) <= index < len(model.layers) for index in wanted):
            raise DarknetError(f"layers={wanted}: this network has layers 0 to {len(model.layers) - 1}.")
        outputs = self.engine.infer(x.astype(np.float32, copy=False).transpose(0, 2, 3, 1), wanted, activated=True)
        return {
            index: (head.activate_on_host(y) if (head := model.layers[index].head) else y).transpose(0, 3, 1, 2)
            for index, y in zip(wanted, outputs, strict=True)
        }

    @overload
    def classify(self, image: Image, top: int = 5) -> list[Prediction]: ...
    @overload
    def classify(self, image: list[Image], top: int = 5) -> list[list[Prediction]]: ...
    def classify(self, image: Image | list[Image], top: int = 5) -> list[Prediction] | list[list[Prediction]]:
        """The `top` likeliest classes, best first; for a list of images, a list of those."""
        require_ranges(top=top)
        task = self._as(Classify)
        results = [task.likeliest(inferred, top) for inferred in task.infer(_listed(image))]
        return results if isinstance(image, list | tuple) else results[0]

    def _selection(self, thresh: float, nms: float, filters: Filters) -> Selection:
        require_ranges(thresh=thresh, nms=nms)
        if unknown := filters.keys() - Filters.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        only, skipped = filters.get("classes"), filters.get("skip_classes", ())
        names = [] if only is None and skipped == () else list(map(self._task.name_of, range(self.classes)))
        return Selection(thresh, nms, unwanted_classes(names, only, skipped), filters.get("agnostic", False))

    @overload
    def detect(
        self, image: Image, thresh: float = 0.25, nms: float = 0.45, **filters: Unpack[Filters]
    ) -> list[Detection]: ...
    @overload
    def detect(
        self, image: list[Image], thresh: float = 0.25, nms: float = 0.45, **filters: Unpack[Filters]
    ) -> list[list[Detection]]: ...
    def detect(
        self, image: Image | list[Image], thresh: float = 0.25, nms: float = 0.45, **filters: Unpack[Filters]
    ) -> list[Detection] | list[list[Detection]]:
        """Each box and class that scores above `thresh`, best first; for a list of images, a list of those."""
        task, selection = self._as(Detect), self._selection(thresh, nms, filters)
        results = [task.detections(inferred, selection) for inferred in task.infer(_listed(image), thresh=thresh)]
        return results if isinstance(image, list | tuple) else results[0]

    def draw(self, image: Image, detections: Sequence[Detection] | None = None) -> np.ndarray:
        """An RGB copy of the image with its boxes, which are detected if they are not given."""
        pixels = pixels_of(image)
        return drawn(pixels, self.detect(pixels) if detections is None else detections)

    def flow(
        self, first: Image, second: Image, *, out: FilePath | None = None, picture: FilePath | None = None
    ) -> np.ndarray:
        """[height][width][u, v]: how many pixels each pixel of the first image moves to reach the second.

        `out` is a .flo file to write, and `picture` the flow in colour.
        """
        return files.flow_files(self._as(Flow), self._outputs(), (first, second), as_path(out), as_path(picture))

    def classify_files(
        self, images: Iterable[FilePath], *, top: int = 5, out: FilePath | None = None
    ) -> Iterator[FileResult[Prediction]]:
        """As `darknet-py classify`, for files and folders. `out` is a JSON file to write."""
        require_ranges(top=top)
        return files.classify_files(self._as(Classify), self._outputs(), images, top, as_path(out))

    def detect_files(
        self,
        images: Iterable[FilePath],
        *,
        thresh: float = 0.25,
        nms: float = 0.45,
        out: FilePath | None = None,
        pictures: FilePath | bool = False,
        save_labels: bool = False,
        overwrite_labels: bool = False,
        like_darknet: bool = False,
        **filters: Unpack[Filters],
    ) -> Iterator[FileResult[Detection]]:
        """As `darknet-py detect`, for files and folders. `pictures` is a place to draw them, or True for the usual.

        With `like_darknet`, predictions.jpg is always the latest picture, and labels in the way are set aside.
        """
        task, selection = self._as(Detect), self._selection(thresh, nms, filters)
        wishes = files.Wishes(as_path(out), pictures, save_labels or overwrite_labels, overwrite_labels, like_darknet)
        return files.detect_files(task, self._outputs(), images, selection, wishes)

    def detect_video(
        self,
        source: FilePath | int,
        *,
        thresh: float = 0.25,
        nms: float = 0.45,
        out: FilePath | bool = False,
        json_lines: FilePath | None = None,
        annotated: FilePath | bool = False,
        prefix: FilePath | None = None,
        draw: bool = True,
        json_port: int | None = None,
        mjpeg_port: int | None = None,
        listen: str = "127.0.0.1",
        stop: Callable[[], bool] = lambda: False,
        progress: bool = True,
        **filters: Unpack[Filters],
    ) -> Generator[Frame, None, None]:
        """The frames of a file, a pipe, an address or a camera by its number, until the end or until `stop` says so.

        `out` is a JSON file to write, and `annotated` a video. True gives either its usual name.
        """
        task, selection = self._as(Detect), self._selection(thresh, nms, filters)
        wishes = video.Wishes(out, as_path(json_lines), annotated, prefix, draw, json_port, mjpeg_port, listen)
        return video.detect_video(task, self._outputs(), source, selection, wishes, stop, progress)

    def evaluate(
        self,
        data: FilePath | None = None,
        *,
        images: FilePath | None = None,
        top: int | None = None,
        thresh: float | None = None,
        iou_thresh: float | None = None,
        points: int | None = None,
        coco: bool | None = None,
        out: FilePath | None = None,
        plot: FilePath | None = None,
        report: FilePath | None = None,
    ) -> Any:
        """As `darknet-py test`. Gives a ClassifierEvaluation, a DetectorEvaluation or a FlowEvaluation.

        `images` is a list or a folder to score instead of the validation images. `report` is a folder to write.
        """
        from darknet_py.api import scoring  # with all the readers of labels, which inference need not wait for

        require_ranges(top=top, thresh=thresh, iou_thresh=iou_thresh, points=points)
        asked = {"top": top, "thresh": thresh, "iou_thresh": iou_thresh, "points": points, "coco": coco}
        request = scoring.Request(as_path(data), as_path(images), asked, as_path(out), as_path(plot), as_path(report))
        return scoring.evaluate(self._task, self._outputs(), request)

    def write_submission(self, data: FilePath, name: str | None = None) -> list[Path]:
        """As `detector valid`: detections for the VOC or COCO tools. Returns the files."""
        from darknet_py.api import scoring

        return scoring.write_submission(self._as(Detect), self._outputs(), Path(data), name)

    def export(
        self,
        path: FilePath,
        *,
        precision: str = "fp32",
        data: FilePath | None = None,
        images: FilePath | None = None,
        byte_input: bool = False,
        nms: bool = False,
        thresh: float | None = None,
        nms_thresh: float | None = None,
        max_boxes: int | None = None,
    ) -> exporting.Export:
        """As `darknet-py export`: ONNX, or for a name that ends in .param, ncnn. `images` stands for --list."""
        return exporting.export(
            self._task,
            self._outputs(),
            Path(path),
            precision=precision,
            data=data,
            images=images,
            byte_input=byte_input,
            nms=nms,
            thresh=thresh,
            nms_thresh=nms_thresh,
            max_boxes=max_boxes,
        )


def _listed(image: Image | list[Image]) -> list[Image]:
    return list(image) if isinstance(image, list | tuple) else [image]


def _restored(setup: Setup, cfg: Cfg, values: np.ndarray, seen: int) -> Network:
    (task := setup.task(cfg)).engine.load_values(values, seen)
    return Network(task)
