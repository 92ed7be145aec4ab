"""Stand-ins for a function's arguments, which write down what is done to them and compute nothing.

This runs in every call, so it checks and promotes nothing: `tracer` does that once for each distinct record.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from fa_numba.tracing.graph import BOOL, FLOAT, INT32, INT64
from fa_numba.tracing.semantics import OPERATIONS, Untraceable

NUMBERS = (int, float, np.generic)
_CASTS = {"bool": BOOL, "int32": INT32, "int64": INT64, "float32": FLOAT, "float64": FLOAT}
_ELEMENTS = _CASTS | dict.fromkeys(("int8", "uint8", "int16", "uint16"), INT32)
_ELEMENTS |= {"uint32": INT64, "float16": FLOAT, "bfloat16": FLOAT}

# Python's and PyTorch's names for NumPy's operations.
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"}
_OPERATORS |= {"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"}
_OPERATORS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS |= {"eq": "equal", "ne": "not_equal"}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
_NAMES = {name: name for name in OPERATIONS} | _OPERATORS | _COMPARISONS | _UNARY
_NAMES |= {"div": "divide", "true_divide": "divide", "min": "minimum", "max": "maximum", "fabs": "absolute"}
_NAMES |= {"bitwise_not": "invert", "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift"}
_NAMES |= {"clamp_min": "maximum", "clamp_max": "minimum", "bool": "to_bool", "int": "to_int32", "long": "to_int64"}
_NAMES |= {"float": "to_float", "double": "to_float", "clone": "positive"}

_CLOSED_OVER = "an array that a function closes over cannot be indexed or used; pass it in mod_args"


class Record(list[tuple[Any, ...]]):
    """Each step is an operation's name and its operands: the positions of earlier steps, or (kind, constant) pairs."""

    captured: dict[str, Any] | None = None  # where closed-over PyTorch tensors go, if they are allowed

    def step(self, name: str, *operands: Any) -> Traced:
        self.append((name, *map(self.operand, operands)))
        return Traced(self, len(self) - 1)

    def argument(self, name: str, value: Any) -> Traced:
        """The stand-in for an array or a number of `mod_args`."""
        if isinstance(value, NUMBERS):
            self.append(("number", name, kind_of_number(value)))
            return Traced(self, len(self) - 1)
        if (kind := kind_of_elements(value.dtype)) is None:
            raise TypeError(f"mod_args[{name!r}] is {value.dtype}; it must be one of {', '.join(_ELEMENTS)}")
        self.append(("array", name, kind, ndim := len(value.shape)))
        return Traced(self, len(self) - 1, ndim)

    def operand(self, value: Any) -> Any:
        if type(value) is int and -(2**31) <= value < 2**31:  # the usual constant
            return INT32, value
        if type(value) is Traced:
            if value.record is not self:
                raise Untraceable("a value was kept from another call of the function; compute it anew")
            return value.position
        if isinstance(value, NUMBERS) or (isinstance(value, np.ndarray) and not value.ndim):
            kind = kind_of_number(value)
            return kind, repr(float(value)) if kind == FLOAT else int(value)
        if self.captured is not None and hasattr(value, "__torch_function__"):
            name = next((name for name, known in self.captured.items() if known is value), None)
            self.captured[name := name or f"captured {len(self.captured)}"] = value
            return self.argument(name, value).position
        if hasattr(value, "shape"):
            raise Untraceable(_CLOSED_OVER)
        raise Untraceable(f"{value!r:.40} is not a number; a function works on one score, with integer indices")


def kind_of_number(number: Any) -> str:
    """An integer is an int32 unless it needs more bits."""
    if type(number) is int and -(2**31) <= number < 2**31:
        return INT32
    kind = kind_of_elements(number.dtype) if hasattr(number, "dtype") else None
    if kind == FLOAT or isinstance(number, float):
        return FLOAT
    if kind == BOOL or isinstance(number, bool):
        return BOOL
    if not isinstance(value := number if isinstance(number, int) else number.item(), int) or value.bit_length() > 63:
        raise Untraceable(f"{number!r:.40} is neither a float nor an integer that fits int64")
    return INT32 if -(2**31) <= value < 2**31 else INT64


@cache
def kind_of_elements(dtype: Any) -> str | None:
    """The kind to which an array's elements are widened as they are read."""
    return _ELEMENTS.get(str(dtype).removeprefix("torch."))


