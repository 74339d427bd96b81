"""What int8 costs a published detector."""

from pathlib import Path

import pytest
from helpers import run_cli
from test_deploying import opened

from darknet_py import Network


@pytest.mark.parametrize("calibration", ["coco-sample/valid.txt", "photos"])
@pytest.mark.thorough
def test_int8_is_small_and_keeps_the_accuracy(shared, here, calibration):
    model = [shared / f"models/yolo-fastest/yolo-fastest-1.1-xl.{suffix}" for suffix in ("cfg", "weights")]
    run_cli("export", *model, "wide.onnx")
    run_cli("export", *model, "model.onnx", "--precision", "int8", "--list", shared / "data" / calibration)
    assert Path("model.onnx").stat().st_size < 0.45 * Path("wide.onnx").stat().st_size
    networks = Network.load(*model, "cpu", precision="fp32"), opened()
    wide, narrow = (network.evaluate(shared / "data/coco-sample/coco.data") for network in networks)
    assert narrow.map_of_classes_with_truths > wide.map_of_classes_with_truths - 0.015  # and so is that of all 80
