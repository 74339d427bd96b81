"""Pythons of other systems on an x86-64 Debian or Ubuntu machine: setting them up, and starting them."""

import configparser
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
VERSION = (ROOT / ".python-version").read_text().strip()
APT_PACKAGES = "qemu-user-static wine wine64"
CORTEX_A72 = """Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3
"""
# Either crashes Wine 8. `platform` and `shutil` can do without them.
WITHOUT_WHAT_WINE_LACKS = """import _winapi, sys
sys.modules["_wmi"] = None
del _winapi.CopyFile2
"""


def program(name: str, *places: str) -> str:
    if not (found := shutil.which(name, path=os.pathsep.join([*places, os.environ["PATH"]]))):
        sys.exit(f"{name} is missing. These tests need micromamba, and: apt-get install {APT_PACKAGES}")
    return found


def install_emulators() -> None:
    """Where that needs no password, as in a container."""
    have = shutil.which("qemu-aarch64-static") and shutil.which("wineserver")
    if not have and os.geteuid() == 0 and shutil.which("apt-get"):
        print(f"Installing {APT_PACKAGES}", flush=True)
        call("apt-get", "update", "-qq")
        call("apt-get", "install", "-y", "-qq", "--no-install-recommends", *APT_PACKAGES.split())


def call(*words: str | Path, environment: dict[str, str] | None = None) -> None:
    subprocess.run(words, check=True, env=os.environ | (environment or {}), stdout=subprocess.DEVNULL)


