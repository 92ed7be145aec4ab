"""Traces a user's function to a graph.

The function is called every time, so a number that it closes over is never stale. The graph is built only when the
record of the call is new.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from fa_numba.tracing.bounds import simplified
from fa_numba.tracing.graph import BOOL, FLOAT, INT32, Graph
from fa_numba.tracing.parameters import INPUTS, names_taken
from fa_numba.tracing.recording import Record, Traced
from fa_numba.tracing.semantics import Array, Untraceable, apply, as_term, indexed
from fa_numba.tracing.terms import Term, constant, graph_of

_INPUT_STEPS = {option: [("input", name) for name in names] for option, names in INPUTS.items()}
_LIBRARIES = ("fa_numba.tracing", "numpy", "torch._", "torch.overrides", "cupy", "jax._")


class _BadStep(Exception):
    """Its arguments are a step's position in the record, and what is wrong with it."""


class _FailingRecord(Record):
    """Raises as a bad step is recorded again, which shows the line of the user's that it comes from."""

    bad_step: _BadStep

    def append(self, step: tuple[Any, ...]) -> None:
        if len(self) == self.bad_step.args[0]:
            raise Untraceable(self.bad_step.args[1])
        super().append(step)


def trace(
    option: str, function: Callable[..., Any], mod_args: Mapping[str, Any], captured: dict[str, Any] | None = None
) -> Graph:
    """The graph of a "score_mod" or a "mask_mod". Of the arrays in `mod_args`, it reads only `dtype` and the rank.

    With `captured`, the function may close over PyTorch tensors. They are added to it, under the names that the graph
    reads them by.
    """
    try:
        return graph_of_steps(option, tuple(_run(option, function, mod_args, captured, Record())))
    except _BadStep as bad_step:
        failing = _FailingRecord()
        failing.bad_step = bad_step
    _run(option, function, mod_args, captured, failing)
    raise TypeError(f"{option}: {failing.bad_step.args[1]}")  # the function did something else the second time


def _run(
    option: str,
    function: Callable[..., Any],
    mod_args: Mapping[str, Any],
    captured: dict[str, Any] | None,
    record: Record,
) -> Record:
    record.captured = captured
    record += _INPUT_STEPS[option]
    inputs = [Traced(record, position) for position in range(len(record))]
    arguments = {name: record.argument(name, mod_args[name]) for name in names_taken(option, function, mod_args)}
    try:
        record.append(("return", record.operand(function(*inputs, **arguments))))
    except Untraceable as error:
        raise TypeError(f"{_place(error, function)}: in {option}, {error}") from error
    except (TypeError, IndexError) as error:
        if Traced.__name__ not in str(error) and not isinstance(error, IndexError):
            raise
        advice = "use NumPy's functions, and pass arrays in mod_args"
        raise TypeError(f"{_place(error, function)}: in {option}, {error}; {advice}") from error
    return record


def _place(error: Exception, function: Callable[..., Any]) -> str:
    """The user's innermost file and line, or where the function starts if it had returned."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


@lru_cache(maxsize=1024)
def graph_of_steps(option: str, steps: tuple[tuple[Any, ...], ...]) -> Graph:
    """The graph of a finished record."""
    values: list[Any] = []
    for step in steps:
        try:
            values.append(_value_of(step, values, option))
        except Untraceable as error:
            raise _BadStep(len(values), str(error)) from None
    return simplified(graph_of(values[-1:]))


def _value_of(step: tuple[Any, ...], values: list[Any], option: str) -> Term | Array:
    match step:
        case "input", name:
            return Term("input", FLOAT if name == "score" else INT32, (), name)
        case "number", name, kind:
            return Term("number", kind, (), name)
        case "array", name, kind, ndim:
            return indexed(Array(name, kind, ndim))
    operands = [values[each] if isinstance(each, int) else constant(each[1], each[0]) for each in step[1:]]
    if step[0] == "return":
        return _result(option, as_term(operands[0]))
    try:
        return apply(step[0], *operands)
    except Untraceable:
        raise
    except (TypeError, ValueError):
        raise Untraceable(f"{step[0]} cannot take {len(operands)} operands; it works on one score at a time") from None


def _result(option: str, result: Term) -> Term:
    if option == "mask_mod" and result.kind != BOOL:
        raise Untraceable(f"the result is {result.kind}; return a comparison, which is True where a score takes part")
    if option == "score_mod" and result.kind == BOOL:
        raise Untraceable("the result is bool; return the new score, or pass the function as mask_mod")
    return result if option == "mask_mod" else result.to(FLOAT)
