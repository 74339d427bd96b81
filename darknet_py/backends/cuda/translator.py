"""Renders darknet_py/formulas as the CUDA header formulas.cuh."""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from darknet_py.formulas import activations, losses, randomness, updates

_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "/",
    ast.Mod: "%",  # ints are unsigned
    ast.BitXor: "^",
    ast.BitAnd: "&",
    ast.RShift: ">>",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
}
_TYPES = {"Real": "float", "int": "unsigned"}
_MATHS = """
__device__ inline float where(bool condition, float if_true, float if_false) { return condition ? if_true : if_false; }
__device__ inline float exp(float x) { return expf(x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x); }
__device__ inline float log(float x) { return logf(x); }
__device__ inline float sqrt(float x) { return sqrtf(x); }
__device__ inline float floor(float x) { return floorf(x); }
__device__ inline float absolute(float x) { return fabsf(x); }
"""


def _expression(node: ast.expr) -> str:
    match node:
        case ast.Constant(value=float(value)):
            return f"{value!r}f"
        case ast.Constant(value=int(value)):
            return f"{value}u"
        case ast.Name(id=name):
            return f"{name}_"  # so that no name is a C++ keyword
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return f"(-{_expression(operand)})"
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return f"({_expression(left)} {_OPERATORS[type(op)]} {_expression(right)})"
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return f"{name}({', '.join(map(_expression, arguments))})"
    raise SyntaxError(f"A formula cannot use {ast.unparse(node)}.")


def _function(node: ast.FunctionDef) -> Iterator[str]:
    def c_type(annotation: ast.expr | None) -> str:
        return _TYPES[ast.unparse(annotation or node)]

    parameters = ", ".join(f"{c_type(argument.annotation)} {argument.arg}_" for argument in node.args.args)
    yield f"__device__ inline {c_type(node.returns)} {node.name}({parameters}) {{"
    for statement in node.body[bool(ast.get_docstring(node)) :]:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                yield f"    const auto {name}_ = {_expression(value)};"
            case ast.Return(value=ast.expr() as value):
                yield f"    return {_expression(value)};"
            case _:
                raise SyntaxError(f"A formula cannot use {ast.unparse(statement)}.")
    yield "}"


def _dispatcher(name: str, formulas: Sequence[Callable[..., Any]], *arguments: str) -> Iterator[str]:
    """Applies the formula that a code picks to Packs. The first two, which are the commonest, are inlined."""
    scalars, packs = (", ".join(f"{kind} {argument}" for argument in arguments) for kind in ("float", "const Pack<V>&"))
    names, items = ", ".join(arguments), ", ".join(f"{argument}[i]" for argument in arguments)
    yield f"static __device__ __noinline__ float rare_{name}(int code, {scalars}) {{\n    switch (code) {{"
    yield from (f"    case {code}: return formula::{f.__name__}({names});" for code, f in enumerate(formulas[2:], 2))
    yield "    }\n    return 0.0f;\n}"
    first, second = (f"formula::{formula.__name__}({items})" for formula in formulas[:2])
    each = "UNROLLED for (int i = 0; i < V; i++) y[i] ="
    yield f"template <int V>\n__device__ inline Pack<V> {name}(int code, {packs}) {{\n    Pack<V> y;"
    yield f"    if (code == 0) {each} {first};\n    else if (code == 1) {each} {second};"
    yield f"    else {each} rare_{name}(code, {items});\n    return y;\n}}"


def formulas_header() -> str:
    lines = [
        "// Rendered from darknet_py/formulas.",
        "#pragma once",
        '#include "values.cuh"',
        "namespace formula {",
        _MATHS,
    ]
    for module in (activations, losses, randomness, updates):
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.FunctionDef):
                lines += _function(node)
    (values, slopes), (costs, deltas) = (
        zip(*table.values(), strict=True) for table in (activations.FUNCTIONS, losses.LOSSES)
    )
    lines += [
        "}  // namespace formula",
        *_dispatcher("function_value", values, "x"),
        *_dispatcher("function_slope", slopes, "x"),
    ]
    lines += [
        *_dispatcher("loss_cost", costs, "output", "target"),
        *_dispatcher("loss_delta", deltas, "output", "target"),
    ]
    return "\n".join(lines) + "\n"
