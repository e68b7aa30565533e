"""Explicit SIMD for kernels: a vector of float32 as wide as this CPU's registers, and raw pointers to load it from.

Each of a vector's `LANES` places is called a lane. LLVM lowers vectors to whatever the CPU has, so a kernel is correct
everywhere. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from distnn.kernels.jit import intrinsic

_chosen = config.CPU_FEATURES  # type: ignore[attr-defined]
_features = (get_host_cpu_features() if _chosen is None else _chosen).split(",")
LANES = 16 if "+avx512f" in _features else 8 if "+avx" in _features else 4
REGISTERS = 32 if "+avx512f" in _features or "+neon" in _features else 16

VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    pass


vector = _VectorType("distnn.vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda context: lambda left, right: vector if left == right == vector else None)
    lower_builtin(function, _VectorType, _VectorType)(lambda _, builder, __, args: getattr(builder, instruction)(*args))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def emit_load(builder: Any, address: Any) -> Any:
    return builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=4)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, VECTOR.as_pointer()), align=4)


def emit_masked_load(builder: Any, address: Any, count: Any) -> Any:
    operands = builder.bitcast(address, VECTOR.as_pointer()), _INT(4), _first_lanes(builder, count)
    return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, *operands, VECTOR(None))


def emit_masked_store(builder: Any, address: Any, value: Any, count: Any) -> None:
    operands = builder.bitcast(address, VECTOR.as_pointer()), _INT(4), _first_lanes(builder, count)
    _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, *operands)


def emit_fence(builder: Any) -> None:
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def emit_at_least(builder: Any, value: Any, floor: Any) -> Any:
    """Emits the greater of the two values. NaN stays NaN."""
    return builder.select(builder.fcmp_ordered("<", value, floor), floor, value)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(function, args)


def _shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(_INTS, lanes))


def _splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, _INT(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", ir.Constant(_INTS, list(range(LANES))), _splat(builder, builder.trunc(count, _INT)))


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """Returns the address of an array's first element. Indexing it skips numba's handling of negative indices."""
    signature = types.CPointer(array.dtype)(array)
    return signature, lambda context, builder, _, args: context.make_array(array)(context, builder, *args).data


@intrinsic
def pointer_at(_: Any, address: Any) -> Any:
    """Returns a pointer to the floats at an address, so that one compiled kernel can take arrays of any layout."""
    signature = types.CPointer(types.float32)(types.intp)
    return signature, lambda _, builder, __, args: builder.inttoptr(args[0], ir.FloatType().as_pointer())


@intrinsic
def advance(_: Any, address: Any, elements: Any) -> Any:
    return address(address, types.intp), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def local(_: Any, example: Any, count: Any) -> Any:
    """Allocates a constant `count` of values like `example` on the stack, or in registers if indices are constant."""
    item = types.unliteral(example)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(context.get_value_type(item), count.literal_value))
        return builder.gep(room, [_INT(0), _INT(0)])

    return types.CPointer(item)(item, count), emit


@intrinsic
def specialized(typing: Any, function: Any, count: Any, code: Any, arguments: Any) -> Any:
    """Calls `function(code, arguments)`, with a copy of it compiled for each constant `code` below `count`."""
    signature = typing.resolve_function_type(function, (types.intp, arguments), {})

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        call = context.get_function(function, signature)
        for constant in map(args[2].type, range(count.literal_value)):
            with builder.if_then(builder.icmp_signed("==", args[2], constant)):
                call(builder, (constant, args[3]))

    return types.void(function, count, types.intp, arguments), emit


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return vector(types.float32), lambda _, builder, __, args: _splat(builder, args[0])


@intrinsic
def load(_: Any, address: Any, index: Any) -> Any:
    return vector(address, types.intp), lambda _, builder, __, args: emit_load(builder, builder.gep(args[0], [args[1]]))


@intrinsic
def store(_: Any, address: Any, index: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        emit_store(builder, builder.gep(args[0], [args[1]]), args[2])

    return types.void(address, types.intp, vector), emit


@intrinsic
def load_first(_: Any, address: Any, index: Any, count: Any) -> Any:
    """Loads at most `count` values, with zeros after them."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        source, result = builder.gep(args[0], [args[1]]), cgutils.alloca_once(builder, VECTOR)
        with builder.if_else(builder.icmp_signed(">=", args[2], args[2].type(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(emit_load(builder, source), result)
            with part:
                builder.store(emit_masked_load(builder, source, args[2]), result)
        return builder.load(result)

    return vector(address, types.intp, types.intp), emit


@intrinsic
def store_first(_: Any, address: Any, index: Any, value: Any, count: Any) -> Any:
    """Stores at most `count` values."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        target = builder.gep(args[0], [args[1]])
        with builder.if_else(builder.icmp_signed(">=", args[3], args[3].type(LANES)), likely=True) as (whole, part):
            with whole:
                emit_store(builder, target, args[2])
            with part:
                emit_masked_store(builder, target, args[2], args[3])

    return types.void(address, types.intp, vector, types.intp), emit


@intrinsic
def prefetch(_: Any, address: Any, index: Any) -> Any:
    """Starts fetching a cache line. The address need not be valid."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        target = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, _INT(0), _INT(2), _INT(1))

    return types.void(address, types.intp), emit


@intrinsic
def fence(_: Any) -> Any:
    """Stops LLVM from unrolling and reordering a loop, which would spill its registers. It emits no instruction."""
    return types.void(), lambda _, builder, *__: emit_fence(builder)


@intrinsic
def settle(_: Any, value: Any) -> Any:
    """Has `value` computed before any later load, so that loads do not spill registers. It emits no instruction."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        # "v" is x86's name for a vector register. LLVM ends the process if the target has none that is wide enough.
        if {16: "+avx512f", 8: "+avx"}.get(LANES) in context.codegen().magic_tuple()[2].split(","):
            builder.asm(ir.FunctionType(ir.VoidType(), [VECTOR]), "", "v", args, side_effect=True)

    return types.void(vector), emit


@intrinsic
def opaque(_: Any, index: Any) -> Any:
    """Returns `index` with its origin hidden, so that LLVM shares it between a tile's rows, not chaining offsets."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(args[0].type, [args[0].type]), "", "=r,0", args, side_effect=False)

    return types.intp(types.intp), emit


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    name = f"llvm.fmuladd.v{LANES}f32"
    return vector(vector, vector, vector), lambda _, builder, __, args: _call(builder, name, VECTOR, *args)


@intrinsic
def at_least(_: Any, value: Any, floor: Any) -> Any:
    return vector(vector, vector), lambda _, builder, __, args: emit_at_least(builder, *args)


@intrinsic
def magnitude(_: Any, value: Any) -> Any:
    return vector(vector), lambda _, builder, __, args: _call(builder, f"llvm.fabs.v{LANES}f32", VECTOR, *args)


@intrinsic
def square_root(_: Any, value: Any) -> Any:
    return vector(vector), lambda _, builder, __, args: _call(builder, f"llvm.sqrt.v{LANES}f32", VECTOR, *args)


@intrinsic
def low_bits_as_exponent(_: Any, value: Any) -> Any:
    """Returns the float whose sign and exponent are the nine lowest bits of `value`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], _INTS), _INTS([23] * LANES)), VECTOR)

    return vector(vector), emit


@intrinsic
def uniform(_: Any, key: Any, index: Any) -> Any:
    """Returns the random numbers from `index` on in the stream with this 64-bit key. They are whole, below 2**24."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        low, high, first = (
            _splat(builder, builder.trunc(part, _INT))
            for part in (args[0], builder.lshr(args[0], args[0].type(32)), args[1])
        )
        bits = builder.add(first, _INTS(list(range(LANES))))
        # The key comes in after the first round, or one key's stream would be another's, shifted.
        for salt, factor in zip((_INTS(None), low, high, _INTS(None)), (0x2C1B3C6D, 0x297A2D39) * 2):
            bits = builder.mul(builder.add(bits, salt), _INTS([factor] * LANES))
            bits = builder.xor(bits, builder.lshr(bits, _INTS([15] * LANES)))
        return builder.sitofp(builder.lshr(bits, _INTS([8] * LANES)), VECTOR)

    return vector(types.int64, types.int64), emit


def _chooser(comparison: str) -> Any:
    @intrinsic
    def choose(_: Any, left: Any, right: Any, if_so: Any, otherwise: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *args[:2]), *args[2:])

        return vector(vector, vector, vector, vector), emit

    return choose


# Lane by lane: `if_so` where the comparison of `left` and `right` holds, else `otherwise`. It never holds for NaN.
where_greater, where_equal = _chooser(">"), _chooser("==")


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        total, half = args[0], LANES
        while half := half // 2:
            total = builder.fadd(total, _shuffle(builder, total, total, [lane ^ half for lane in range(LANES)]))
        return builder.extract_element(total, _INT(0))

    return types.float32(vector), emit


@intrinsic
def transpose_square(_: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> Any:
    """Copies a square of LANES x LANES values, transposed."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        def row(base: Any, pitch: Any, index: int) -> Any:
            return builder.gep(base, [builder.mul(pitch, pitch.type(index))])

        rows, half = [emit_load(builder, row(args[0], args[1], index)) for index in range(LANES)], LANES
        while half := half // 2:
            low = [lane - half + LANES if lane & half else lane for lane in range(LANES)]
            high = [lane + half for lane in low]
            rows = [_shuffle(builder, rows[i & ~half], rows[i | half], high if i & half else low) for i in range(LANES)]
        for index, value in enumerate(rows):
            emit_store(builder, row(args[2], args[3], index), value)

    return types.void(source, types.intp, target, types.intp), emit
