"""SIMD vectors for CPU kernels: arithmetic, exp, tanh, transposition and the matmul micro-kernel.

A vector holds `lanes_of(pointer)` float32 or float64 numbers. It takes `+`, `-`, `*` and `/` with vectors and scalars.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fa_numba.dsl import target

I32, I64 = ir.IntType(32), ir.IntType(64)
FEWEST_ROWS = 4  # of a matmul's step. Fewer independent sums would wait for each other's latency


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = target.cpu.vector_bytes * 8 // dtype.bitwidth
        self.llvm = ir.VectorType(ir.FloatType() if dtype == types.float32 else ir.DoubleType(), self.lanes)
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


def constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count if isinstance(kind, ir.VectorType) else value)


def read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def internal_function(builder: Any, name: str, values: Sequence[Any]) -> Any:
    """Call a new function with `values`, and return a builder for its body. Its loops get all the registers."""
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    function = ir.Function(builder.module, kind, builder.module.get_unique_name(name))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder.call(function, values)
    return ir.IRBuilder(function.append_basic_block())


@contextmanager
def steps(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """Emit `for index in range(start, stop, step)`."""
    with cgutils.for_range_slice(builder, start, stop, I64(step)) as (index, _):
        yield index


def _shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, I32(0))
    return _shuffle(builder, first, first, [0] * lanes)


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), values)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _elementwise(function: Any, arity: int, emit: Callable[..., Any]) -> None:
    """Define `function` for vectors. A scalar operand is cast to the vector's precision, and goes to every lane."""

    def result_of(*operands: Any) -> Vector | None:
        return next((operand for operand in operands if isinstance(operand, Vector)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        result = signature.return_type
        operands = [
            value if kind == result else _splat(builder, context.cast(builder, value, kind, result.dtype), result.lanes)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    typers = {1: lambda a: result_of(a), 2: lambda a, b: result_of(a, b), 3: lambda a, b, c: result_of(a, b, c)}
    type_callable(function)(lambda _: typers[arity])
    for kinds in (
        [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)] if arity == 2 else [(Vector,) * arity]
    ):
        lower_builtin(function, *kinds)(lower)


def _vector_function(emit: Callable[..., Any]) -> Any:
    """Make a kernel function of vectors from one that takes a builder and their LLVM values."""
    _elementwise(emit, emit.__code__.co_argcount - 1, emit)
    return emit


_elementwise(operator.add, 2, ir.IRBuilder.fadd)
_elementwise(operator.sub, 2, ir.IRBuilder.fsub)
_elementwise(operator.mul, 2, ir.IRBuilder.fmul)
_elementwise(operator.truediv, 2, ir.IRBuilder.fdiv)


@_vector_function
def larger(builder: Any, a: Any, b: Any) -> Any:
    """The maximum in each lane, or `b` where either is NaN. It is one instruction on x86."""
    return _larger(builder, a, b)


@_vector_function
def smaller(builder: Any, a: Any, b: Any) -> Any:
    """The minimum in each lane, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_vector_function
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _llvm(builder, "fmuladd", a, b, c)


def _exp_parts(builder: Any, x: Any) -> tuple[Any, Any, Any]:
    """2**n, r and (e**r - 1) / r, where x = n ln 2 + r. Where e**x would be subnormal, 2**n is exactly 0."""
    kind, single = x.type, x.type.element == ir.FloatType()
    mantissa, bias, degree, integer = (23, 127, 5, I32) if single else (52, 1023, 11, I64)
    x = _larger(builder, constant(kind, -bias * math.log(2)), x)
    rounder = constant(kind, 1.5 * 2**mantissa + bias)  # adding it leaves n + bias in the lowest bits
    rounded = _llvm(builder, "fmuladd", x, constant(kind, 1 / math.log(2)), rounder)
    r = _llvm(builder, "fmuladd", builder.fsub(rounded, rounder), constant(kind, -math.log(2)), x)
    fit = np.polynomial.Chebyshev.interpolate(lambda r: np.expm1(r) / r, degree, (-math.log(2) / 2, math.log(2) / 2))
    series, *rest = (constant(kind, float(each)) for each in fit.convert(kind=np.polynomial.Polynomial).coef[::-1])
    for coefficient in rest:
        series = _llvm(builder, "fmuladd", series, r, coefficient)
    integers = ir.VectorType(integer, kind.count)
    return (
        builder.bitcast(builder.shl(builder.bitcast(rounded, integers), constant(integers, mantissa)), kind),
        r,
        series,
    )


def _exp(builder: Any, x: Any) -> Any:
    """Within about one rounding for x up to 88. It is exactly 1 at 0, and exactly 0 at minus infinity."""
    power, r, series = _exp_parts(builder, x)
    return builder.fmul(_llvm(builder, "fmuladd", series, r, constant(x.type, 1)), power)


def _tanh(builder: Any, x: Any) -> Any:
    """From e**(-2|x|) - 1, which keeps its relative accuracy near 0."""
    power, r, series = _exp_parts(builder, builder.fmul(_llvm(builder, "fabs", x), constant(x.type, -2)))
    expm1 = _llvm(builder, "fmuladd", builder.fmul(series, r), power, builder.fsub(power, constant(x.type, 1)))
    return _llvm(builder, "copysign", builder.fdiv(expm1, builder.fadd(expm1, constant(x.type, 2))), x)


_elementwise(math.exp, 1, _exp)
_elementwise(math.tanh, 1, _tanh)


@intrinsic
def lanes_of(_: Any, pointer: Any) -> Any:
    """The count of such elements in a vector, as a constant."""
    return types.int64(pointer), lambda *_: I64(Vector(pointer.dtype).lanes)


@intrinsic
def splat(_: Any, value: Any, pointer: Any) -> Any:
    """A vector of the pointer's elements, with `value` in every lane."""
    kind = Vector(pointer.dtype)
    return kind(kind.dtype, pointer), lambda context, builder, _, values: _splat(builder, values[0], kind.lanes)


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    kind = Vector(pointer.dtype)
    return kind(pointer), lambda context, builder, _, values: read(builder, values[0], kind.llvm)


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, Vector(pointer.dtype)), lambda context, builder, _, values: write(builder, *values)


@intrinsic
def replaced(_: Any, vector: Any, old: Any, new: Any) -> Any:
    """The vector with `new` in each lane that equals `old`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        old, new = (_splat(builder, value, vector.lanes) for value in values[1:])
        return builder.select(builder.fcmp_ordered("==", values[0], old), new, values[0])

    return vector(vector, vector.dtype, vector.dtype), emit


@intrinsic
def only_lanes(_: Any, vector: Any, start: Any, stop: Any, other: Any) -> Any:
    """The vector with `other` in each lane outside `range(start, stop)`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start, stop, other = (_splat(builder, value, vector.lanes) for value in values[1:])
        lane = ir.Constant(start.type, list(range(vector.lanes)))
        inside = builder.and_(builder.icmp_signed(">=", lane, start), builder.icmp_signed("<", lane, stop))
        return builder.select(inside, values[0], other)

    return vector(vector, types.int32, types.int32, vector.dtype), emit


def _register_of(pointer: Any) -> Any:
    """At most eight lanes, so that a square of them fits the registers."""
    lanes = min(target.cpu.register_bytes * 8 // pointer.dtype.bitwidth, 8)
    return ir.VectorType(Vector(pointer.dtype).llvm.element, lanes)


def _exchanged(builder: Any, a: Any, b: Any, size: int) -> tuple[Any, Any]:
    """Swap the odd groups of `size` lanes of `a` with the even groups of `b`."""
    count = a.type.count
    low = [lane - size + count if lane & size else lane for lane in range(count)]
    return _shuffle(builder, a, b, low), _shuffle(builder, a, b, [lane + size for lane in low])


@intrinsic
def transpose(_: Any, result: Any, result_pitch: Any, source: Any, pitch: Any, rows: Any, columns: Any) -> Any:
    """`result[column, row] = source[row, column]`. Both extents are rounded up, to at most a multiple of 8."""
    register = _register_of(source)

    def emit(context: Any, outer: Any, _: Any, values: Any) -> None:
        builder, side = internal_function(outer, "transpose", values), register.count
        result, result_pitch, source, pitch, rows, columns = builder.function.args

        def at(pointer: Any, pitch: Any, row: Any, extra: int, column: Any) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(builder.add(row, I64(extra)), pitch), column)])

        with steps(builder, I64(0), rows, side) as row, steps(builder, I64(0), columns, side) as column:
            square = [read(builder, at(source, pitch, row, n, column), register) for n in range(side)]
            for size in (1 << bit for bit in range(side.bit_length() - 1)):
                for n in (n for n in range(side) if not n & size):
                    square[n], square[n + size] = _exchanged(builder, square[n], square[n + size], size)
            for n, line in enumerate(square):
                write(builder, at(result, result_pitch, column, n, row), line)
        builder.ret_void()

    return types.void(result, types.int64, source, types.int64, types.int64, types.int64), emit


