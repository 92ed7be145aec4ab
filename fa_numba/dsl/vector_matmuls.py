"""The micro-kernels of the CPU: a matmul, dot products, and transposition. Pitches and steps count elements."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fa_numba.dsl import target
from fa_numba.dsl.vectors import (
    I64,
    Vector,
    broadcast,
    constant,
    folded,
    internal_function,
    llvm_call,
    read,
    shuffle,
    steps,
    write,
)

FEWEST_ROWS = 4  # of a matmul's step. Fewer independent sums would wait for each other's latency
_DOTS = 8  # products that are summed at once


def _register_of(pointer: Any) -> Any:
    """At most eight lanes, so that a square of them fits the registers."""
    lanes = min(target.cpu.register_bytes * 8 // pointer.dtype.bitwidth, 8)
    return ir.VectorType(Vector(pointer.dtype).llvm.element, lanes)


def _element(builder: Any, pointer: Any, pitch: Any, row: Any, more_rows: int, column: Any) -> Any:
    return builder.gep(pointer, [builder.add(builder.mul(builder.add(row, I64(more_rows)), pitch), column)])


def _exchanged(builder: Any, a: Any, b: Any, size: int) -> tuple[Any, Any]:
    """Swap the odd groups of `size` lanes of `a` with the even groups of `b`."""
    count = a.type.count
    low = [lane - size + count if lane & size else lane for lane in range(count)]
    return shuffle(builder, a, b, low), shuffle(builder, a, b, [lane + size for lane in low])


@intrinsic
def transpose(_: Any, result: Any, result_pitch: Any, source: Any, pitch: Any, rows: Any, columns: Any) -> Any:
    """`result[column, row] = source[row, column]`. Both extents are rounded up, to at most a multiple of 8."""
    register = _register_of(source)

    def emit(context: Any, outer: Any, _: Any, values: Any) -> None:
        builder, side = internal_function(outer, "transpose", values), register.count
        result, result_pitch, source, pitch, rows, columns = builder.function.args

        with steps(builder, I64(0), rows, side) as row, steps(builder, I64(0), columns, side) as column:
            square = [read(builder, _element(builder, source, pitch, row, n, column), register) for n in range(side)]
            for size in (1 << bit for bit in range(side.bit_length() - 1)):
                for n in (n for n in range(side) if not n & size):
                    square[n], square[n + size] = _exchanged(builder, square[n], square[n + size], size)
            for n, line in enumerate(square):
                write(builder, _element(builder, result, result_pitch, column, n, row), line)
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
                    scalar = broadcast(builder, builder.load(at(at(a, r, a_row), t, a_step)), vector.lanes)
                    builder.store(llvm_call(builder, "fmuladd", scalar, line, builder.load(total)), total)
            for r, total in zip(numbers, sums, strict=True):
                place, result = at(c, r, c_pitch), builder.load(total)
                if factor:
                    result = llvm_call(builder, "fmuladd", read(builder, place, vector.llvm), factor[0], result)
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


@intrinsic
def dot_products(_: Any, c: Any, a: Any, b: Any, rows: Any, columns: Any, depth: Any) -> Any:
    """`c[r, j] = sum(a[r, t] * b[j, t] for t in range(depth))`. Each operand is (pointer, pitch).

    `columns` is rounded up to a multiple of 8, and `depth` to whole registers, where the padding must be zero.
    """
    side = _register_of(c[0]).count
    register = ir.VectorType(_register_of(c[0]).element, target.cpu.register_bytes * 8 // c[0].dtype.bitwidth)
    operand = types.Tuple([c[0], types.int64])

    def emit(context: Any, outer: Any, _: Any, values: Any) -> None:
        operands = [part for value in values[:3] for part in cgutils.unpack_tuple(outer, value)]
        builder = internal_function(outer, "dot_products", [*operands, *values[3:]])
        c, c_pitch, a, a_pitch, b, b_pitch, rows, columns, depth = builder.function.args
        with steps(builder, I64(0), columns, _DOTS) as j, steps(builder, I64(0), rows, 1) as r:
            totals = [cgutils.alloca_once_value(builder, constant(register, 0)) for _ in range(_DOTS)]
            with steps(builder, I64(0), depth, register.count) as t:
                line = read(builder, _element(builder, a, a_pitch, r, 0, t), register)
                for n, total in enumerate(totals):
                    other = read(builder, _element(builder, b, b_pitch, j, n, t), register)
                    builder.store(llvm_call(builder, "fmuladd", line, other, builder.load(total)), total)
            sums = [folded(builder, builder.load(total), side, ir.IRBuilder.fadd) for total in totals]
            for size in (1 << bit for bit in range(side.bit_length() - 1)):  # a transposition that adds as it goes
                sums = [builder.fadd(*_exchanged(builder, sums[n], sums[n + 1], size)) for n in range(0, len(sums), 2)]
            for n, line in enumerate(sums):
                write(builder, _element(builder, c, c_pitch, r, 0, builder.add(j, I64(n * side))), line)
        builder.ret_void()

    return types.void(operand, operand, operand, *[types.int64] * 3), emit
