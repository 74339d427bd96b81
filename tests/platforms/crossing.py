"""Compiles the CPU kernels for an emulated processor on the real one, which is over ten times as fast.

Without arguments, in the emulator, it describes the processor and the kernels that its cache lacks. Given that
description, it compiles them into the cache.
"""

import importlib
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from llvmlite import binding

PACKAGE = Path(__file__).resolve().parents[2] / "darknet_py"


def kernels() -> dict[str, Any]:
    """Every one in the product, by its module and name."""
    return {
        f"{module} {name}": getattr(importlib.import_module(module), name)
        for file in sorted(PACKAGE.rglob("*.py"))
        for module in [".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)]
        for name in re.findall(r"^@Kernel\ndef (\w+)", file.read_text("utf-8"), re.MULTILINE)
    }


def describe() -> dict[str, Any]:
    from darknet_py.jit.fingerprint import symbol_of
    from darknet_py.support import storage

    symbols = {name: symbol_of(kernel.function) for name, kernel in kernels().items()}
    return {
        "machine": platform.machine(),
        "triple": binding.get_process_triple(),
        "processor": binding.get_host_cpu_name(),
        "features": dict(binding.get_host_cpu_features()),
        "missing": {name: symbol for name, symbol in symbols.items() if storage.recall(symbol) is None},
    }


def compile_for(other: dict[str, Any]) -> None:
    with (
        mock.patch.object(platform, "machine", lambda: other["machine"]),
        mock.patch.object(binding, "get_host_cpu_features", lambda: binding.FeatureMap(other["features"])),
    ):
        from darknet_py.jit import machine  # which fixes the vectors' width
    from darknet_py.jit.compiler import compile_kernel
    from darknet_py.jit.fingerprint import reach_of
    from darknet_py.support import storage

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    with (
        mock.patch.object(binding, "get_process_triple", lambda: other["triple"]),
        mock.patch.object(binding, "get_host_cpu_name", lambda: other["processor"]),
    ):
        target = machine.target_machine()
    for name, symbol in other["missing"].items():
        function = kernels()[name].function
        storage.remember(symbol, compile_kernel(function, reach_of(function).functions, symbol, target))


if __name__ == "__main__":
    if sys.argv[1:]:
        compile_for(json.loads(sys.argv[1]))
    else:
        print(json.dumps(describe()))