def made(folder: Path, make: Callable[[Path], None], recipe: object = "") -> Path:
    """A folder that is filled again if its recipe has changed, or if filling it was cut short."""
    stamp, digest = folder / ".made", hashlib.sha256(repr(recipe).encode()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == digest):
        if folder.exists() and not stamp.exists() and any(folder.iterdir()):
            sys.exit(f"{folder} was not made by these tests. Move it, or set DARKNET_PY_PLATFORMS to another folder.")
        print(f"Setting up {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        stamp.touch()
        make(folder)
        stamp.write_text(digest)
    return folder


def requirements(markers: dict[str, str]) -> list[str]:
    """The compiler has this machine's version, since it compiles some of the kernels."""
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lines = f"{setup['options']['install_requires']}\n{setup['options.extras_require']['onnx']}\npytest\nhypothesis"
    listed = [Requirement(line) for line in lines.splitlines() if line.strip()]
    wanted = [str(each).partition(";")[0] for each in listed if not each.marker or each.marker.evaluate(markers)]
    return [*wanted, *(f"{name}=={metadata.version(name)}" for name in ("numba", "llvmlite"))]


def conda_python(folder: Path, platform: str) -> Path:
    def install(_: Path) -> None:
        create = [program("micromamba"), "create", "-qy", "-p", folder / "conda", "--platform", platform]
        call(*create, "--override-channels", "-c", "conda-forge", f"python={VERSION}")

    return made(folder, install, VERSION) / "conda"


def wheels(folder: Path, tags: Sequence[str], wanted: list[str]) -> Path:
    def install(site: Path) -> None:
        options = ["--only-binary=:all:", f"--python-version={VERSION}", *(f"--platform={tag}" for tag in tags)]
        call(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-warn-conflicts",
            "--target",
            site,
            *options,
            *wanted,
        )

    return made(folder, install, (VERSION, tags, wanted))


class System:
    """This machine, as it is. Each system keeps what it needs in its own folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.cache = folder, folder / "cache"
        self.python = [sys.executable]
        self.environment: dict[str, str] = {}

    def spelled(self, path: Path) -> str:
        return str(path)

    def close(self) -> None:
        """Ends whatever is still running."""

    def start(self, *words: str) -> subprocess.Popen[bytes]:
        """Wine gives Python no handles for plain files, so all three streams are pipes."""
        own = {"DARKNET_PY_CACHE": self.spelled(self.cache), "DARKNET_PY_THREADS": "2"}
        hosts = "DARKNET_PY_", "OPENBLAS_"  # the second may name the real processor
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(hosts)}
        return subprocess.Popen(
            [*self.python, *words],
            cwd=ROOT,
            env=inherited | own | self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )


class Qemu(System):
    def use(self, emulator: list[str], python: Path, sites: list[Path]) -> None:
        """A script is sys.executable, so that children are emulated too."""
        script = self.folder / "bin/python"
        script.parent.mkdir(parents=True, exist_ok=True)
        text = f'#!/bin/sh\nexec {shlex.join([*emulator, "-0", str(script), str(python)])} "$@"\n'
        if not (script.exists() and script.read_text() == text):  # another run may be using it
            script.write_text(text)
            script.chmod(0o755)
        self.python = [str(script)]
        self.environment["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, *sites]))


class OldX86(Qemu):
    """This machine's own Python and packages."""

    def __init__(self, folder: Path, processor: str, has_avx: bool) -> None:
        super().__init__(folder)
        sites = [Path(place) for place in sys.path if place.endswith("-packages")]
        self.use([program("qemu-x86_64-static"), "-cpu", processor], Path(sys.executable).resolve(), sites)
        self.environment["PYTHONHOME"] = sys.base_prefix
        self.environment["LOADS_IGNORE_MASKS"] = "1" * has_avx  # for tests/guards.py


class Arm(Qemu):
    """conda-forge's Python for aarch64 and the distribution's C library, on a Raspberry Pi 4's processor."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        emulator, root = program("qemu-aarch64-static"), made(folder / "root", self._unpack)
        home = conda_python(folder / "python", "linux-aarch64")
        tags = [*(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37)), "manylinux2014_aarch64"]
        wanted = requirements({"platform_machine": "aarch64"})
        site = wheels(folder / "site", tags, wanted)
        # qemu looks in `root` first. With the real processor's description, ONNX Runtime crashes as it is imported.
        (root / "proc").mkdir(exist_ok=True)
        (root / "proc/cpuinfo").write_text(
            "".join(f"processor\t: {n}\n{CORTEX_A72}\n" for n in range(os.cpu_count() or 1))
        )
        self.use([emulator, "-cpu", "cortex-a72", "-L", str(root)], home / f"bin/python{VERSION}", [site])
        self.environment["PYTHONHOME"] = str(home)

    def _unpack(self, root: Path) -> None:
        state = root / "apt"  # of its own, so that this machine's packages are untouched
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        places = {"Dir::State": state, "Dir::State::status": state / "status", "Dir::Cache": state}
        settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Debug::NoLocking": 1, **places}
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        call(*apt, "update")
        call(*apt, "install", "-y", "--download-only", "--no-install-recommends", "libstdc++6", "libgomp1")
        for package in (state / "archives").glob("*.deb"):
            call("dpkg", "-x", package, root)
        shutil.rmtree(state)


class Windows(System):
    """conda-forge's Python for Windows, under Wine."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._wine = program("wine64", "/usr/lib/wine")
        self.environment = {"WINEPREFIX": str(folder / "prefix"), "WINEDEBUG": "-all"}
        self.environment["WINEDLLOVERRIDES"] = "mscoree,mshtml="
        made(folder / "prefix", self._boot)
        python = conda_python(folder / "python", "win-64")
        (python / "Lib/site-packages/sitecustomize.py").write_text(WITHOUT_WHAT_WINE_LACKS)
        wanted = requirements({"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"})
        site = wheels(folder / "site", ["win_amd64"], [*wanted, "colorama"])  # pip misses that marker
        self.python = [self._wine, str(python / "python.exe")]
        self.environment["WINEDLLOVERRIDES"] += ";ucrtbase=n,b"  # Microsoft's own C library
        self.environment["WINEPATH"] = ";".join(map(self.spelled, [python, python / "Library/bin"]))
        self.environment["PYTHONPATH"] = ";".join(map(self.spelled, [ROOT, site]))

    def _boot(self, _: Path) -> None:
        call(self._wine, "wineboot", "-i", environment=self.environment)
        call(self._wine, "winecfg", "-v", "win10", environment=self.environment)
        self.close("-w")

    def spelled(self, path: Path) -> str:
        return "Z:" + str(path).replace("/", "\\")

    def close(self, how: str = "-k") -> None:
        """Only this prefix has this server."""
        subprocess.run([program("wineserver"), how], env=os.environ | self.environment, check=False)


SYSTEMS: dict[str, Callable[[Path], System]] = {
    "native": System,
    "windows": Windows,
    "aarch64": Arm,
    "nehalem": lambda folder: OldX86(folder, "Nehalem", has_avx=False),
    "sandybridge": lambda folder: OldX86(folder, "SandyBridge,-x2apic,-tsc-deadline", has_avx=True),
}
