"""Runs ordinary Python on symbolic numbers, and records what it does with them as straight-line code.

A `Symbol` has the value of one example, so code that uses it runs as usual. Its `Trace` records each operation. A
comparison returns a plain bool, and is recorded as a guard: the trace holds for all inputs that pass the same guards.
Whatever needs a real number, such as `range`, `int`, `hash` or NumPy, pins the symbol: it gets the example's value,
under a guard on that value. So does arithmetic that int64 and float64 cannot do.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_ROUNDER = 1.5 * 2**52  # adding it leaves a float64 no bits for a fraction


class Step(NamedTuple):
    operation: str
    operands: tuple[Any, ...]  # symbols and constants: all integers, or all floats
    result: Symbol | bool  # a guard has the outcome that its comparison must have


class Trace:
    def __init__(self) -> None:
        self.inputs: list[Symbol] = []
        self.steps: list[Step] = []
        self._results: dict[tuple[str, ...], Any] = {}  # so that nothing is recorded twice

    def input(self, example: float) -> Any:
        self.inputs.append(Symbol(self, f"input{len(self.inputs)}", example))
        return self.inputs[-1]

    def record(self, operation: str, operands: tuple[Any, ...], example: Any) -> Any:
        if any(isinstance(operand, Symbol) and operand.trace is not self for operand in operands):
            raise RuntimeError("a size from an earlier plan was kept and used again; planners must cache none")
        key = operation, *(operand.name if isinstance(operand, Symbol) else repr(operand) for operand in operands)
        if key not in self._results:
            result = example if isinstance(example, bool) else Symbol(self, f"step{len(self.steps)}", example)
            self.steps.append(Step(operation, operands, result))
            self._results[key] = result
        return self._results[key]


def _operation(function: Callable[..., Any], *, reflected: bool = False, floats: bool = True) -> Any:
    """The method of `Symbol` for a function that a trace can hold. Without `floats`, it takes only integers."""

    def method(self: Symbol, *others: Any) -> Any:
        if not all(isinstance(other, Symbol | int | float | np.number) for other in others):
            return NotImplemented
        others = tuple(int(other) if isinstance(other, bool) else other for other in others)
        operands = (*others, self) if reflected else (self, *others)
        examples = [*map(example_of, operands)]
        result = function(*examples)
        in_floats = float in map(type, (*examples, result))
        shifts_too_far = function is operator.lshift and examples[1] > 63
        if not all(map(_is_plain, (*examples, result))) or (in_floats and not floats) or shifts_too_far:
            return function(*map(pinned, operands))
        if in_floats:
            operands = tuple(map(_as_float, operands))
        elif type(operands[-1]) is int and operands[-1] == _NEUTRAL.get(function):
            return self
        return self.trace.record(function.__name__.strip("_"), operands, result)

    return method


_NEUTRAL: dict[Any, int] = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}


class Symbol:
    """A number that a trace computes."""

    __slots__ = ("example", "name", "trace")
    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic with a symbol to it

    def __init__(self, trace: Trace, name: str, example: Any):
        self.trace, self.name, self.example = trace, name, example

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, specification: str) -> str:
        return format(self.example, specification)

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Any:
        return -math.ceil(-self)

    def __ceil__(self) -> Any:
        return self if type(self.example) is int else self._ceil()

    def __round__(self) -> Any:
        return math.ceil(self + _ROUNDER - _ROUNDER) if abs(self) < 2**51 else round(pinned(self))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pow__(self, other: Any) -> Any:
        return pinned(self) ** other

    def __rpow__(self, base: Any) -> Any:
        return (
            1 << self if type(base) is type(self.example) is int and base == 2 and self >= 0 else base ** pinned(self)
        )

    def __rshift__(self, other: Any) -> Any:
        return self // (1 << other)

    def __rrshift__(self, other: Any) -> Any:
        return other // (1 << self)

    __eq__, __ne__, __lt__, __le__ = map(_operation, (operator.eq, operator.ne, operator.lt, operator.le))
    __gt__, __ge__, _ceil = map(_operation, (operator.gt, operator.ge, math.ceil))  # type: ignore[arg-type]
    __add__ = __radd__ = _operation(operator.add)
    __mul__ = __rmul__ = _operation(operator.mul)
    __and__ = __rand__ = _operation(operator.and_)
    __or__ = __ror__ = _operation(operator.or_)
    __sub__, __rsub__ = _operation(operator.sub), _operation(operator.sub, reflected=True)
    __lshift__, __rlshift__ = _operation(operator.lshift), _operation(operator.lshift, reflected=True)
    __truediv__, __rtruediv__ = _operation(operator.truediv), _operation(operator.truediv, reflected=True)
    __mod__, __rmod__ = _operation(operator.mod, floats=False), _operation(operator.mod, reflected=True, floats=False)
    __floordiv__ = _operation(operator.floordiv, floats=False)
    __rfloordiv__ = _operation(operator.floordiv, reflected=True, floats=False)
    bit_length = _operation(int.bit_length)


def cast(kind: Callable[[Any], Any], number: Any) -> Any:
    """`kind(number)` for a NumPy scalar type, as a kernel's argument. A symbol stays one, until it is computed with."""
    if not (isinstance(number, Symbol) and _is_plain(number.example)):
        return kind(pinned(number))
    example = kind(number.example)
    if example.dtype.kind == "f" and example.itemsize >= 4:
        return Symbol(number.trace, _as_float(number).name, example)
    if example.dtype.kind in "iu" and type(number.example) is int:
        limits = np.iinfo(example.dtype)
        # These are guards. The example passes them, or `kind` would have raised.
        if (limits.min == -(2**63) or number >= limits.min) and (limits.bits == 64 or number <= limits.max):
            return Symbol(number.trace, number.name, example)
    return kind(pinned(number))


def pinned(number: Any) -> Any:
    """A symbol's example, under a guard that every call has that value. Anything else is returned as it is."""
    if not isinstance(number, Symbol):
        return number
    source = next(each for each in _symbols_of(number.trace) if each.name == number.name)  # from before any cast
    number.trace.record("eq", (source, source.example), True)
    return number.example


def example_of(number: Any) -> Any:
    """A symbol's example, with no guard. Anything else is returned as it is."""
    return number.example if isinstance(number, Symbol) else number


def _symbols_of(trace: Trace) -> list[Symbol]:
    return [*trace.inputs, *(step.result for step in trace.steps if isinstance(step.result, Symbol))]


def _is_plain(example: Any) -> bool:
    return type(example) in (float, bool) or (type(example) is int and abs(example) < 2**63)


def _as_float(number: Any) -> Any:
    if isinstance(number, Symbol) and type(number.example) is int:
        return number.trace.record("float", (number,), float(number.example))
    return number if isinstance(number, Symbol) else float(number)
