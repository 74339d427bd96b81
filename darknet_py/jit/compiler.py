"""Turns one kernel into an object file that runs without Numba."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba import njit, types
from numba.extending import intrinsic, register_jitable

from darknet_py.jit import product  # noqa: F401  (defines multiply_tile)
from darknet_py.jit.arguments import declared_arguments
from darknet_py.jit.linking import DraftCompiler, linked, optimise
from darknet_py.jit.lowering import FLOATS, I64, INT, numba_type

_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": DraftCompiler,
}
_registered: set[Callable[..., Any]] = set()


def compile_kernel(
    kernel: Callable[..., None], functions: Iterable[Callable[..., Any]], symbol: str, machine: binding.TargetMachine
) -> bytes:
    """`functions` are the kernel and every helper that it reaches."""
    for function in set(functions) - _registered:
        register_jitable(forceinline=not hasattr(function, "outlined"), **_OPTIONS)(function)
        _registered.add(function)
    read_arguments = _reader(numba_type(declared_arguments(kernel)))

    def entry(arguments: int, task: int, scratch: Any) -> None:
        kernel(read_arguments(arguments), task, scratch)

    compiled = njit(types.void(INT, INT, FLOATS), no_cpython_wrapper=True, **_OPTIONS)(entry)
    (result,) = compiled.overloads.values()
    module = linked(result.library, machine)
    for value in (*module.functions, *module.global_variables):
        if value.name == result.fndesc.llvm_func_name:
            value.name = symbol
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    optimise(module, machine)
    return bytes(machine.emit_object(module))


def _reader(kind: Any) -> Any:
    """A function that rebuilds the nested tuple `kind` from the address of its fields, 8 bytes each."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        def read(field: Any, slots: Iterator[int]) -> ir.Value:
            if isinstance(field, types.BaseTuple):
                return context.make_tuple(builder, field, [read(item, slots) for item in field])
            address = builder.add(values[0], I64(next(slots)))
            return builder.load(builder.inttoptr(address, context.get_value_type(field).as_pointer()))

        return read(kind, iter(range(0, 1 << 16, 8)))

    return intrinsic(lambda _, address: (kind(INT), emit))
