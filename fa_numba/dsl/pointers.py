"""Pointers for CPU kernels: arithmetic, atomic counters, and rows of elements whose dtype is a run-time value."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from fa_numba.dsl import target
from fa_numba.dsl.vectors import I32, I64, constant, internal_function, read, steps, write

I8, I16, F32, F64 = ir.IntType(8), ir.IntType(16), ir.FloatType(), ir.DoubleType()
_STORED = {"float16": I16, "bfloat16": I16, "float32": F32, "float64": F64, "bool": I8, "float8_e4m3fn": I8}
_BYTES = {I8: 1, I16: 2, F32: 4, F64: 8}
_PREFETCHED_ROWS = 16  # the processor does not foresee rows that lie pages apart
_CHUNK = 8  # elements that are converted at once


@type_callable(operator.add)
def _type_of_sum(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """As in C, `pointer + n` moves by n elements."""
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@intrinsic
def pointer_like(_: Any, address: Any, model: Any) -> Any:
    """An integer or a pointer, as a pointer to the elements of `model`: another pointer, or a number."""
    kind = model if isinstance(model, types.CPointer) else types.CPointer(model)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(values[0], context.get_value_type(kind))

    return kind(address, model), emit


@intrinsic
def as_integer(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, values: builder.ptrtoint(*values, I64)


@intrinsic
def present(_: Any, optional: Any) -> Any:
    """The value of an optional argument that is known not to be None."""
    return optional.type(
        optional
    ), lambda context, builder, _, values: context.make_helper(builder, optional, *values).data


@intrinsic
def fetch_add(_: Any, counter: Any, amount: Any) -> Any:
    """Add atomically, and return the value from before."""
    return types.int64(counter, types.int64), lambda context, builder, _, values: builder.atomic_rmw(
        "add", *values, "acq_rel"
    )


@intrinsic
def swap_if(_: Any, word: Any, expected: Any, new: Any) -> Any:
    """Atomically replace `expected` with `new`, and return whether it was there."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@intrinsic
def load_acquire(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda context, builder, _, values: builder.load_atomic(*values, "acquire", 8)


@intrinsic
def store_release(_: Any, counter: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.void(counter, types.int64), emit


@intrinsic
def yield_core(_: Any) -> Any:
    """Let another thread run on this core. It may be the one that this thread waits for."""

    def emit(context: Any, builder: Any, *_: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(I32, []), name), [])

    return types.void(), emit


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count)


def _converts_halves() -> bool:
    """Without the instructions, LLVM would call a library function that Python's process may lack."""
    return target.cpu.is_arm or target.cpu.has("f16c")


def widened_elements(builder: Any, stored: Any, dtype: str) -> Any:
    """A vector of stored elements as float32, or float64 if it is that."""
    floats, words = _like(stored, F32), _like(stored, I32)
    if dtype == "bool":
        return builder.uitofp(stored, floats)
    if dtype == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, words), constant(words, 16)), floats)
    if dtype == "float8_e4m3fn":
        return _widened_float8(builder, stored)
    if dtype != "float16":
        return stored
    if _converts_halves():
        return builder.fpext(builder.bitcast(stored, _like(stored, ir.HalfType())), floats)
    bits = builder.shl(builder.sext(stored, words), constant(words, 13))
    moved = builder.and_(bits, constant(words, 0x8FFFE000 - 2**32))  # the sign, and float16's other fields
    finite = builder.fmul(builder.bitcast(moved, floats), constant(floats, 2.0**112))
    exponent = constant(words, 0x0F800000)
    special = builder.bitcast(builder.or_(moved, constant(words, 0x7F800000)), floats)
    return builder.select(builder.icmp_unsigned("==", builder.and_(bits, exponent), exponent), special, finite)


def _widened_float8(builder: Any, stored: Any) -> Any:
    """It goes by way of float16, since arithmetic on subnormal float32 numbers is slow."""
    halves = _like(stored, I16)
    moved = builder.and_(
        builder.shl(builder.sext(stored, halves), constant(halves, 7)), constant(halves, 0xBF80 - 2**16)
    )
    is_nan = builder.icmp_unsigned("==", builder.and_(moved, constant(halves, 0x3F80)), constant(halves, 0x3F80))
    small = widened_elements(builder, builder.select(is_nan, constant(halves, 0x7FFF), moved), "float16")
    return builder.fmul(small, constant(small.type, 2.0**8))


