"""An exported model in ONNX Runtime, on the CPU."""

import numpy as np

from darknet_py.support.threads import thread_count


class Session:
    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count(), 4  # its faults are exceptions too
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0]
        self.about: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.shapes: dict[str, list[int]] = {y.name: y.shape[1:] for y in self._session.get_outputs()}  # of one image

    @property
    def _takes_bytes(self) -> bool:
        return bool(self._input.type == "tensor(uint8)")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        _, first, second, third = self._input.shape
        return (first, second, third) if self._takes_bytes else (second, third, first)

    def run(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """From NHWC floats between 0 and 1."""
        x = (images * 255 + 0.5).astype(np.uint8) if self._takes_bytes else images.transpose(0, 3, 1, 2)
        return dict(zip(self.shapes, self._session.run(None, {self._input.name: np.ascontiguousarray(x)}), strict=True))
