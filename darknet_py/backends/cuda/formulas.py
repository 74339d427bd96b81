"""The header formulas.cuh: the maths that the CPU's kernels run, as CUDA."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from darknet_py.backends.cuda.translator import Translation
from darknet_py.formulas import activations, losses, randomness, updates
from darknet_py.heads import yolo_loss

_COMMON = ("linear", "leaky", "mish", "swish", "logistic", "relu", "relu6")
_MATHS = """
__device__ inline float where(bool condition, float if_true, float if_false) { return condition ? if_true : if_false; }
__device__ inline float exp(float x) { return quick_exp(x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x); }
__device__ inline float log(float x) { return logf(x); }
__device__ inline float sqrt(float x) { return sqrtf(x); }
__device__ inline float floor(float x) { return floorf(x); }
__device__ inline float absolute(float x) { return fabsf(x); }
"""


def _dispatcher(name: str, formulas: Sequence[Callable[..., Any]], *arguments: str) -> Iterator[str]:
    """Applies the formula that a code picks to Packs. The choice is made once for a Pack, and nothing is called.

    The rare formulas share one loop that is not unrolled, which keeps the code small.
    """
    packs = ", ".join(f"Pack<V> {argument}" for argument in arguments)
    items, firsts = (", ".join(f"{argument}[{index}]" for argument in arguments) for index in "i0")
    common = {code: f for code, f in enumerate(formulas) if f.__name__.removesuffix("_slope") in _COMMON}
    yield f"template <int V>\n__device__ __forceinline__ Pack<V> {name}(int code, {packs}) {{\n    Pack<V> y = {{}};"
    for code, f in common.items():
        yield f"    if (code == {code}) {{"
        yield f"        UNROLLED for (int i = 0; i < V; i++) y[i] = formula::{f.__name__}({items});"
        yield "        return y;\n    }"
    yield "#pragma unroll 1\n    for (int turn = 0; turn < V; turn++) {"
    yield "        float value = 0.0f;\n        switch (code) {"
    for code, f in enumerate(formulas):
        yield from [f"        case {code}: value = formula::{f.__name__}({firsts}); break;"] * (code not in common)
    yield "        }\n        y = rotated(y, value);"
    yield from (f"        {argument} = rotated({argument}, 0.0f);" for argument in arguments)
    yield "    }\n    return y;\n}"


def formulas_header() -> str:
    translation = Translation()
    for module in (activations, losses, randomness, updates, yolo_loss):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                translation.add(function)
    (values, slopes), (costs, deltas) = (
        zip(*table.values(), strict=True) for table in (activations.FUNCTIONS, losses.LOSSES)
    )
    lines = [
        "// Rendered from darknet_py/formulas and darknet_py/heads.",
        "#pragma once",
        '#include "values.cuh"',
        "namespace formula {",
        _MATHS,
        *(f"constexpr int {name.upper()} = {activations.FUNCTION_CODES[name]};" for name in ("linear", "leaky")),
        *translation.lines,
        "}  // namespace formula",
        *_dispatcher("function_value", values, "x"),
        *_dispatcher("function_slope", slopes, "x"),
        *_dispatcher("loss_cost", costs, "output", "target"),
        *_dispatcher("loss_delta", deltas, "output", "target"),
    ]
    return "\n".join(lines) + "\n"