def _narrowed(builder: Any, value: Any, dtype: str) -> Any:
    """A vector rounded to the nearest stored elements, with ties to even."""
    if dtype == "float64":
        return value
    floats, words, halves = (_like(value, element) for element in (F32, I32, I16))
    value = builder.fptrunc(value, floats)
    if dtype == "float32":
        return value
    if dtype == "float16" and _converts_halves():
        return builder.bitcast(builder.fptrunc(value, _like(value, ir.HalfType())), halves)

    def shifted(bits: Any, places: int) -> Any:
        odd = builder.and_(builder.lshr(bits, constant(words, places)), constant(words, 1))
        nearest = builder.add(builder.add(bits, constant(words, 2 ** (places - 1) - 1)), odd)
        return builder.lshr(nearest, constant(words, places))

    bits = builder.bitcast(value, words)
    if dtype == "bfloat16":
        result = shifted(bits, 16)
    else:
        size, half = builder.and_(bits, constant(words, 0x7FFFFFFF)), constant(floats, 0.5)
        normal = shifted(builder.sub(size, constant(words, 112 << 23)), 13)
        # Beside 0.5, float32's spacing is that of float16's subnormal numbers.
        subnormal = builder.bitcast(builder.fadd(builder.bitcast(size, floats), half), words)
        subnormal = builder.sub(subnormal, builder.bitcast(half, words))
        result = builder.select(builder.icmp_unsigned("<", size, constant(words, 113 << 23)), subnormal, normal)
        result = builder.select(
            builder.icmp_unsigned("<", size, constant(words, 143 << 23)), result, constant(words, 0x7C00)
        )
        result = builder.or_(result, builder.lshr(builder.xor(bits, size), constant(words, 16)))
    return builder.trunc(
        builder.select(builder.fcmp_ordered("==", value, value), result, constant(words, 0x7FFF)), halves
    )


def _prefetch(builder: Any, pointer: Any) -> None:
    """It is harmless at any address."""
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, I32(0), I32(2), I32(1)])  # data, to be read, into the L2 cache


def _row_copier(name: str, dtypes: tuple[str, ...], convert: Callable[..., None]) -> Any:
    """A kernel function of (numbers, pitch, elements, row stride, column stride, dtype, rows, columns).

    `numbers` points to float32 or float64 rows. `elements` points to bytes, with strides in bytes and any alignment,
    and `dtype` is an index into `target.DTYPES`.
    """

    @intrinsic
    def copy(_: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> Any:
        def emit(context: Any, outer: Any, _: Any, values: Any) -> None:
            builder = internal_function(outer, name, values)
            numbers, pitch, elements, row_stride, stride, dtype, rows, columns = builder.function.args
            real, ahead = context.get_value_type(a.dtype), builder.mul(row_stride, I64(_PREFETCHED_ROWS))
            for each in (each for each in dtypes if each != "float64" or real == F64):
                with builder.if_then(builder.icmp_signed("==", dtype, I64(target.DTYPES.index(each)))):
                    is_compact = builder.icmp_signed("==", stride, I64(_BYTES[_STORED[each]]))
                    whole = builder.select(is_compact, builder.and_(columns, I64(-_CHUNK)), I64(0))
                    with steps(builder, I64(0), rows, 1) as row:
                        line = builder.gep(numbers, [builder.mul(row, pitch)])
                        stored = builder.gep(elements, [builder.mul(row, row_stride)])
                        for start, stop, count in ((I64(0), whole, _CHUNK), (whole, columns, 1)):
                            with steps(builder, start, stop, count) as column:
                                places = builder.gep(line, [column]), builder.gep(stored, [builder.mul(column, stride)])
                                if count == _CHUNK:
                                    _prefetch(builder, builder.gep(places[1], [ahead]))
                                convert(builder, *places, ir.VectorType(real, count), each)
            builder.ret_void()

        return types.void(a, types.int64, c, *[types.int64] * 5), emit

    return copy


def _read_elements(builder: Any, numbers: Any, elements: Any, kind: Any, dtype: str) -> None:
    stored = read(builder, elements, ir.VectorType(_STORED[dtype], kind.count))
    write(builder, numbers, builder.fpext(widened_elements(builder, stored, dtype), kind))


def _write_elements(builder: Any, numbers: Any, elements: Any, kind: Any, dtype: str) -> None:
    write(builder, elements, _narrowed(builder, read(builder, numbers, kind), dtype))


read_rows = _row_copier("read_rows", target.DTYPES, _read_elements)
write_rows = _row_copier("write_rows", target.DTYPES[:4], _write_elements)
