"""The values that a function computes with, and the dtypes that NumPy and PyTorch give them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fa_numba.tracing.graph import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64
from fa_numba.tracing.terms import Term, constant

HALVES = ("float16", "bfloat16")
# The kind that holds each dtype. A result is rounded or wrapped to its dtype, and stays in that kind.
KIND_OF = {BOOL: BOOL} | dict.fromkeys(("int8", "uint8", "int16", "uint16", INT32), INT32)
KIND_OF |= {"uint32": INT64, INT64: INT64} | dict.fromkeys((*HALVES, FLOAT32), FLOAT32) | {FLOAT64: FLOAT64}


class Untraceable(TypeError):
    """Says what a function did that cannot be traced, and what to write in its place. The tracer adds where."""


class Rules(NamedTuple):
    """What decides a function's dtypes, besides its arguments."""

    score: str  # float32 or float64
    torch_default: str | None  # PyTorch's default dtype. With None, NumPy's promotion holds


@dataclass(eq=False)
class Value:
    """One number. An in-place operation changes `term`, so every name for the value sees it."""

    term: Term
    dtype: str
    rules: Rules
    is_weak: bool = False  # a Python number, which takes the dtype of an array that it meets
    is_stored: bool = False  # an element of `mod_args` itself, and no copy
    varies: bool = False  # whether it depends on the function's inputs


Row = list[Value]  # the elements along a short last axis


def rank(dtype: str) -> int:
    """0 for bool, 1 for an integer and 2 for a float."""
    return 0 if dtype == BOOL else 2 if KIND_OF[dtype] in FLOATS else 1


def dtype_of_number(number: Any) -> str:
    """The dtype that holds a Python number. An integer is an int32 unless it needs more bits."""
    if isinstance(number, (bool, float)):
        return BOOL if isinstance(number, bool) else FLOAT64
    if not -(2**63) <= number < 2**63:
        raise Untraceable(f"{number!r:.40} is neither a float nor an integer that fits int64")
    return INT32 if -(2**31) <= number < 2**31 else INT64


def as_value(operand: Any, rules: Rules) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, list):
        raise Untraceable("a whole axis is used as one number; index it, or reduce it with sum, any, all or dot")
    if not isinstance(operand, int | float):
        raise Untraceable(f"{operand!r:.40} is not a number; a function works on one score, with integer indices")
    dtype = dtype_of_number(operand)
    return Value(constant(operand, dtype), dtype, rules, is_weak=True)


def promoted(values: Sequence[Value]) -> str:
    """The dtype in which the library would add the values."""
    default = values[0].rules.torch_default
    strong = [value.dtype for value in values if not value.is_weak]
    highest = max(rank(value.dtype) for value in values)
    alike = [dtype for dtype in strong if rank(dtype) == highest]
    if not alike:
        return (BOOL, INT64, default or FLOAT64)[highest]
    return reduce(_common, alike if default else strong)


def _common(first: str, second: str) -> str:
    if first == second:
        return first
    return np.promote_types(*(FLOAT32 if dtype == "bfloat16" else dtype for dtype in (first, second))).name


def fits(value: Value, dtype: str) -> bool:
    """False for a Python integer that an integer dtype is known to be too narrow for."""
    if not value.is_weak or not rank(value.dtype) == rank(dtype) == 1:
        return True
    if value.term.op == "constant":
        return np.iinfo(dtype).min <= value.term.value <= np.iinfo(dtype).max
    return value.term.op not in ("number", "load") or value.dtype == INT32 or KIND_OF[dtype] == INT64


def converted(value: Value, dtype: str) -> Term:
    """The value's term after a cast."""
    term = value.term.to(KIND_OF[dtype])
    is_exact = dtype == value.dtype or value.dtype == BOOL
    if value.term.op == "constant" and rank(dtype) == 2:
        is_exact |= value.term.value in (0, 1)
    return term if is_exact else fitted(term, dtype)


def fitted(term: Term, dtype: str) -> Term:
    """A term of the dtype's kind, rounded or wrapped to the dtype."""
    if dtype in HALVES:
        return Term("round_to", FLOAT32, (term,), dtype)
    if dtype == KIND_OF[dtype]:
        return term
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return ((term - low) & (high - low)) + low
