"""Renders scalar Python functions as CUDA, with the functions, NamedTuples and constants that they use.

Numbers are float32 or int, and a tuple is a Pack of floats. A variable keeps the type of its first value, and lasts
to the end of the block that gives it that. Every name of a variable or field gains a `_`, so that none is a keyword.
"""

import ast
import inspect
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from darknet_py.formulas import maths

_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "/",  # of numbers that are not negative, like the next
    ast.Mod: "%",
    ast.BitXor: "^",
    ast.BitAnd: "&",
    ast.RShift: ">>",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.And: "&&",
    ast.Or: "||",
    ast.USub: "-",
    ast.Not: "!",
}
_TYPES = {"Real": "float", "float": "float", "bool": "int", "None": "void", "Box": "Pack<4>"}
_POINTERS = {"Floats": "float*", "Ints": "int*"}
_BUILT_IN: dict[Any, str] = {
    int: "int",
    float: "float",
    np.float32: "float",
    min: "min",
    max: "max",
    math.exp: "expf",
    math.sqrt: "sqrtf",
    math.atan2: "atan2f",
}


class Translation:
    """Each definition comes once, after those that it needs."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._added: set[object] = set()

    def add(self, value: Any) -> str:
        """Returns its name in CUDA."""
        if value in _BUILT_IN:
            return _BUILT_IN[value]
        if value not in self._added and value.__module__ != maths.__name__:
            self._added.add(value)
            lines = list(self._struct(value) if isinstance(value, type) else _Function(self, value).lines())
            self.lines += lines
        return str(value.__name__)

    def _struct(self, kind: type) -> Iterator[str]:
        yield f"struct {kind.__name__} {{"
        for name, hint in typing.get_type_hints(kind).items():
            yield f"    {(_TYPES | _POINTERS).get(hint.__name__) or self.add(hint)} {name}_;"
        yield "};"


class _Function:
    def __init__(self, translation: Translation, function: Callable[..., Any]) -> None:
        self._add, self._function = translation.add, function
        self._unsigned = function.__module__.startswith("darknet_py.formulas")  # whose ints are bits, and wrap

    def _global(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), self._function.__globals__)

    def _is_local(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return self._is_local(node.value)
        return not isinstance(node, ast.Name) or node.id in self._function.__code__.co_varnames

    def _type(self, annotation: ast.expr | None) -> str:
        match annotation:
            case ast.Subscript(slice=ast.Tuple(elts=items)):
                return f"Pack<{len(items)}>"
            case ast.Name(id="int"):
                return "unsigned" if self._unsigned else "int"
        assert annotation
        return (_TYPES | _POINTERS).get(ast.unparse(annotation)) or self._add(self._global(annotation))

    def lines(self) -> Iterator[str]:
        (node,) = ast.parse(inspect.getsource(self._function)).body
        assert isinstance(node, ast.FunctionDef)
        parameters = ", ".join(f"{self._type(argument.annotation)} {argument.arg}_" for argument in node.args.args)
        yield f"__device__ __forceinline__ {self._type(node.returns)} {node.name}({parameters}) {{"
        yield from self._block(node.body[bool(ast.get_docstring(node)) :], {arg.arg for arg in node.args.args})
        yield "}"

    def _block(self, body: Sequence[ast.stmt], outer: set[str]) -> Iterator[str]:
        known = set(outer)
        return (f"    {line}" for statement in body for line in self._statement(statement, known))

    def _statement(self, node: ast.stmt, known: set[str]) -> Iterator[str]:
        value = self._value
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=items)):
                held = [f"held_{node.lineno}_{index}" for index in range(len(items))]
                yield from (f"const auto {name} = {value(item)};" for name, item in zip(held, items, strict=True))
                yield from (self._assignment(*pair, known) for pair in zip(targets, held, strict=True))
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=whole):
                yield f"const auto held_{node.lineno} = {value(whole)};"
                for index, target in enumerate(targets):
                    if ast.unparse(target) != "_":
                        yield self._assignment(target, f"held_{node.lineno}[{index}]", known)
            case ast.Assign(targets=[target], value=item) | ast.AnnAssign(target=target, value=ast.expr() as item):
                yield self._assignment(target, value(item), known)
            case ast.AugAssign(target=target, op=op, value=item):
                yield f"{value(target)} {_OPERATORS[type(op)]}= {value(item)};"
            case ast.If(test=test, body=body, orelse=otherwise):
                yield from (f"if ({value(test)}) {{", *self._block(body, known))
                yield from ("} else {", *self._block(otherwise, known), "}") if otherwise else ("}",)
            case ast.For(target=ast.Name(id=name), iter=ast.Call(func=ast.Name(id="range"), args=[*starts, end])):
                (start,) = map(value, starts or [ast.Constant(0)])
                unrolled = "UNROLLED " * isinstance(end, ast.Constant)  # so that it may index a Pack
                yield f"{unrolled}for (int {name}_ = {start}; {name}_ < {value(end)}; {name}_++) {{"
                yield from (*self._block(node.body, known | {name}), "}")
            case ast.Break():
                yield "break;"
            case ast.Expr(value=item):
                yield f"{value(item)};"
            case ast.Return(value=ast.expr() as item):
                yield f"return {value(item)};"
            case _:
                raise SyntaxError(f"A formula cannot use {ast.unparse(node)}.")

    def _assignment(self, target: ast.expr, value: str, known: set[str]) -> str:
        if isinstance(target, ast.Name) and target.id not in known:
            known.add(target.id)
            return f"auto {target.id}_ = {value};"
        return f"{self._value(target)} = {value};"

    def _value(self, node: ast.expr) -> str:
        value = self._value
        match node:
            case ast.Constant(value=float(number)):
                return f"{number!r}f"
            case ast.Constant(value=int(number)):
                return f"{number}{'u' * self._unsigned}"
            case ast.Name() | ast.Attribute() if not self._is_local(node):
                return value(ast.Constant(self._global(node)))
            case ast.Name(id=name):
                return f"{name}_"
            case ast.Attribute(value=owner, attr=name):
                return f"{value(owner)}.{name}_"
            case ast.Subscript(value=owner, slice=index):
                return f"{value(owner)}[{value(index)}]"
            case ast.Tuple(elts=items):
                return f"Pack<{len(items)}>{{{', '.join(f'float({value(item)})' for item in items)}}}"
            case ast.UnaryOp(op=sign, operand=operand):
                return f"({_OPERATORS[type(sign)]}{value(operand)})"
            case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=int(times))):
                return f"({' * '.join([value(base)] * times)})"
            case ast.BinOp(left=base, op=ast.Pow(), right=power):
                return f"powf({value(base)}, {value(power)})"
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return f"(float({value(left)}) / {value(right)})"
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return f"({value(left)} {_OPERATORS[type(op)]} {value(right)})"
            case ast.BoolOp(op=joint, values=items):
                return f"({f' {_OPERATORS[type(joint)]} '.join(map(value, items))})"
            case ast.IfExp(test=test, body=yes, orelse=no):
                return f"({value(test)} ? {value(yes)} : {value(no)})"
            case ast.Call(func=function, args=arguments, keywords=[]):
                called, items_text = self._global(function), ", ".join(map(value, arguments))
                return f"{self._add(called)}{f'{{{items_text}}}' if hasattr(called, '_fields') else f'({items_text})'}"
        raise SyntaxError(f"A formula cannot use {ast.unparse(node)}.")
