"""Runs ordinary Python on symbolic numbers, and turns what it did with them into a straight-line function.

A `Symbol` has the value of one example, so code that uses it runs as usual. Its `Trace` records each operation. A
comparison returns a plain bool, and is recorded as a guard: the trace holds for all inputs that pass the same guards.
Whatever needs a real number, such as `range`, `int`, `hash` or NumPy, gets the example's under a guard on that value.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_VARIABLE = re.compile(r"\bv\d+\b")
_NAMES = {"ceil": math.ceil, "floor": math.floor, "inf": math.inf, "nan": math.nan, "np": np}
_NEUTRAL: dict[Any, int] = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}


class Step(NamedTuple):
    variable: str | None  # None for a guard
    expression: str


class Apply(NamedTuple):
    """In the result of a generated function, a call that the function makes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Trace:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._recorded: dict[str, Symbol | None] = {}  # by expression, so that none is computed twice
        self._variables = 0

    def symbol(self, example: Any) -> Any:
        self._variables += 1
        return Symbol(self, f"v{self._variables}", example)

    def compute(self, expression: str, example: Any) -> Any:
        if expression not in self._recorded:
            self._recorded[expression] = symbol = self.symbol(example)
            self.steps.append(Step(symbol.variable, expression))
        return self._recorded[expression]

    def guard(self, condition: str, holds: bool) -> bool:
        if (expression := condition if holds else f"not {condition}") not in self._recorded:
            self._recorded[expression] = None
            self.steps.append(Step(None, expression))
        return holds

    def function(self, parameters: tuple[Any, ...], result: Any, *, guards_from: int | None = None) -> Any:
        """A function that computes `result` from arguments that are nested as `parameters` are.

        With `guards_from`, it checks the guards from that step on, and returns the step number of the first that fails.
        """
        names = dict[str, Any](_NAMES)
        lines = [f"return {_source_of(result, names)}"]
        needed = set(_VARIABLE.findall(lines[0]))
        for number, (variable, expression) in reversed([*enumerate(self.steps)]):
            if variable in needed:
                lines.append(f"{variable} = {expression}")
            elif variable is None and guards_from is not None and number >= guards_from:
                lines.append(f"if not ({expression}): return {number}")
            else:
                continue
            needed.update(_VARIABLE.findall(expression))
        lines += (f"{_pattern_of(parameter, needed)} = p{number}" for number, parameter in enumerate(parameters))
        header = f"def traced({', '.join(f'p{number}' for number in range(len(parameters)))}):"
        exec(compile("\n    ".join([header, *reversed(lines)]), "<fa_numba's traced plan>", "exec"), names)
        return names["traced"]


def _arithmetic(template: str, function: Callable[..., Any], *, reflected: bool = False) -> Any:
    """A method of `Symbol`."""

    def method(self: Symbol, *others: Any) -> Any:
        if not all(isinstance(other, _NUMBERS) for other in others):
            return NotImplemented
        operands = [_simplest(operand) for operand in ((*others, self) if reflected else (self, *others))]
        if function in (operator.add, operator.mul) and not isinstance(operands[0], Symbol):
            operands.reverse()
        first, last, example = operands[0], operands[-1], function(*map(example_of, operands))
        if not isinstance(first, Symbol) and not isinstance(last, Symbol):
            return example
        is_by_constant = type(last) is type(example) is int
        if is_by_constant and last == _NEUTRAL.get(function):
            return first
        if is_by_constant and function is operator.mod and first.factor % last == 0:
            return 0
        result = self.trace.compute(template.format(*(_operand(self.trace, each) for each in operands)), example)
        if is_by_constant and function is operator.mul:
            result.factor = first.factor * last
        return result

    return method


def _comparison(sign: str, function: Callable[[Any, Any], Any]) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        left, right = _simplest(self), _simplest(other)
        holds = bool(function(example_of(left), example_of(right)))
        first, second = _operand(self.trace, left), _operand(self.trace, right)
        if first != second and (isinstance(left, Symbol) or isinstance(right, Symbol)):
            self.trace.guard(f"{first} {sign} {second}", holds)
            if sign == ("==" if holds else "!=") and type(self.example) is type(example_of(other)) is int:
                _note_equal(left, right)
        return holds

    return method


