"""The GPU architectures to compile for, as a list in the style of nvcc's -gencode."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from darknet_py.support.errors import DarknetError, remark

_NAME = r"\d{2,3}[af]?"
_CODE = rf"(?:sm|compute)_{_NAME}"
_ITEM = re.compile(
    rf"(?:--?gen(?:code|erate-code)[=\s]*)?arch=compute_(?P<virtual>{_NAME}),\s*code=\[?(?P<codes>{_CODE}(?:,\s*{_CODE})*)\]?"
    rf"|(?:-arch[=\s]*)?(?P<prefix>sm_|compute_)?(?P<short>\d\d?\.\d[af]?|{_NAME})(?P<ptx>\+PTX)?"
)


class Target(NamedTuple):
    virtual: str  # such as "90a"
    codes: tuple[str, ...]  # such as ("sm_90a", "compute_90a")

    @property
    def option(self) -> str:
        return f"-gencode=arch=compute_{self.virtual},code=[{','.join(self.codes)}]"


def parse_targets(text: str) -> list[Target]:
    """Reads Darknet's ARCH= lines, and short forms such as "75,80" or "8.6+PTX"."""
    text, targets = re.sub(r"""[\\"']""", "", text), []
    if leftover := _ITEM.sub("", text).strip(" ,;\t\r\n"):
        example = '"-gencode arch=compute_80,code=[sm_80,compute_80]" or "75,80,90"'
        raise DarknetError(f"Cannot read {leftover!r} in the list of GPU architectures. Write it like {example}.")
    for item in _ITEM.finditer(text):
        if item["virtual"]:
            targets.append(Target(item["virtual"], tuple(re.findall(_CODE, item["codes"]))))
        else:
            name = item["short"].replace(".", "")
            prefixes = dict.fromkeys([item["prefix"] or "sm_", *["compute_"] * bool(item["ptx"])])
            targets.append(Target(name, tuple(prefix + name for prefix in prefixes)))
    return targets


def usable_targets(targets: list[Target], supported: Collection[int]) -> list[Target]:
    """Drops, with a remark, what this nvcc cannot build."""
    usable, dropped = [], []
    for target in targets:
        names = (f"compute_{target.virtual}", *target.codes)
        missing = [name for name in names if _number(name) not in supported]
        dropped += missing
        if names[0] not in missing and (codes := tuple(code for code in target.codes if code not in missing)):
            usable.append(target._replace(codes=codes))
    known = ", ".join(map(str, sorted(supported)))
    skipped = ", ".join(dict.fromkeys(dropped))
    if not usable:
        raise DarknetError(
            f"This nvcc supports none of the GPU architectures asked for ({skipped}). Use some of: {known}."
        )
    if dropped:
        remark(f"Skipping {skipped}, which this nvcc does not support.")
    return list(dict.fromkeys(usable))


def native_targets(capability: int, supported: Collection[int]) -> list[Target]:
    """Machine code for this GPU. One that is newer than nvcc gets the newest PTX, which its driver compiles."""
    if capability in supported:
        return [Target(str(capability), (f"sm_{capability}",))]
    older = [number for number in supported if number < capability]
    return [Target(str(max(older)), (f"compute_{max(older)}",))] if older else []


def with_warpgroups(targets: list[Target]) -> list[Target]:
    """sm_90a runs on the same GPUs as sm_90, and has their fastest instructions."""
    plain = [target for target in targets if target.virtual == "90" and "sm_90" in target.codes]
    others = [target for target in targets if target not in plain]
    rest = [
        Target("90", codes) for target in plain if (codes := tuple(code for code in target.codes if code != "sm_90"))
    ]
    return list(dict.fromkeys([*others, *[Target("90a", ("sm_90a",))] * bool(plain), *rest]))


def has_tensor_cores(targets: list[Target], capability: int, precision: str) -> bool:
    """Whether the code that this GPU will pick has the kernels for them: machine code if any fits, else PTX."""
    fitting = [
        (code.startswith("sm_"), _number(code), _number(target.virtual))
        for target in targets
        for code in target.codes
        if _number(code) <= capability and (code.startswith("compute_") or _number(code) // 10 == capability // 10)
    ]
    return bool(fitting) and max(fitting)[2] >= {"bf16": 80, "fp16": 75}.get(precision, math.inf)


def _number(name: str) -> int:
    return int(re.sub(r"\D", "", name))
