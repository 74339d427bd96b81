"""A run decodes each large photo once, and its result does not depend on where that is kept."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from projects import make_project

import darknet_py
from darknet_py.datasets import examples, shelf, survey
from darknet_py.datasets.examples import Examples
from darknet_py.formats.images import read_image
from darknet_py.tasks import inference


@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_memory_disk_and_nowhere_give_one_result(here, monkeypatch, kind):
    for image in make_project(kind, 3):
        cv2.imwrite(str(image), cv2.resize(cv2.imread(str(image)), (1200, 900), interpolation=cv2.INTER_NEAREST))
    darknet_py.check("net.cfg", data="net.data")
    monkeypatch.setattr(examples, "CACHE_BYTES", 0)
    decoded, results = [], set()
    for module in (survey, inference):
        monkeypatch.setattr(module, "read_image", lambda *given: decoded.append(given) or read_image(*given))
    for memory, disk, iterations in ((1 << 20, 0, 201), (0, 1 << 20, 201), (0, 1 << 20, 2), (0, 0, 2)):
        monkeypatch.setattr(shelf, "MEMORY_BYTES", memory), monkeypatch.setattr(shelf, "DISK_BYTES", disk)
        decoded.clear()
        darknet_py.train("net.cfg", data="net.data", seed=1, overrides={"max_batches": iterations})
        results.add((Path("backup/net_final.weights").read_bytes(), Path("backup/net_best.weights").read_bytes()))
        assert len(decoded) <= 12 if memory + disk else len(decoded) > 16  # threads may race for the first
    assert len(results) == 2


@pytest.mark.parametrize(
    ("shape", "expected"), [((3000, 4000), (480, 640)), ((4000, 300), (4000, 300)), ((900, 1100), (900, 1100))]
)
def test_only_detail_that_training_cannot_use_is_lost(shape, expected):
    pixels = Examples([""], [0], lambda _: np.zeros((*shape, 1), np.uint8)).shrunk((480, 480)).load(0)
    assert pixels.shape == (*expected, 1)
