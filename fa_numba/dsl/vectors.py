"""SIMD vectors for CPU kernels: arithmetic, exp and tanh.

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


def shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def llvm_call(builder: Any, name: str, *values: Any) -> Any:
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
            value
            if kind == result
            else broadcast(builder, context.cast(builder, value, kind, result.dtype), result.lanes)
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
    return llvm_call(builder, "fmuladd", a, b, c)


def _exp_parts(builder: Any, x: Any) -> tuple[Any, Any, Any]:
    """2**n, r and (e**r - 1) / r, where x = n ln 2 + r. Where e**x would be subnormal, 2**n is exactly 0."""
    kind, single = x.type, x.type.element == ir.FloatType()
    mantissa, bias, degree, integer = (23, 127, 5, I32) if single else (52, 1023, 11, I64)
    x = _larger(builder, constant(kind, -bias * math.log(2)), x)
    rounder = constant(kind, 1.5 * 2**mantissa + bias)  # adding it leaves n + bias in the lowest bits
    rounded = llvm_call(builder, "fmuladd", x, constant(kind, 1 / math.log(2)), rounder)
    r = llvm_call(builder, "fmuladd", builder.fsub(rounded, rounder), constant(kind, -math.log(2)), x)
    fit = np.polynomial.Chebyshev.interpolate(lambda r: np.expm1(r) / r, degree, (-math.log(2) / 2, math.log(2) / 2))
    series, *rest = (constant(kind, float(each)) for each in fit.convert(kind=np.polynomial.Polynomial).coef[::-1])
    for coefficient in rest:
        series = llvm_call(builder, "fmuladd", series, r, coefficient)
    integers = ir.VectorType(integer, kind.count)
    return (
        builder.bitcast(builder.shl(builder.bitcast(rounded, integers), constant(integers, mantissa)), kind),
        r,
        series,
    )


def _exp(builder: Any, x: Any) -> Any:
    """Within about one rounding for x up to 88. It is exactly 1 at 0, and exactly 0 at minus infinity."""
    power, r, series = _exp_parts(builder, x)
    return builder.fmul(llvm_call(builder, "fmuladd", series, r, constant(x.type, 1)), power)


def _tanh(builder: Any, x: Any) -> Any:
    """From e**(-2|x|) - 1, which keeps its relative accuracy near 0."""
    power, r, series = _exp_parts(builder, builder.fmul(llvm_call(builder, "fabs", x), constant(x.type, -2)))
    expm1 = llvm_call(builder, "fmuladd", builder.fmul(series, r), power, builder.fsub(power, constant(x.type, 1)))
    return llvm_call(builder, "copysign", builder.fdiv(expm1, builder.fadd(expm1, constant(x.type, 2))), x)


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
    return kind(kind.dtype, pointer), lambda context, builder, _, values: broadcast(builder, values[0], kind.lanes)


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
        old, new = (broadcast(builder, value, vector.lanes) for value in values[1:])
        return builder.select(builder.fcmp_ordered("==", values[0], old), new, values[0])

    return vector(vector, vector.dtype, vector.dtype), emit


@intrinsic
def only_lanes(_: Any, vector: Any, start: Any, stop: Any, other: Any) -> Any:
    """The vector with `other` in each lane outside `range(start, stop)`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start, stop, other = (broadcast(builder, value, vector.lanes) for value in values[1:])
        lane = ir.Constant(start.type, list(range(vector.lanes)))
        inside = builder.and_(builder.icmp_signed(">=", lane, start), builder.icmp_signed("<", lane, stop))
        return builder.select(inside, values[0], other)

    return vector(vector, types.int32, types.int32, vector.dtype), emit


@intrinsic
def largest_lane(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.extract_element(folded(builder, values[0], 1, _larger), I32(0))

    return vector.dtype(vector), emit


def folded(builder: Any, value: Any, lanes: int, combine: Callable[..., Any]) -> Any:
    """Combine a vector's halves until it has this many lanes."""
    while (half := value.type.count // 2) >= lanes:
        value = combine(builder, *(shuffle(builder, value, value, range(first, first + half)) for first in (0, half)))
    return value
