"""NumPy's operations in terms of the primitives: promotion, indexing, and functions that are built from others."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fa_numba.tracing.graph import BITS, BOOL, FLOAT, INT32, KINDS
from fa_numba.tracing.terms import Term, constant, maximum, minimum, primitive, select


class Untraceable(TypeError):
    """Says what a function did that cannot be traced, and what to write in its place. The tracer adds where."""


class Array(NamedTuple):
    """An array of `mod_args`, with the indices that have been applied to it so far."""

    name: str
    kind: str
    ndim: int
    indices: tuple[Term, ...] = ()

    def extent(self, axis: int) -> Term:
        return Term("extent", INT32, (), (self.name, len(self.indices) + axis))


def apply(name: str, *operands: Any) -> Term | Array:
    """The operation that the tracer recorded under `name`."""
    match name, operands:
        case "index", (array, *indices):
            return indexed(array, *map(as_term, indices))
        case "extent", (array, axis):
            return array.extent(axis.value)
        case "cast_like", (term, model):
            return as_term(term).to(model.kind)
    return OPERATIONS[name](*map(as_term, operands))


def as_term(operand: Term | Array) -> Term:
    if isinstance(operand, Array):
        given = len(operand.indices)
        raise Untraceable(f"{operand.name} has {operand.ndim} axes and {given} indices here; index it to one element")
    return operand


def indexed(array: Term | Array, *indices: Term) -> Term | Array:
    """A negative index wraps once. One that is still out of range is clamped."""
    if not isinstance(array, Array) or len(array.indices) + len(indices) > array.ndim:
        raise Untraceable("there are more indices than axes; only the arrays in mod_args have axes")
    for index in indices:
        if index.kind not in BITS:
            raise Untraceable(f"an index into {array.name} is a {index.kind}; cast it with .astype(np.int32)")
        extent = array.extent(0).to(index.kind)
        wrapped = select(index < 0, index + extent, index)
        array = array._replace(indices=(*array.indices, minimum(maximum(wrapped, 0), extent - 1).to(INT32)))
    return array if len(array.indices) < array.ndim else Term("load", array.kind, array.indices, array.name)


def _promoted(*terms: Term, least: str = BOOL) -> list[Term]:
    kind = max(least, *(term.kind for term in terms), key=KINDS.index)
    return [term.to(kind) for term in terms]


def _arithmetic(function: Callable[..., Term], on_booleans: Callable[..., Term] | None = None) -> Callable[..., Term]:
    def operation(*terms: Term) -> Term:
        if on_booleans and all(term.kind == BOOL for term in terms):
            return on_booleans(*terms)
        return function(*_promoted(*terms, least=INT32))

    return operation


def _on_floats(function: Callable[..., Term]) -> Callable[..., Term]:
    return lambda *terms: function(*_promoted(*terms, least=FLOAT))


def _bitwise(function: Callable[..., Term], least: str = BOOL) -> Callable[..., Term]:
    def operation(*terms: Term) -> Term:
        if any(term.kind == FLOAT for term in terms):
            raise Untraceable("a bit operation got a float; put parentheses round comparisons, as in (a < b) & (c < d)")
        return function(*_promoted(*terms, least=least))

    return operation


def _logical(function: Callable[..., Term]) -> Callable[..., Term]:
    return lambda *terms: function(*(term.to(BOOL) for term in terms))


def _function(op: str) -> Callable[..., Term]:
    return _on_floats(partial(primitive, op))


_exp2, _log2, _sqrt = map(_function, ("exp2", "log2", "sqrt"))


def _exp(x: Term) -> Term:
    return _exp2(x * math.log2(math.e))


def _floor(x: Term) -> Term:
    return primitive("floor", x) if x.kind == FLOAT else x


def _is_power_of_two(term: Term) -> bool:
    return term.op == "constant" and term.value > 0 and term.value.bit_count() == 1


def _floor_divide(a: Term, b: Term) -> Term:
    if a.kind == FLOAT:
        return _floor(a / b)
    return a >> b.value.bit_length() - 1 if _is_power_of_two(b) else a // b


def _remainder(a: Term, b: Term) -> Term:
    if a.kind == FLOAT:
        return a - _floor(a / b) * b
    return a & b.value - 1 if _is_power_of_two(b) else a % b


def _left_shift(a: Term, count: Term) -> Term:
    return select((count >= 0) & (count < BITS[a.kind]), a << (count & BITS[a.kind] - 1), 0)


def _right_shift(a: Term, count: Term) -> Term:
    return a >> select((count >= 0) & (count < BITS[a.kind]), count, BITS[a.kind] - 1)


def _power(base: Term, exponent: Term) -> Term:
    if exponent.op == "constant" and float(exponent.value).is_integer():
        factor, count = base.to(FLOAT) if exponent.value < 0 else base, abs(int(exponent.value))
        product = constant(1, factor.kind)
        for bit in f"{count:b}":
            product = product * product * factor if bit == "1" else product * product
        return 1 / product if exponent.value < 0 else product
    if exponent.op == "constant":
        return _sqrt(base) if exponent.value == 0.5 else _exp2(_log2(base) * exponent)
    if base.op == "constant" and base.kind == FLOAT and base.value > 0:
        return _exp2(exponent * math.log2(base.value))
    if base.value == 2:
        return _left_shift(constant(1, base.kind), exponent)
    raise Untraceable("** needs a constant exponent, or a positive float as its base; write np.exp(y * np.log(x))")


def _where(condition: Term, chosen: Term, otherwise: Term) -> Term:
    return select(condition.to(BOOL), *_promoted(chosen, otherwise))


def _sign(x: Term) -> Term:
    return select(x > 0, constant(1, x.kind), select(x < 0, constant(-1, x.kind), x))


# By NumPy's names, or PyTorch's where NumPy has none.
OPERATIONS: dict[str, Callable[..., Term]] = {
    "add": _arithmetic(operator.add, operator.or_),
    "subtract": _arithmetic(operator.sub),
    "multiply": _arithmetic(operator.mul, operator.and_),
    "divide": _on_floats(operator.truediv),
    "floor_divide": _arithmetic(_floor_divide),
    "remainder": _arithmetic(_remainder),
    "power": _arithmetic(_power),
    "negative": _arithmetic(operator.neg),
    "positive": lambda x: x,
    "absolute": _arithmetic(abs, lambda x: x),
    "sign": _arithmetic(_sign),
    "square": _arithmetic(lambda x: x * x),
    "minimum": _arithmetic(minimum, operator.and_),
    "maximum": _arithmetic(maximum, operator.or_),
    "relu": _arithmetic(lambda x: select(x <= 0, 0, x)),
    "less": _arithmetic(operator.lt),
    "less_equal": _arithmetic(operator.le),
    "greater": _arithmetic(operator.gt),
    "greater_equal": _arithmetic(operator.ge),
    "equal": _arithmetic(Term.equals, lambda a, b: ~(a ^ b)),
    "not_equal": _arithmetic(lambda a, b: ~a.equals(b), operator.xor),
    "bitwise_and": _bitwise(operator.and_),
    "bitwise_or": _bitwise(operator.or_),
    "bitwise_xor": _bitwise(operator.xor),
    "invert": _bitwise(operator.invert),
    "left_shift": _bitwise(_left_shift, INT32),
    "right_shift": _bitwise(_right_shift, INT32),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "where": _where,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x) if x.kind == FLOAT else x,
    "exp": _on_floats(_exp),
    "log": lambda x: _log2(x) * math.log(2),
    "rsqrt": lambda x: 1 / _sqrt(x),
    "sigmoid": _on_floats(lambda x: primitive("tanh", x * 0.5) * 0.5 + 0.5),
    **{op: _function(op) for op in ("sqrt", "exp2", "log2", "tanh", "sin", "cos")},
    **{f"to_{kind}": partial(Term.to, kind=kind) for kind in KINDS},
}
