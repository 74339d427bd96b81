"""docs/tutorial.md, run as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.mark.parametrize(("language", "program"), [("sh", ["bash", "-e"]), ("python", [sys.executable])])
def test_it_goes_the_whole_way(here, language, program, request):
    if language == "sh":
        request.getfixturevalue("shared")  # like the other tests that use published weights
    script = "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output([*program, "-c", script], env=environment, text=True)
    assert float(re.search(r"(?:top 1:|\baccuracy) ([\d.]+)", output)[1]) > 0.7 and output.endswith("trouser\n")
    assert len(list(here.glob("*.onnx"))) == len(list(here.glob("*/index.html"))) == 1
