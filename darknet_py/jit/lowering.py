"""Teaches Numba the types and functions that `simd.py` and `formulas/maths.py` declare."""

import functools
import operator
import sys
import typing
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model, typeof_impl

from darknet_py.formulas import maths
from darknet_py.jit import simd
from darknet_py.jit.simd import LANES

I1, I32, I64, F32 = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()
VECTOR_IR, MASK_IR, INDICES_IR = (ir.VectorType(item, LANES) for item in (F32, I1, I32))
LANE_NUMBERS = ir.Constant(INDICES_IR, list(range(LANES)))
FUSE = ("contract",)  # allows FMA; the other fast-math flags would delete NaN checks


class RegisterType(types.Type):
    def __init__(self, name: str, ir_type: ir.Type) -> None:
        super().__init__(name)
        self.ir_type = ir_type


@register_model(RegisterType)
class RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RegisterType) -> None:
        super().__init__(manager, kind, kind.ir_type)


VECTOR, MASK = RegisterType("vector", VECTOR_IR), RegisterType("mask", MASK_IR)
BITS = RegisterType("bits", INDICES_IR)
FLOATS = types.CPointer(types.float32)
LONGS = types.CPointer(types.int64)
INT = types.int64
POINTERS = {
    simd.Floats: FLOATS,
    simd.Longs: LONGS,
    simd.Ints: types.CPointer(types.int32),
    simd.Bytes: types.CPointer(types.uint8),
}
Emitter = Callable[..., Any]


def numba_type(hint: Any) -> Any:
    if typing.get_origin(hint) is tuple:
        return types.BaseTuple.from_types([numba_type(item) for item in typing.get_args(hint)])
    if issubclass(hint, tuple):
        return types.BaseTuple.from_types([numba_type(item) for item in typing.get_type_hints(hint).values()], hint)
    return POINTERS.get(hint) or {int: INT, bool: INT, float: types.float64}[hint]


def define(function: Any, result: Any, *parameters: Any) -> Callable[[Emitter], Emitter]:
    """Gives `function` one signature, whose code is `emit(builder, *values)`."""

    def register(emit: Emitter) -> Emitter:
        class Template(AbstractTemplate):
            key = function

            def generic(self, arguments: Any, keywords: Any) -> Any:
                fits = len(arguments) == len(parameters) and all(
                    _fits(given, wanted) for given, wanted in zip(arguments, parameters, strict=True)
                )
                return signature(result, *parameters) if fits else None

        def lower(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else value

        infer_global(function)(Template)
        lower_builtin(function, *parameters)(lower)
        return emit

    return register


def _fits(given: Any, wanted: Any) -> bool:
    """Any number converts to any other."""
    numbers = types.Number | types.Boolean
    return given == wanted or (isinstance(given, numbers) and isinstance(wanted, numbers))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def constant(value: float, kind: ir.VectorType = VECTOR_IR) -> ir.Constant:
    return ir.Constant(kind, [value] * LANES)


@define(simd.splat, VECTOR, types.float32)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(INDICES_IR, None))


# Pointers and memory.

for _pointer in POINTERS.values():
    define(operator.add, _pointer, _pointer, INT)(lambda builder, start, items: builder.gep(start, [items]))
    define(bool, types.boolean, _pointer)(cgutils.is_not_null)
    define(operator.not_, types.boolean, _pointer)(cgutils.is_null)
define(simd.no_floats, FLOATS)(lambda builder: ir.Constant(F32.as_pointer(), None))
define(simd.as_ints, POINTERS[simd.Ints], FLOATS)(lambda builder, space: builder.bitcast(space, I32.as_pointer()))


@define(simd.unrelated, FLOATS, FLOATS)
def unrelated(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)


def _vector_address(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.bitcast(pointer, VECTOR_IR.as_pointer())


@define(simd.load, VECTOR, FLOATS)
def load(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return builder.load(_vector_address(builder, source), align=4)


@define(simd.store, types.void, FLOATS, VECTOR)
def store(builder: ir.IRBuilder, target: ir.Value, value: ir.Value, mask: ir.Value | None = None) -> None:
    address = _vector_address(builder, target)
    if mask is None:
        builder.store(value, address, align=4)
    else:
        call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, I32(4), mask)


def whole_or_masked(builder: ir.IRBuilder, count: ir.Value, whole: Emitter, masked: Emitter) -> None:
    """Masks are slow before AVX-512 and not free on it, so a whole vector takes a plain access."""
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES))) as (if_whole, if_part):
        with if_whole:
            whole()
        with if_part:
            masked(builder.icmp_signed("<", LANE_NUMBERS, splat(builder, builder.trunc(count, I32))))


