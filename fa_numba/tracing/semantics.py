"""Operations on values: which dtype each works in, and what it does to a row or in place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from fa_numba.tracing import formulas
from fa_numba.tracing.graph import BOOL, FLOAT32, FLOAT64, FUNCTIONS, INT32, INT64
from fa_numba.tracing.terms import Term, maximum, minimum, primitive, select
from fa_numba.tracing.values import (
    HALVES,
    KIND_OF,
    Row,
    Untraceable,
    Value,
    as_value,
    converted,
    fits,
    fitted,
    promoted,
    rank,
)

Formulas = dict[str, Callable[..., Term]]

_COMPARISONS: Formulas = {"less": operator.lt, "less_equal": operator.le, "equal": Term.equals}
_COMPARISONS |= {"greater": operator.gt, "greater_equal": operator.ge, "not_equal": lambda a, b: ~a.equals(b)}
_LOGICAL: Formulas = {"logical_and": operator.and_, "logical_or": operator.or_, "logical_xor": operator.xor}
_LOGICAL |= {"logical_not": operator.invert}
_ON_BITS: Formulas = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}
_ON_BITS |= {"invert": operator.invert, "left_shift": formulas.left_shift, "right_shift": formulas.right_shift}
_ON_FLOATS: Formulas = {op: partial(primitive, op) for op in FUNCTIONS} | {
    "divide": operator.truediv,
    "fabs": abs,
    "rint": formulas.rint,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / formulas.sqrt(x),
    "sigmoid": formulas.sigmoid,
    "logsigmoid": formulas.logsigmoid,
    "silu": lambda x: x * formulas.sigmoid(x),
    "softplus": formulas.softplus,
    "gelu": formulas.gelu,
    "tanh_gelu": formulas.tanh_gelu,
}
# Their results need no rounding or wrapping.
_EXACT: Formulas = {
    "minimum": partial(formulas.extreme, "minimum"),
    "maximum": partial(formulas.extreme, "maximum"),
    "clamp_min": maximum,
    "clamp_max": minimum,
    "relu": lambda x: select(x <= 0, 0, x),
    "floor": formulas.floor,
    "ceil": formulas.ceil,
    "trunc": formulas.trunc,
    "round": formulas.rint,
    "sign": partial(formulas.sign, keeps_nan=True),
    "sgn": partial(formulas.sign, keeps_nan=False),
    "positive": lambda x: x,
}
_ARITHMETIC: Formulas = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": formulas.floor_divide,
    "trunc_divide": formulas.trunc_divide,
    "remainder": formulas.remainder,
    "fmod": formulas.fmod,
    "power": formulas.power,
    "negative": operator.neg,
    "absolute": abs,
    "square": lambda x: x * x,
}
_FORMULAS = _COMPARISONS | _LOGICAL | _ON_BITS | _ON_FLOATS | _EXACT | _ARITHMETIC
_ON_BOOLEANS: Formulas = {name: _ON_BITS[name] for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")}
_ON_BOOLEANS |= dict.fromkeys(("add", "maximum", "clamp_min"), operator.or_) | {"absolute": lambda x: x}
_ON_BOOLEANS |= dict.fromkeys(("multiply", "minimum", "clamp_max"), operator.and_)
_ON_BOOLEANS |= {"equal": lambda a, b: ~(a ^ b), "not_equal": operator.xor} | _LOGICAL


def _elementwise(function: Callable[..., Value]) -> Callable[..., Any]:
    """Lets any operand of a function of (setting, *values) be a Python number or a row."""

    @wraps(function)
    def mapped(setting: Any, *operands: Any) -> Any:
        if lengths := {len(each) for each in operands if isinstance(each, list)}:
            if len(lengths - {1}) > 1:
                raise Untraceable(f"axes of {' and '.join(map(str, sorted(lengths)))} elements do not broadcast")
            rows = [each if isinstance(each, list) else [each] for each in operands]
            return [mapped(setting, *(row[n % len(row)] for row in rows)) for n in range(max(lengths))]
        rules = next(each.rules for each in operands if isinstance(each, Value))
        return function(setting, *(as_value(each, rules) for each in operands))

    return mapped


def _result(term: Term, dtype: str, operands: Sequence[Value], *, is_weak: bool = False) -> Value:
    return Value(term, dtype, operands[0].rules, is_weak, varies=any(each.varies for each in operands))


@_elementwise
def apply(name: str, *values: Value) -> Value:
    """One of the formulas. On Python numbers alone, it follows Python."""
    is_weak = all(value.is_weak for value in values)
    dtype = _dtype_among_numbers(name, values) if is_weak else _dtype_of(name, values)
    if name in _ON_BITS and rank(dtype) == 2:
        raise Untraceable("a bit operation got a float; put parentheses round comparisons, as in (a < b) & (c < d)")
    formula = _ON_BOOLEANS.get(name) if dtype == BOOL else _FORMULAS[name]
    if formula is None:
        raise Untraceable(f"{name} got booleans alone; cast one to an integer, or use &, |, ^ and ~")
    if name == "power" and rank(dtype) == 1 and (values[1].term.value or 0) < 0:
        raise Untraceable("an integer has no negative powers; cast it to a float")
    # PyTorch does not round a number that scales a 16-bit tensor.
    scales = name in ("multiply", "divide", "softplus") and values[-1].is_weak and values[0].rules.torch_default
    later = FLOAT32 if scales and dtype in HALVES else dtype
    term = formula(_operand(values[0], dtype), *(_operand(value, later) for value in values[1:]))
    if term.kind == BOOL:
        return _result(term, BOOL, values, is_weak=is_weak)
    return _result(term if name in _EXACT else fitted(term, dtype), dtype, values, is_weak=is_weak)


def _dtype_of(name: str, values: Sequence[Value]) -> str:
    """The dtype to which the operands are cast."""
    dtype, default = promoted(values), values[0].rules.torch_default
    if name in _LOGICAL:
        return BOOL
    if name in _ON_FLOATS and rank(dtype) < 2:
        return default or np.promote_types(dtype, FLOAT64 if name == "divide" else "float16").name
    if name in _COMPARISONS and dtype == BOOL and name not in _ON_BOOLEANS:
        return INT32
    # NumPy compares integers exactly. PyTorch wraps a number, which is refused where that is known to change it.
    is_exact = not default or (dtype == INT32 and all(fits(value, dtype) for value in values))
    if name in _COMPARISONS and rank(dtype) == 1 and is_exact:
        return max(KIND_OF[dtype], *(value.term.kind for value in values), key=[BOOL, INT32, INT64].index)
    return dtype


def _dtype_among_numbers(name: str, values: Sequence[Value]) -> str:
    highest = max(rank(value.dtype) for value in values)
    if name in _LOGICAL or (not highest and name in ("bitwise_and", "bitwise_or", "bitwise_xor")):
        return BOOL
    may_be_fraction = name in _ON_FLOATS or (name == "power" and (values[1].term.value or -1) < 0)
    return FLOAT64 if highest == 2 or may_be_fraction else INT64


def _operand(value: Value, dtype: str) -> Term:
    if not fits(value, dtype):
        raise Untraceable(f"a Python integer does not fit the {dtype} that it meets; cast that to int64 first")
    return converted(value, dtype)


@_elementwise
def _chosen(_: None, condition: Value, *branches: Value) -> Value:
    dtype = promoted(branches)
    term = select(converted(condition, BOOL), *(_operand(branch, dtype) for branch in branches))
    return _result(term, dtype, (condition, *branches))


where = partial(_chosen, None)


@_elementwise
def cast(dtype: str, value: Value) -> Value:
    """A copy of the value in a dtype."""
    if dtype not in KIND_OF or (dtype == "bfloat16" and not value.rules.torch_default):
        raise Untraceable(f"there is no cast to {dtype:.40}; cast to bool, int32, int64, float32 or float64")
    term = converted(value, dtype)
    if term.kind == FLOAT64 and term.op == "convert":
        term = replace(term, detail="explicit")  # see `precision`
    return _result(term, dtype, [value])


@_elementwise
def _updated(_: None, target: Value, result: Value) -> Value:
    if target.is_stored:
        raise Untraceable("a function cannot write to an array; write x = x + y for x += y")
    if target.is_weak or not (target.varies or target.rules.torch_default):
        return result  # Python's numbers and NumPy's scalars never change
    if rank(result.dtype) > rank(target.dtype):
        raise Untraceable(f"an in-place result of {result.dtype} does not fit {target.dtype}; write x = x + y")
    target.term, target.varies = converted(result, target.dtype), target.varies or result.varies
    return target


def updated(target: Value | Row, result: Value | Row) -> Any:
    """Stores the result of an in-place operation."""
    if isinstance(result, list) and len(result) != (len(target) if isinstance(target, list) else 0):
        raise Untraceable("an in-place result has more elements than its target; write x = x + y")
    return _updated(None, target, result)


def total(row: Row, dtype: str) -> Value:
    """The sum of a row in a dtype, rounded to it once."""
    terms = [converted(value, dtype) for value in row]
    return _result(fitted(reduce(operator.or_ if dtype == BOOL else operator.add, terms), dtype), dtype, row)


def dot(first: Row, second: Row) -> Value:
    if len(first) != len(second):
        raise Untraceable(f"a dot product got axes of {len(first)} and {len(second)} elements")
    dtype = promoted([first[0], second[0]])
    kind = KIND_OF[dtype]
    return cast(dtype, total(apply("multiply", cast(kind, first), cast(kind, second)), kind))