@intrinsic
def matmul(_: Any, c: Any, a: Any, b: Any, rows: Any, depth: Any, keep: Any) -> Any:
    """`c[r] = keep * c[r] + sum(a[r, t] * b[t] for t in range(depth))`, where `c[r]` and `b[t]` are vectors.

    `c` and `b` are (pointer, pitch), and `a` is (pointer, step of r, step of t). With `keep` None, `c` is not read.
    Up to three rows past `rows` are computed too, so `a` and `c` need room for them.
    """
    vector, most = Vector(c[0].dtype), target.cpu.matmul_rows
    c, a, b = (types.Tuple([each[0], *[types.int64] * (len(each) - 1)]) for each in (c, a, b))

    def emit(context: Any, outer: Any, _: Any, values: Any) -> None:
        operands = [part for value in values[:3] for part in cgutils.unpack_tuple(outer, value)]
        builder = internal_function(outer, "matmul", [*operands, *values[3 : 5 + (keep == vector)]])
        c, c_pitch, a, a_row, a_step, b, b_pitch, rows, depth, *factor = builder.function.args

        def at(pointer: Any, index: Any, step: Any) -> Any:
            return builder.gep(pointer, [builder.mul(index, step)])

        def multiply(first: Any, count: int) -> None:
            numbers = [builder.add(first, I64(n)) for n in range(count)]
            sums = [cgutils.alloca_once_value(builder, constant(vector.llvm, 0)) for _ in numbers]
            with steps(builder, I64(0), depth, 1) as t:
                line = read(builder, at(b, t, b_pitch), vector.llvm)
                for r, total in zip(numbers, sums, strict=True):
                    scalar = _splat(builder, builder.load(at(at(a, r, a_row), t, a_step)), vector.lanes)
                    builder.store(_llvm(builder, "fmuladd", scalar, line, builder.load(total)), total)
            for r, total in zip(numbers, sums, strict=True):
                place, result = at(c, r, c_pitch), builder.load(total)
                if factor:
                    result = _llvm(builder, "fmuladd", read(builder, place, vector.llvm), factor[0], result)
                write(builder, place, result)

        # Steps of the most rows, and then one or two short ones for what they would not fill.
        short_rows = cgutils.alloca_once_value(builder, I64(0))
        with steps(builder, I64(0), builder.sub(rows, I64(FEWEST_ROWS)), most) as first:
            left = builder.sub(rows, first)
            two_short = builder.and_(
                *(builder.icmp_signed(*each) for each in ((">", left, I64(most)), ("<=", left, I64(8))))
            )
            with builder.if_then(builder.not_(two_short)):
                multiply(first, most)
                builder.store(builder.add(first, I64(most)), short_rows)
        with steps(builder, builder.load(short_rows), rows, FEWEST_ROWS) as first:
            multiply(first, FEWEST_ROWS)
        builder.ret_void()

    return types.void(c, a, b, types.int64, types.int64, keep), emit
