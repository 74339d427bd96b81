"""`make test-platforms`: runs tests under Wine and qemu. Arguments name systems, and any after `--` go to pytest."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from choice import tests_for
from systems import ROOT, SYSTEMS, Qemu, System, install_emulators

HERE = Path(__file__).resolve().parent


def fill_cache(system: System) -> None:
    output, _ = system.start(str(HERE / "crossing.py")).communicate()
    if not (description := output.decode().strip().rpartition("\n")[2]).startswith("{"):
        sys.exit(f"The product cannot be imported there:\n{output.decode()}")
    if missing := json.loads(description)["missing"]:
        print(f"Compiling {len(missing)} kernels for it", flush=True)
        environment = os.environ | {"DARKNET_PY_CACHE": str(system.cache), "PYTHONPATH": str(ROOT)}
        environment.pop("DARKNET_PY_LANES", None)
        subprocess.run([sys.executable, HERE / "crossing.py", description], env=environment, check=True)


def passes(name: str, folder: Path, words: list[str]) -> bool:
    system = SYSTEMS[name](folder / name)
    try:
        if isinstance(system, Qemu):
            fill_cache(system)
        tests = words if any(word.startswith("tests/") for word in words) else [*tests_for(name), *words]
        with system.start("-m", "pytest", "--quiet", "-p", "no:cacheprovider", *tests) as process:
            assert process.stdout
            printed = bytearray()
            while text := os.read(process.stdout.fileno(), 4096):
                sys.stdout.buffer.write(text)
                sys.stdout.flush()
                printed += text
        # A status is cut to a byte, which for some crashes under Wine is 0.
        return process.returncode == 0 and bool(re.search(rb"\d+ passed.* in [\d.]+s", printed))
    finally:
        system.close()


def main(words: list[str]) -> int:
    split = words.index("--") if "--" in words else len(words)
    if unknown := set(words[:split]) - SYSTEMS.keys():
        sys.exit(f"Unknown systems: {', '.join(sorted(unknown))}. Use {', '.join(SYSTEMS)}.")
    folder, verdicts = Path(os.environ.get("DARKNET_PY_PLATFORMS") or ROOT / "build/platforms").resolve(), {}
    if (names := words[:split] or [name for name in SYSTEMS if name != "native"]) != ["native"]:
        install_emulators()
    for name in names:
        print(f"== {name}", flush=True)
        began = time.monotonic()
        verdicts[name] = passes(name, folder, words[split + 1 :]), time.monotonic() - began
    for name, (passed, seconds) in verdicts.items():
        print(f"{name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    return 0 if all(passed for passed, _ in verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