class Symbol:
    """A number that a generated function computes."""

    __slots__ = ("equal_to", "example", "factor", "trace", "variable")
    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic with a symbol to it

    def __init__(self, trace: Trace, variable: str, example: Any):
        self.trace, self.variable, self.example = trace, variable, example
        self.equal_to: Any = None  # a constant or another symbol, once a guard has shown that
        self.factor = 1  # of which it is known to be a multiple

    def pinned(self) -> Any:
        """The example's value, under a guard that every call has it."""
        operator.eq(self, self.example)
        return self.example

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, specification: str) -> str:
        return format(self.example, specification)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __add__ = __radd__ = _arithmetic("{} + {}", operator.add)
    __mul__ = __rmul__ = _arithmetic("{} * {}", operator.mul)
    __and__ = __rand__ = _arithmetic("{} & {}", operator.and_)
    __or__ = __ror__ = _arithmetic("{} | {}", operator.or_)
    __sub__ = _arithmetic("{} - {}", operator.sub)
    __rsub__ = _arithmetic("{} - {}", operator.sub, reflected=True)
    __floordiv__ = _arithmetic("{} // {}", operator.floordiv)
    __rfloordiv__ = _arithmetic("{} // {}", operator.floordiv, reflected=True)
    __truediv__ = _arithmetic("{} / {}", operator.truediv)
    __rtruediv__ = _arithmetic("{} / {}", operator.truediv, reflected=True)
    __mod__ = _arithmetic("{} % {}", operator.mod)
    __rmod__ = _arithmetic("{} % {}", operator.mod, reflected=True)
    __pow__ = _arithmetic("{} ** {}", operator.pow)
    __rpow__ = _arithmetic("{} ** {}", operator.pow, reflected=True)
    __lshift__ = _arithmetic("{} << {}", operator.lshift)
    __rlshift__ = _arithmetic("{} << {}", operator.lshift, reflected=True)
    __rshift__ = _arithmetic("{} >> {}", operator.rshift)
    __neg__, __abs__ = _arithmetic("-{}", operator.neg), _arithmetic("abs({})", abs)
    __ceil__, __floor__ = _arithmetic("ceil({})", math.ceil), _arithmetic("floor({})", math.floor)
    __round__ = _arithmetic("round({})", lambda number: round(number))
    bit_length = _arithmetic("{}.bit_length()", int.bit_length)


_NUMBERS = (Symbol, int, float, np.number)


def cast(kind: Callable[[Any], Any], number: Any) -> Any:
    """`kind(number)` for a NumPy scalar type, which unlike that keeps a symbol symbolic."""
    if not isinstance(number := _simplest(number), Symbol):
        return kind(number)
    if isinstance(number.example, np.number):
        number = number.trace.compute(_operand(number.trace, number), number.example)
    return Symbol(number.trace, number.variable, kind(number.example))  # packing converts it, as does `_operand`


def example_of(number: Any) -> Any:
    """A symbol's example, with no guard. Anything else is returned as it is."""
    return number.example if isinstance(number, Symbol) else number


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested tuples, named or not, with `function` applied to all else in them."""
    if not isinstance(tree, tuple):
        return function(tree)
    return getattr(tree, "_make", tuple)([map_leaves(function, member) for member in tree])


def common_steps(first: Sequence[Step], second: Sequence[Step]) -> int:
    """How many steps two traces share before they part."""
    return next((number for number, pair in enumerate(zip(first, second, strict=False)) if operator.ne(*pair)), 0)


def _simplest(number: Any) -> Any:
    while isinstance(number, Symbol) and number.equal_to is not None:
        number = number.equal_to
    return int(number) if isinstance(number, bool) else number


def _note_equal(left: Any, right: Any) -> None:
    """Lets later steps use one for the other, which folds many of them away."""
    if isinstance(left, Symbol):
        left.equal_to = right
    else:
        right.equal_to = left


def _operand(trace: Trace, number: Any) -> str:
    if isinstance(number, Symbol) and number.trace is not trace:
        raise RuntimeError("a size from an earlier plan was kept and used again; planners must cache none")
    example = example_of(number)
    is_numpy = isinstance(example, np.number)
    text = number.variable if isinstance(number, Symbol) else f"({example.item() if is_numpy else example!r})"
    return f"np.{example.dtype.name}({text})" if is_numpy else text


def _source_of(result: Any, names: dict[str, Any]) -> str:
    """An expression for a result. Objects that have no literal are added to `names`."""
    result = _simplest(result) if isinstance(result, Symbol) else result
    if isinstance(result, Symbol):
        return result.variable
    if isinstance(result, Apply):
        return _source_of(result.function, names) + _source_of(result.arguments, names)
    if isinstance(result, tuple):
        return f"({''.join(f'{_source_of(member, names)}, ' for member in result)})"
    if type(result) is int:
        return repr(result)
    names[name := f"c{len(names)}"] = result
    return name


def _pattern_of(parameter: Any, needed: set[str]) -> str:
    """The target of an assignment that unpacks the `needed` symbols from an argument."""
    if isinstance(parameter, Symbol) and parameter.variable in needed:
        return parameter.variable
    members = [_pattern_of(member, needed) for member in parameter] if isinstance(parameter, tuple) else []
    return f"({', '.join(members)},)" if set(members) - {"_"} else "_"
