"""Interval arithmetic on terms: from bounds on a primitive's operands, bounds on its result.

The bounds always hold, and need not be tight. An integer's are held in int64, and cover its whole kind if it may have
wrapped. A float's are both NaN if nothing is known, and otherwise promise that the value is not NaN.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import NamedTuple

from fa_numba.tracing.graph import BITS, BOOL, FLOATS, INT32, INT64, Node
from fa_numba.tracing.terms import Term, constant, maximum, minimum, primitive, select, term_of

_SLACK = (
    2**-16
)  # hardware's exponentials, logarithms and the like are not quite monotonic, but err by far less than this


class Interval(NamedTuple):
    """For a boolean, `low` says that it surely holds, and `high` that it may."""

    low: Term
    high: Term


def between(low: Term, high: Term) -> Interval:
    return Interval(low.to(INT64), high.to(INT64)) if low.kind in BITS else Interval(low, high)


def anything(kind: str) -> Interval:
    if kind in BITS:
        return Interval(constant(-(2 ** (BITS[kind] - 1)), INT64), constant(2 ** (BITS[kind] - 1) - 1, INT64))
    low, high = (False, True) if kind == BOOL else (math.nan, math.nan)
    return Interval(constant(low, kind), constant(high, kind))


def interval_of(node: Node | Term, *operands: Interval) -> Interval:
    """Bounds on a node that has operands."""
    a, b, kind = operands[0], operands[-1], node.kind
    match node.op:
        case "select":
            either = _hull([*operands[1], *b])
            return _choose(a.low, operands[1], _choose(a.high, either, b))
        case "less":
            return Interval(a.high < b.low, ~(a.low >= b.high))
        case "less_equal":
            return Interval(a.high <= b.low, ~(a.low > b.high))
        case "equal":
            return Interval(a.low.equals(b.high) & a.high.equals(b.low), ~((a.high < b.low) | (b.high < a.low)))
        case "minimum" | "maximum" | "floor" | "rint":
            return _increasing(partial(primitive, node.op), *operands)
        case "round_to":
            return _increasing(partial(term_of, node), a)
        case "and" | "or" if kind == BOOL:
            return _increasing(partial(primitive, node.op), a, b)
        case "xor" if kind == BOOL:
            return Interval((a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low))
        case "convert":
            return _converted(a, kind)
        case "load":
            is_known = _all(index.low.equals(index.high) for index in operands)
            element = term_of(node, *(select(is_known, index.low, 0).to(INT32) for index in operands))
            return _if(is_known, between(element, element), kind)
    return _of_floats(node.op, kind, a, b) if kind in FLOATS else _of_integers(node.op, kind, a, b)


def _of_integers(op: str, kind: str, a: Interval, b: Interval) -> Interval:
    match op:
        case "and" if (
            (mask := b.low.value) is not None and mask == b.high.value and 0 < mask < 2**31 and not mask & mask + 1
        ):
            return _of_integers("remainder", kind, a, Interval(b.low + 1, b.low + 1))
        case "and" | "or" | "xor":
            exact = primitive(op, a.low, b.low)
            is_exact = a.low.equals(a.high) & b.low.equals(b.high)
            return _choose(is_exact, Interval(exact, exact), _of_bits(op, kind, a, b))
        case "floor_divide":
            return _if(b.low > 0, _corners(operator.floordiv, a, b), kind)
        case "remainder":
            in_one_period = b.low.equals(b.high) & (a.low // b.low).equals(a.high // b.low)
            within, period = Interval(a.low % b.low, a.high % b.low), Interval(constant(0, INT64), b.high - 1)
            return _if(b.low > 0, _choose(in_one_period, within, period), kind)
        case "shift_left" | "shift_right":
            count = _increasing(lambda bits: minimum(maximum(bits, 0), BITS[kind] - 1), b)
            if op == "shift_right":
                return _corners(operator.rshift, a, count)
            return _of_integers("multiply", kind, a, _increasing(constant(1, INT64).__lshift__, count))
    result = _arithmetic(op, a, b)  # which cannot overflow int64 while its operands fit int32
    return _if(_fits_int32(*result) if kind == INT32 else _fits_int32(*a, *b), result, kind)


def _of_bits(op: str, kind: str, a: Interval, b: Interval) -> Interval:
    zero, largest = constant(0, INT64), anything(kind).high
    if op == "and":
        high = minimum(select(a.low >= 0, a.high, largest), select(b.low >= 0, b.high, largest))
        return _if((a.low >= 0) | (b.low >= 0), Interval(zero, high), kind)
    return _if((a.low >= 0) & (b.low >= 0), Interval(zero, _of_integers("add", kind, a, b).high), kind)


def _of_floats(op: str, kind: str, a: Interval, b: Interval) -> Interval:
    holds = _all(map(_is_finite, (*a, *b)))  # an infinity could lead to NaN
    match op:
        case "divide":
            return _if(holds & ((b.low > 0) | (b.high < 0)), _corners(operator.truediv, a, b), kind)
        case "sqrt":
            return _if(a.low >= 0, _increasing(partial(primitive, op), a), kind)
        case "sin" | "cos":
            return _if(holds, Interval(constant(-1 - _SLACK, kind), constant(1 + _SLACK, kind)), kind)
        case "fmod":
            size, zero = maximum(b.high, -b.low), constant(0, kind)
            period = Interval(select(a.low < 0, -size, zero), select(a.high > 0, size, zero))
            ends = _increasing(partial(primitive, op), a, b)
            in_one_period = (
                b.low.equals(b.high) & (a.low >= 0) & (a.high - a.low < size * 0.5) & (ends.low <= ends.high)
            )
            return _if(holds & ((b.low > 0) | (b.high < 0)), _choose(in_one_period, ends, period), kind)
        case "power":
            return _if(holds & (a.low >= 0), _widened(_corners(partial(primitive, op), a, b)), kind)
        case "exp" | "exp2" | "expm1" | "log" | "log2" | "log1p" | "tanh" | "erf":
            return _widened(_increasing(partial(primitive, op), a))
    return _if(holds, _arithmetic(op, a, b), kind)


def _widened(ends: Interval) -> Interval:
    low, high = ends
    widened = Interval(low - (abs(low) + 1) * _SLACK, high + (abs(high) + 1) * _SLACK)
    return _if(_is_finite(low) & _is_finite(high), widened, low.kind)


def _arithmetic(op: str, a: Interval, b: Interval) -> Interval:
    match op:
        case "add":
            return _increasing(operator.add, a, b)
        case "subtract":
            return Interval(a.low - b.high, a.high - b.low)
        case "multiply":
            return _corners(operator.mul, a, b)
    return Interval(maximum(maximum(a.low, -a.high), 0), maximum(-a.low, a.high))  # absolute


def _converted(a: Interval, kind: str) -> Interval:
    if a.low.kind == INT64 and kind in BITS:
        return a if kind == INT64 else _if(_fits_int32(*a), a, kind)
    result = between(a.low.to(kind), a.high.to(kind))
    return _if(a.low <= a.high, result, kind) if a.low.kind in FLOATS else result


def _increasing(function: Callable[..., Term], *operands: Interval) -> Interval:
    return Interval(function(*(each.low for each in operands)), function(*(each.high for each in operands)))


def _corners(function: Callable[[Term, Term], Term], a: Interval, b: Interval) -> Interval:
    return _hull([function(x, y) for x in a for y in dict.fromkeys(b)])


def _hull(terms: list[Term]) -> Interval:
    lower, higher = (operator.and_, operator.or_) if terms[0].kind == BOOL else (minimum, maximum)
    return Interval(reduce(lower, terms), reduce(higher, terms))


def _choose(condition: Term, chosen: Interval, otherwise: Interval) -> Interval:
    return _increasing(partial(select, condition), chosen, otherwise)


def _if(condition: Term, interval: Interval, kind: str) -> Interval:
    return _choose(condition, interval, anything(kind))


def _all(conditions: Iterable[Term]) -> Term:
    return reduce(operator.and_, conditions)


def _fits_int32(*bounds: Term) -> Term:
    return _all((bound >= -(2**31)) & (bound < 2**31) for bound in bounds)


def _is_finite(term: Term) -> Term:
    return abs(term) < math.inf