def _refuse(message: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(message)

    return method


class Traced:
    """A value that is known only when the kernel runs. It behaves as a NumPy array or a PyTorch tensor would."""

    __slots__ = ("ndim", "position", "record")
    device = None

    def __init__(self, record: Record, position: int, ndim: int = 0) -> None:
        self.record, self.position, self.ndim = record, position, ndim

    __bool__ = _refuse(
        "`if`, `and`, `or`, `not`, `min`, `max` and `a < b < c` cannot take a traced value; "
        "write np.where, &, |, ~, np.minimum, np.maximum and (a < b) & (b < c)"
    )
    __index__ = __array__ = _refuse(f"{_CLOSED_OVER}. To cast, write x.astype(np.float32)")
    __int__ = __float__ = _refuse(
        "a traced value is no Python number; write x.astype(np.int32), or np.exp for math.exp"
    )
    __len__ = __iter__ = _refuse(
        "a traced value has no len and cannot be looped over; write array.shape[0], or index it"
    )
    __setitem__ = _refuse("a function cannot write to an array; write np.where")
    __matmul__ = __rmatmul__ = _refuse("a function works on one score, and cannot multiply matrices; write out the sum")
    __round__ = _refuse("round is not supported; write np.floor(x + 0.5)")

    def __getitem__(self, indices: Any) -> Traced:
        indices = indices if type(indices) is tuple else (indices,)
        element = self.record.step("index", self, *indices)
        element.ndim = self.ndim - len(indices)
        return element

    def __divmod__(self, other: Any) -> tuple[Traced, Traced]:
        return self.record.step("floor_divide", self, other), self.record.step("remainder", self, other)

    @property
    def shape(self) -> tuple[Traced, ...]:
        """Extents are run-time values, so that a new length compiles nothing."""
        return tuple(self.record.step("extent", self, axis) for axis in range(self.ndim))

    @property
    def dtype(self) -> Traced:
        """Good only as the target of a cast."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_call, self.record, name, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        return _call(self.record, ufunc.__name__ if method == "__call__" else method, *operands, **keywords)

    def __array_function__(self, function: Any, _: Any, operands: Any, keywords: dict[str, Any]) -> Any:
        return _call(self.record, function.__name__, *operands, **keywords)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any = (), keywords: Any = None) -> Any:
        everything = [*operands, *(keywords or {}).values()]
        everything += [member for each in everything if isinstance(each, tuple | list) for member in each]
        record, name = next(each for each in everything if type(each) is Traced).record, function.__name__
        if name == "__getitem__":
            return Traced(record, record.operand(operands[0]), operands[0].ndim)[operands[1]]
        if name.startswith("__r") and name[3:-2] in _NAMES:
            return _call(record, name[3:-2], *operands[::-1])
        return _call(record, name.strip("_") if name.startswith("__") else name, *operands, **(keywords or {}))


def _define_operator(python_name: str, name: str, *, swap: bool = False) -> None:
    def method(self: Traced, *other: Any) -> Traced:
        record = self.record
        if not other:
            record.append((name, self.position))
        elif swap:
            record.append((name, record.operand(other[0]), self.position))
        else:
            record.append((name, self.position, record.operand(other[0])))
        return Traced(record, len(record) - 1)

    setattr(Traced, f"__{'r' * swap}{python_name}__", method)


for _python_name, _name in (_OPERATORS | _COMPARISONS | _UNARY).items():
    _define_operator(_python_name, _name)
for _python_name, _name in _OPERATORS.items():
    _define_operator(_python_name, _name, swap=True)


def _call(record: Record, name: str, /, *operands: Any, **keywords: Any) -> Any:
    """Records a function or a method of NumPy's or PyTorch's."""
    if name in _NAMES and not keywords:
        return record.step(_NAMES[name], *operands)
    if name == "clip" and len(operands) == 3 and not keywords and operands[1] is not None and operands[2] is not None:
        return record.step("minimum", record.step("maximum", *operands[:2]), operands[2])  # as below, but sooner
    match name, operands, keywords:
        case "clip" | "clamp", (x, *ends), _ if keywords.keys() <= {"min", "max", "a_min", "a_max"}:
            low, high = (*ends, None, None)[:2]
            low, high = (
                keywords.get("min", keywords.get("a_min", low)),
                keywords.get("max", keywords.get("a_max", high)),
            )
            x = x if low is None else record.step("maximum", x, low)
            return x if high is None else record.step("minimum", x, high)
        case "div", (_, _), {"rounding_mode": "floor"}:
            return record.step("floor_divide", *operands)
        case "astype" | "to" | "type_as", (x, *targets), _:
            dtypes = [each for each in (*targets, keywords.get("dtype")) if not _is_device(each, name)]
            return _cast(record, x, dtypes[0]) if dtypes else x
        case "zeros_like" | "new_zeros" | "ones_like" | "new_ones", (x, *_), _:
            return _cast(record, int("ones" in name), keywords.get("dtype", x))
        case "full_like" | "new_full", (x, *_, fill), _:
            return _cast(record, fill, keywords.get("dtype", x))
        case "size", (x, int(axis)), _:
            return x.shape[axis]
    if name in _NAMES:
        raise Untraceable(f"{name} takes no {', '.join(keywords)} here; give it its operands alone, by position")
    raise Untraceable(
        f"{name} is not supported; write it with arithmetic, comparisons, bit operations, indexing, and NumPy's where, "
        "minimum, maximum, clip, exp, exp2, log, log2, sqrt, tanh, sin, cos and floor"
    )


def _is_device(target: Any, method: str) -> bool:
    return target is None or (method == "to" and (isinstance(target, str) or type(target).__name__ == "device"))


def _cast(record: Record, value: Any, dtype: Any) -> Traced:
    if type(dtype) is Traced:
        return record.step("cast_like", value, dtype)
    name = np.dtype(dtype).name if isinstance(dtype, type | str) else str(dtype).removeprefix("torch.")
    if name not in _CASTS:
        raise Untraceable(f"there is no cast to {name:.40}; cast to {', '.join(_CASTS)}")
    return record.step(f"to_{_CASTS[name]}", value)
