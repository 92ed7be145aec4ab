"""Turns the record of a function's call into its graph.

| Step | Meaning |
|---|---|
| "input", name | One of the function's first parameters |
| "number", name, dtype, is_weak, op | A number of `mod_args`, which the primitive `op` reads |
| "array", name, dtype, ndim | An array of `mod_args` |
| "extent", position, axis | The length of an array's axis |
| "row", position, length | All of an array's last axis |
| "index" or "return" or a key of `FORMS`, operands, *(keyword, operand) | A call |

An operand is the position of an earlier step, or ("literal", value), or ("constant", dtype, is_weak, value).
"""

from __future__ import annotations

import inspect
from functools import lru_cache
from typing import Any

from fa_numba.tracing.bounds import simplified
from fa_numba.tracing.forms import FORMS
from fa_numba.tracing.graph import BOOL, INT32, Graph
from fa_numba.tracing.indexing import Array, indexed, row_of
from fa_numba.tracing.precision import in_precision
from fa_numba.tracing.terms import Term, constant, graph_of
from fa_numba.tracing.values import KIND_OF, Rules, Untraceable, Value, as_value, converted

Steps = tuple[tuple[Any, ...], ...]


class BadStep(Exception):
    """Its arguments are a step's position in the record, and what is wrong with it."""


@lru_cache(maxsize=1024)
def graph_of_steps(rules: Rules, steps: Steps) -> Graph:
    """The graph of a finished record."""
    return simplified(in_precision(graph_of(_values(rules, steps)[-1:]), rules.score))


@lru_cache(maxsize=1024)
def described(rules: Rules, steps: Steps, position: int) -> tuple[str, tuple[int, ...]]:
    """The dtype and the shape of a step's result. An array's shape is left out."""
    value = _values(rules, steps)[position]
    return (value[0].dtype, (len(value),)) if isinstance(value, list) else (value.dtype, ())


def _values(rules: Rules, steps: Steps) -> list[Any]:
    values: list[Any] = []
    for step in steps:
        try:
            values.append(_value_of(step, values, rules, is_mask=steps[0] != ("input", "score")))
        except Untraceable as error:
            raise BadStep(len(values), str(error)) from None
    return values


def _value_of(step: tuple[Any, ...], values: list[Any], rules: Rules, *, is_mask: bool) -> Any:
    match step:
        case "input", name:
            dtype = rules.score if name == "score" else INT32
            return Value(Term("input", dtype, (), name), dtype, rules, varies=True)
        case "number", name, dtype, is_weak, op:
            return Value(Term(op, KIND_OF[dtype], (), name), dtype, rules, is_weak)
        case "array", name, dtype, ndim:
            return indexed(Array(name, dtype, ndim, rules))
        case "extent", position, axis:
            return values[position].extent(axis)
        case "row", position, length:
            return row_of(values[position], length)
    key, operands = step[0], [_operand(each, values, rules) for each in step[1]]
    if key == "return":
        return _result(as_value(operands[0], rules), is_mask)
    if key == "index":
        return indexed(*operands)
    return _called(key, operands, {name: _operand(each, values, rules) for name, each in step[2:]})


def _operand(operand: Any, values: list[Any], rules: Rules) -> Any:
    match operand:
        case "literal", value:
            return value
        case "constant", dtype, is_weak, value:
            term = constant(value, KIND_OF[dtype])
            return term.value if is_weak else Value(term, dtype, rules)
    return values[operand]


def _called(key: str, operands: list[Any], keywords: dict[str, Any]) -> Any:
    name = key.removeprefix("x.")
    if key not in FORMS:
        raise unsupported(name)
    try:
        inspect.signature(FORMS[key]).bind(*operands, **keywords)
        return FORMS[key](*operands, **keywords)
    except Untraceable:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise Untraceable(f"{name} cannot take these operands here: {error}") from None


def unsupported(name: str) -> Untraceable:
    return Untraceable(f"{name} is not supported; write it with the operations that docs/variants.md lists")


def _result(result: Value, is_mask: bool) -> Term:
    if is_mask and result.dtype != BOOL:
        raise Untraceable(f"the result is {result.dtype}; return a comparison, which is True where a score takes part")
    if not is_mask and result.dtype == BOOL:
        raise Untraceable("the result is bool; return the new score, or pass the function as mask_mod")
    return result.term if is_mask else converted(result, result.rules.score)
