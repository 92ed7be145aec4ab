"""Lowers the primitives of `tracing.graph` to LLVM, one number at a time. Each target fills in a few methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fa_numba.tracing.graph import BOOL, FLOAT, FLOAT32, FLOAT64, FLOATS, INT32, INT64, Node

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
_ON_INTEGERS = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and_", "or": "or_", "xor": "xor"}
_ON_INTEGERS |= {"shift_left": "shl", "shift_right": "ashr"}
_ON_FLOATS = {"add": "fadd", "subtract": "fsub"}
C_NAMES = {"absolute": "fabs", "power": "pow"}  # the other primitives on floats have C's names
_RELATIONS = {"less": "<", "less_equal": "<=", "equal": "=="}


class StridedArray(NamedTuple):
    """An array as LLVM values. The address and the strides are 64-bit counts of bytes."""

    element: str  # NumPy's name for its dtype
    address: Any
    shape: Sequence[Any]
    strides: Sequence[Any]


class Lowering:
    """Emits a node, given its operands' LLVM values. Pass an instance to `tracing.graph.evaluate`.

    `arguments` has each of the graph's `mod_args`: a `StridedArray`, or the 64 bits of a float64 or an int64.
    """

    address_space = 0

    def __init__(self, builder: ir.IRBuilder, precision: str, arguments: Mapping[str, Any]) -> None:
        self.builder, self.arguments = builder, arguments
        self.types = {BOOL: I1, INT32: I32, INT64: I64, FLOAT32: F32, FLOAT64: F64}
        self.types[FLOAT] = self.types[precision]

    def float_function(self, node: Node, *operands: Any) -> Any:
        """Any primitive on floats but `add`, `subtract`, `minimum`, `maximum`, `round_to` and the comparisons."""
        raise NotImplementedError

    def saturated(self, value: Any, kind: ir.IntType) -> Any:
        """A float that is not NaN, truncated to the nearest integer that the type holds."""
        raise NotImplementedError

    def widened_half(self, bits: Any) -> Any:
        """The float32 for the bits of a float16."""
        raise NotImplementedError

    def widening_multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        """a * b + c in 64 bits, where a and b have 32."""
        return self.builder.add(self.builder.mul(self.builder.sext(a, I64), self.builder.sext(b, I64)), c)

    def read(self, pointer: Any) -> Any:
        return self.builder.load(pointer)

    def __call__(self, node: Node, *operands: Any) -> Any:
        builder, kind = self.builder, self.types[node.kind]
        match node.op:
            case "constant" if kind == F32:
                with np.errstate(over="ignore"):
                    return kind(float(np.float32(node.value)))
            case "constant":
                return kind(node.value if kind == F64 else int(node.value))
            case "number" if node.kind in FLOATS:
                return self._converted(builder.bitcast(self.arguments[node.detail], F64), kind)
            case "number":
                return builder.trunc(self.arguments[node.detail], kind)
            case "extent":
                return builder.trunc(self.arguments[node.detail[0]].shape[node.detail[1]], I32)
            case "load":
                return self._load(self.arguments[node.detail], operands, kind)
            case "convert":
                return self._converted(operands[0], kind)
            case "round_to":
                return self._rounded(operands[0], node.detail)
            case "select":
                return builder.select(*operands)
            case "less" | "less_equal" | "equal":
                return self._compare(_RELATIONS[node.op], *operands)
            case "minimum" | "maximum":
                a, b = operands
                takes_b = self._compare("<" if node.op == "minimum" else ">", b, a)
                if node.kind in FLOATS:
                    takes_b = builder.or_(takes_b, builder.fcmp_unordered("uno", b, b))
                return builder.select(takes_b, b, a)
            case op if node.kind in FLOATS:
                is_plain = op in _ON_FLOATS
                return getattr(builder, _ON_FLOATS[op])(*operands) if is_plain else self.float_function(node, *operands)
            case "absolute":
                return builder.select(self._compare("<", operands[0], kind(0)), builder.neg(operands[0]), operands[0])
            case "floor_divide":
                return self._floor_divide(*operands)
            case "remainder":
                a, b = operands
                remainder = builder.sub(a, builder.mul(self._floor_divide(a, b), b))
                return builder.select(self._compare("==", b, kind(0)), b, remainder)
        return getattr(builder, _ON_INTEGERS[node.op])(*operands)

    def address_of(self, array: StridedArray, indices: Sequence[Any]) -> Any:
        """The front end has checked that the last stride fits 32 bits, which makes its product one instruction."""
        builder, address = self.builder, array.address
        for index, stride in zip(indices[:-1], array.strides, strict=False):
            address = builder.add(address, builder.mul(builder.sext(index, I64), stride))
        if not indices:
            return address
        return self.widening_multiply_add(indices[-1], builder.trunc(array.strides[len(indices) - 1], I32), address)

    def _load(self, array: StridedArray, indices: Sequence[Any], kind: Any) -> Any:
        builder, element = self.builder, array.element
        floats = {"float32": F32, "float64": F64}
        stored = floats.get(element) or ir.IntType(int("".join(filter(str.isdigit, element)) or 8))
        pointer = builder.inttoptr(self.address_of(array, indices), ir.PointerType(stored, self.address_space))
        value = self.read(pointer)
        if element == "bfloat16":
            value = builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)
        if kind in (F32, F64):
            return self._converted(self.widened_half(value) if element == "float16" else value, kind)
        if kind == I1:
            return builder.icmp_unsigned("!=", value, stored(0))
        return builder.zext(value, kind) if element.startswith("u") else builder.sext(value, kind)

    def _rounded(self, value: Any, dtype: str) -> Any:
        """A float32 rounded to "float16" or "bfloat16", with ties to even."""
        builder, bits = self.builder, self.builder.bitcast(value, I32)
        if dtype == "bfloat16":
            half = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            rounded = builder.bitcast(builder.and_(builder.add(bits, half), I32(-0x10000)), F32)
            return builder.select(builder.fcmp_unordered("uno", value, value), value, rounded)
        # Adding a power of two that is 2**13 times as large leaves a float16's 11 bits.
        size, power = (builder.bitcast(builder.and_(bits, I32(mask)), F32) for mask in (0x7FFFFFFF, 0x7F800000))
        large = builder.fmul(builder.select(self._compare("<", power, F32(2**-14)), F32(2**-14), power), F32(2**13))
        rounded = builder.fsub(builder.fadd(size, large), large)
        rounded = builder.select(self._compare(">=", size, F32(65520)), F32(np.inf), rounded)
        return builder.bitcast(builder.or_(builder.bitcast(rounded, I32), builder.and_(bits, I32(-(2**31)))), F32)

    def _converted(self, value: Any, kind: Any) -> Any:
        builder = self.builder
        if value.type in (F32, F64) and kind in (F32, F64):
            return (builder.fptrunc if kind == F32 else builder.fpext)(value, kind)
        if value.type in (F32, F64):
            return builder.select(builder.fcmp_unordered("uno", value, value), kind(0), self.saturated(value, kind))
        if value.type == I1:
            return builder.select(value, kind(1), kind(0))
        if kind in (F32, F64):
            return builder.sitofp(value, kind)
        return builder.sext(value, kind) if kind == I64 else builder.trunc(value, kind)

    def _compare(self, relation: str, a: Any, b: Any) -> Any:
        return (self.builder.fcmp_ordered if a.type in (F32, F64) else self.builder.icmp_signed)(relation, a, b)

    def _floor_divide(self, a: Any, b: Any) -> Any:
        """One unsigned division, since floor(-n / d) is ~((n - 1) // d). A constant divisor folds the selections."""
        builder, zero = self.builder, a.type(0)
        is_positive, is_zero = self._compare(">", b, zero), self._compare("==", b, zero)
        differ = builder.select(is_positive, self._compare("<", a, zero), self._compare(">", a, zero))
        flip = builder.sext(differ, a.type)
        dividend = builder.xor(builder.select(is_positive, a, builder.neg(a)), flip)
        divisor = builder.select(is_positive, b, builder.select(is_zero, a.type(1), builder.neg(b)))
        return builder.select(is_zero, zero, builder.xor(builder.udiv(dividend, divisor), flip))