@define(simd.load_part, VECTOR, FLOATS, INT)
def _load_part(builder: ir.IRBuilder, source: ir.Value, count: ir.Value) -> ir.Value:
    result = cgutils.alloca_once(builder, VECTOR_IR)

    def masked(mask: ir.Value) -> None:
        arguments = _vector_address(builder, source), I32(4), mask, constant(0.0)
        builder.store(call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR_IR, *arguments), result)

    whole_or_masked(builder, count, lambda: builder.store(load(builder, source), result), masked)
    return builder.load(result)


@define(simd.load_four_bytes, VECTOR, POINTERS[simd.Bytes])
def _load_four_bytes(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    four = builder.load(builder.bitcast(source, ir.VectorType(ir.IntType(8), 4).as_pointer()), align=1)
    floats = builder.uitofp(four, ir.VectorType(F32, 4))
    order = ir.Constant(INDICES_IR, [min(lane, 4) for lane in range(LANES)])
    return builder.shuffle_vector(floats, ir.Constant(floats.type, None), order)


_HALVES_IR = ir.VectorType(ir.HalfType(), LANES)


@define(simd.load_halves, VECTOR, FLOATS)
def _load_halves(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    if not simd.HAS_HALVES:  # no plan asks for it then, and LLVM would call a library that is not there
        return constant(0.0)
    return builder.fpext(builder.load(builder.bitcast(source, _HALVES_IR.as_pointer()), align=4), VECTOR_IR)


@define(simd.store_halves, types.void, FLOATS, VECTOR)
def _store_halves(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> None:
    if simd.HAS_HALVES:
        builder.store(builder.fptrunc(value, _HALVES_IR), builder.bitcast(target, _HALVES_IR.as_pointer()), align=4)


@define(simd.store_part, types.void, FLOATS, VECTOR, INT)
def _store_part(builder: ir.IRBuilder, target: ir.Value, value: ir.Value, count: ir.Value) -> None:
    write = functools.partial(store, builder, target, value)
    whole_or_masked(builder, count, write, write)


@define(simd.local_vectors, FLOATS)
def _local_vectors(builder: ir.IRBuilder) -> ir.Value:
    with builder.goto_entry_block():
        space = builder.alloca(ir.ArrayType(VECTOR_IR, simd.LOCAL_VECTORS))
    return builder.bitcast(space, F32.as_pointer())


@define(simd.prefetch, types.void, FLOATS)
def prefetch(builder: ir.IRBuilder, source: ir.Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), source, I32(0), I32(2), I32(1))  # read, into L2, data


@define(simd.load_repeated, VECTOR, FLOATS, INT)
def _load_repeated(builder: ir.IRBuilder, source: ir.Value, count: ir.Value) -> ir.Value:
    result = constant(0.0)
    for size in (1 << power for power in range(LANES.bit_length())):  # LLVM keeps only the one that is selected
        kind = ir.IntType(64) if size == 2 else F32  # a pair as one item, which has a broadcast of its own
        items = ir.VectorType(kind, 1 if size == 2 else size)
        part = builder.load(builder.bitcast(source, items.as_pointer()), align=4)
        order = [i % items.count for i in range(LANES // size * items.count)]
        whole = builder.shuffle_vector(part, part, ir.Constant(ir.VectorType(I32, len(order)), order))
        result = builder.select(builder.icmp_signed("==", count, I64(size)), builder.bitcast(whole, VECTOR_IR), result)
    return result


@define(simd.interleave, VECTOR, VECTOR, VECTOR)
def _interleave(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, start: int = 0) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(INDICES_IR, [start + i // 2 + i % 2 * LANES for i in range(LANES)]))


@define(simd.add_neighbours, VECTOR, VECTOR, VECTOR)
def _add_neighbours(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    orders = (ir.Constant(INDICES_IR, list(range(start, 2 * LANES, 2))) for start in (0, 1))
    return builder.fadd(*(builder.shuffle_vector(a, b, order) for order in orders))


@define(simd.transpose_square, types.void, FLOATS)
def _transpose_square(builder: ir.IRBuilder, block: ir.Value) -> None:
    places = [builder.gep(block, [I64(row * LANES)]) for row in range(LANES)]
    rows, half = [load(builder, place) for place in places], LANES // 2
    for _ in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles make a transposition
        rows = [_interleave(builder, rows[i], rows[i + half], start) for i in range(half) for start in (0, half)]
    for place, row in zip(places, rows, strict=True):
        store(builder, place, row)


# Arithmetic.


def _define_binary(function: Any, result: Any, emit: Emitter) -> None:
    for operands in ((VECTOR, VECTOR), (VECTOR, types.float32), (types.float32, VECTOR)):
        define(function, result, *operands)(lambda builder, a, b: emit(builder, splat(builder, a), splat(builder, b)))


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    for _function in (getattr(operator, _name), getattr(operator, "i" + _name)):
        _define_binary(_function, VECTOR, lambda builder, a, b, op=_instruction: getattr(builder, op)(a, b, flags=FUSE))
for _name, _relation in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")):
    _define_binary(getattr(operator, _name), MASK, lambda builder, a, b, op=_relation: builder.fcmp_ordered(op, a, b))
define(operator.neg, VECTOR, VECTOR)(lambda builder, x: builder.fneg(x))

for _yes in (VECTOR, types.float32):
    for _no in (VECTOR, types.float32):
        define(maths.where, VECTOR, MASK, _yes, _no)(
            lambda b, mask, yes, no: b.select(mask, splat(b, yes), splat(b, no))
        )
define(maths.where, types.float64, types.boolean, types.float64, types.float64)(ir.IRBuilder.select)

for _function, _name in ((maths.log, "log"), (maths.sqrt, "sqrt"), (maths.floor, "floor"), (maths.absolute, "fabs")):
    define(_function, VECTOR, VECTOR)(lambda b, x, name=_name: call(b, f"llvm.{name}.v{LANES}f32", x.type, x))
    define(_function, types.float64, types.float64)(lambda b, x, name=_name: call(b, f"llvm.{name}.f64", x.type, x))

define(simd.counting, BITS, types.uint32)(lambda builder, start: builder.add(splat(builder, start), LANE_NUMBERS))
define(float, VECTOR, BITS)(lambda builder, bits: builder.sitofp(bits, VECTOR_IR))  # for those below 2^31
for _name, _instruction in (("xor", "xor"), ("and_", "and_"), ("rshift", "lshr"), ("mul", "mul")):
    for _other in (BITS, types.uint32):
        define(getattr(operator, _name), BITS, BITS, _other)(
            lambda builder, a, b, op=_instruction: getattr(builder, op)(a, splat(builder, b))
        )


def _saturate(builder: ir.IRBuilder, x: ir.Value, number: Emitter) -> ir.Value:
    x = builder.select(builder.fcmp_ordered("<", x, number(-87.0)), number(-87.0), x)
    return builder.select(builder.fcmp_ordered(">", x, number(88.0)), number(88.0), x)


define(maths.exp, types.float64, types.float64)(lambda b, x: call(b, "llvm.exp.f64", x.type, _saturate(b, x, x.type)))


@define(maths.exp, VECTOR, VECTOR)
def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its Taylor series. libm would take one lane at a time."""

    def multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return builder.fadd(builder.fmul(a, b, flags=FUSE), c, flags=FUSE)

    x, rounder = _saturate(builder, x, constant), constant(1.5 * 2**23 + 127)  # leaves n + 127 in the low bits
    biased = multiply_add(x, constant(1.4426950408889634), rounder)
    n = builder.fsub(biased, rounder)
    r = multiply_add(n, constant(2.1219444005469057e-4), multiply_add(n, constant(-0.693359375), x))
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(series, r, constant(1 / factorial))
    power = builder.shl(builder.bitcast(biased, INDICES_IR), constant(23, INDICES_IR))
    return builder.fmul(series, builder.bitcast(power, VECTOR_IR))


@define(simd.pair_up, VECTOR, VECTOR, VECTOR, VECTOR)
def _pair_up(builder: ir.IRBuilder, low: ir.Value, high: ir.Value, factor: ir.Value) -> ir.Value:
    def rounded(x: ir.Value) -> ir.Value:  # adding 1.5 * 2^23 leaves the nearest integer in the low bits
        biased = builder.fadd(builder.fmul(x, factor, flags=FUSE), constant(1.5 * 2**23), flags=FUSE)
        return builder.bitcast(biased, INDICES_IR)

    halves = (
        builder.and_(rounded(low), constant(0xFFFF, INDICES_IR)),
        builder.shl(rounded(high), constant(16, INDICES_IR)),
    )
    return builder.bitcast(builder.or_(*halves), VECTOR_IR)


@define(simd.unpair, VECTOR, VECTOR, types.boolean)
def _unpair(builder: ir.IRBuilder, words: ir.Value, upper: ir.Value) -> ir.Value:
    bits, sixteen = builder.bitcast(words, INDICES_IR), constant(16, INDICES_IR)
    return builder.sitofp(builder.ashr(builder.select(upper, bits, builder.shl(bits, sixteen)), sixteen), VECTOR_IR)


@define(simd.sum_lanes, types.float32, VECTOR)
def _sum_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(0.0), value)


@define(simd.largest_lane, types.float32, VECTOR)
def _largest_lane(builder: ir.IRBuilder, sizes: ir.Value) -> ir.Value:
    bits = builder.bitcast(sizes, INDICES_IR)  # which are in the same order
    return builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{LANES}i32", I32, bits), F32)


@typeof_impl.register(simd.FormulaTable)
def _table_type(table: simd.FormulaTable, _: Any) -> Any:
    return types.Tuple([cpu_target.typing_context.resolve_value_type(function) for function in table])


@infer_global(simd.call_numbered)
class _CallNumbered(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        return signature(VECTOR, arguments[0], INT, *arguments[2:])


@lower_builtin(simd.call_numbered, types.VarArg(types.Any))
def _call_numbered(context: Any, builder: ir.IRBuilder, call_signature: Any, values: Any) -> ir.Value:
    result, end = cgutils.alloca_once(builder, VECTOR_IR), builder.append_basic_block()
    switch = builder.switch(values[1], end)
    for number, function in enumerate(call_signature.args[0]):
        switch.add_case(I64(number), case := builder.append_basic_block())
        builder.position_at_end(case)
        formula = function.get_call_type(context.typing_context, call_signature.args[2:], {})
        builder.store(context.get_function(function, formula)(builder, values[2:]), result)
        builder.branch(end)
    builder.position_at_end(end)
    return builder.load(result)


@infer_global(simd.load_record)
class _LoadRecord(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        kind = arguments[0].instance_class
        return signature(types.NamedUniTuple(types.float32, len(kind._fields), kind), arguments[0], FLOATS)


@lower_builtin(simd.load_record, types.NamedTupleClass, FLOATS)
def _load_record(context: Any, builder: ir.IRBuilder, call_signature: Any, values: Any) -> ir.Value:
    kind = call_signature.return_type
    return context.make_tuple(builder, kind, [builder.load(builder.gep(values[1], [I64(i)])) for i in range(len(kind))])


# Threads.

define(simd.atomic_add, INT, LONGS, INT)(lambda builder, at, amount: builder.atomic_rmw("add", at, amount, "seq_cst"))
define(simd.atomic_swap, INT, LONGS, INT)(lambda builder, at, value: builder.atomic_rmw("xchg", at, value, "seq_cst"))
define(simd.atomic_read, INT, LONGS)(lambda builder, at: builder.load_atomic(at, "acquire", 8))
define(simd.spin, types.void)(lambda builder: simd.X86 and call(builder, "llvm.x86.sse2.pause", ir.VoidType()))
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
define(simd.yield_thread, types.void)(lambda builder: call(builder, _YIELD, I32))


@define(simd.swap_float_mode, INT, INT)
def _swap_float_mode(builder: ir.IRBuilder, mode: ir.Value) -> ir.Value:
    old, new = (cgutils.alloca_once_value(builder, builder.trunc(mode, I32)) for _ in range(2))
    if simd.X86:
        call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), old)
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), new)
    return builder.zext(builder.load(old), I64)


@define(simd.call_kernel, INT, INT, INT, INT, FLOATS)
def _call_kernel(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    # Numba's own convention: places for the result and for an exception come first, and a status returns.
    arguments = (cgutils.alloca_once(builder, I64), cgutils.alloca_once(builder, I64), *arguments)
    function = builder.inttoptr(address, ir.FunctionType(I32, [value.type for value in arguments]).as_pointer())
    return builder.sext(builder.call(function, arguments), I64)


@define(simd.call_c, types.void, INT, INT, INT)
def _call_c(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64, I64]).as_pointer()), arguments)
