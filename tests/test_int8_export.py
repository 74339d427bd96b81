"""What int8 costs a published detector."""

import itertools
from pathlib import Path

import cv2
import pytest
from helpers import run_cli
from test_deploying import opened

from darknet_py import Network


def many_views(sample):
    """Each photo at four sizes, plain and mirrored. On the 50 alone, a range's last bit moves int8's mAP by a point."""
    Path("views").mkdir()
    for photo, scale, mirrored in itertools.product(sample.glob("images/*.jpg"), (1, 0.9, 0.8, 0.7), (False, True)):
        view = Path(f"views/{photo.stem}-{scale}-{mirrored}.jpg").resolve()
        pixels = cv2.resize(cv2.imread(photo), None, fx=scale, fy=scale)
        cv2.imwrite(view, pixels[:, ::-1] if mirrored else pixels)
        rows = (line.split() for line in photo.with_suffix(".txt").read_text().splitlines())
        lines = (f"{kind} {1 - float(x) if mirrored else x} {y} {w} {h}\n" for kind, x, y, w, h in rows)
        view.with_suffix(".txt").write_text("".join(lines))
    Path("views.txt").write_text("".join(f"{view}\n" for view in sorted(Path("views").glob("*.jpg"))))
    Path("views.data").write_text("classes=80\nvalid=views.txt\n")
    return Path("views.data")


@pytest.mark.parametrize("calibration", ["coco-sample/valid.txt", "photos"])
@pytest.mark.thorough
def test_int8_is_small_and_keeps_the_accuracy(shared, here, calibration):
    model = [shared / f"models/yolo-fastest/yolo-fastest-1.1-xl.{suffix}" for suffix in ("cfg", "weights")]
    run_cli("export", *model, "wide.onnx")
    run_cli("export", *model, "model.onnx", "--precision", "int8", "--list", shared / "data" / calibration)
    assert Path("model.onnx").stat().st_size < 0.45 * Path("wide.onnx").stat().st_size
    networks = Network.load(*model, "cpu", precision="fp32"), opened()
    data = many_views(shared / "data/coco-sample")
    wide, narrow = (network.evaluate(data) for network in networks)
    assert wide.map_of_classes_with_truths > 0.35
    assert narrow.map_of_classes_with_truths > wide.map_of_classes_with_truths - 0.015  # and so is that of all 80
