"""Every way in which a function may call an operation: the table that the tracer accepts, and the tests go through.

A key is "np.NAME" for NumPy's function, "torch.NAME" for PyTorch's, or "x.NAME" for a method or an operator. An entry
has the library's own parameters, less those that are refused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from fa_numba.tracing.graph import BOOL, FLOAT64, INT64
from fa_numba.tracing.semantics import apply, cast, dot, total, updated, where
from fa_numba.tracing.values import Row, Untraceable, Value, as_value, promoted, rank

Form = Callable[..., Any]
DEVICE = "a device"  # stands for any `torch.device`


def _named(*groups: str) -> dict[str, str]:
    """Reads "neg=negative sin" as {"neg": "negative", "sin": "sin"}."""
    return {word.split("=")[0]: word.split("=")[-1] for group in groups for word in group.split()}


_UNARY = "abs=absolute absolute negative square floor ceil trunc sqrt exp exp2 expm1 log log2 log1p tanh sin cos"
_BINARY = "multiply true_divide=divide floor_divide remainder fmod less less_equal greater greater_equal not_equal"
_BINARY += " bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
_NUMPY_UNARY = _named(_UNARY, "positive fabs sign rint invert logical_not")
_NUMPY_BINARY = _named(_BINARY, "add subtract divide power equal minimum maximum left_shift right_shift")
_TORCH_UNARY = _named(_UNARY, "neg=negative sign=sgn round bitwise_not=invert logical_not reciprocal rsqrt sigmoid erf")
_TORCH_BINARY = _named(_BINARY, "mul=multiply lt=less le=less_equal gt=greater ge=greater_equal eq=equal ne=not_equal")
_TORCH_BINARY |= _named("bitwise_left_shift=left_shift bitwise_right_shift=right_shift")
_OPERATORS = _named("add sub=subtract mul=multiply truediv=divide floordiv=floor_divide mod=remainder pow=power")
_OPERATORS |= _named("lshift=left_shift rshift=right_shift and=bitwise_and or=bitwise_or xor=bitwise_xor")
_COMPARISONS = _named("lt=less le=less_equal gt=greater ge=greater_equal eq=equal ne=not_equal")
_CASTS = _named("bool int=int32 long=int64 half=float16 bfloat16 float=float32 double=float64")


def _unary(name: str) -> Form:
    return lambda input: apply(name, input)


def _binary(name: str) -> Form:
    return lambda input, other: apply(name, input, other)


def _operator(name: str) -> Form:
    def form(input: Any, other: Any) -> Any:
        left, right = map(_first, _values(input, other))
        if name in ("multiply", "divide") and left.rules.torch_default and left.is_weak and not right.is_weak:
            # PyTorch multiplies the tensor, or its reciprocal, by the number.
            return apply("multiply", apply("reciprocal", other) if name == "divide" else other, input)
        return apply(name, input, other)

    return form


def _reflected(form: Form) -> Form:
    return lambda input, other: form(other, input)


def _in_place(form: Form) -> Form:
    return wraps(form)(lambda input, *others, **keywords: updated(input, form(input, *others, **keywords)))


def _as_array(operand: Any) -> Any:
    return cast((BOOL, INT64, FLOAT64)[rank(operand.dtype)], operand) if isinstance(operand, Value) else operand


def _on_arrays(form: Form) -> Form:
    """One of NumPy's functions, which makes arrays of Python numbers that meet no array."""

    @wraps(form)
    def converting(*operands: Any, **keywords: Any) -> Any:
        traced = [_first(each) for each in (*operands, *keywords.values()) if isinstance(each, Value | list)]
        if not all(each.is_weak for each in traced):
            return form(*operands, **keywords)
        result = form(*map(_as_array, operands), **{name: _as_array(each) for name, each in keywords.items()})
        return replace(result, is_weak=bool(result.rules.torch_default))  # PyTorch takes NumPy's scalars for Python's

    return converting


def _one_of(name: str, option: Any, *allowed: Any) -> Any:
    if option not in allowed:
        raise Untraceable(f"{name} must be {' or '.join(map(repr, allowed))} here")
    return option


def _first(operand: Value | Row) -> Value:
    return operand[0] if isinstance(operand, list) else operand


def _values(*operands: Any) -> list[Any]:
    """The operands, with a `Value` for each Python number."""
    rules = next(_first(each).rules for each in operands if isinstance(each, Value | list))
    return [each if isinstance(each, list) else as_value(each, rules) for each in operands]


def _common_dtype(*operands: Any) -> str:
    return promoted([*map(_first, _values(*operands))])


def _scaled(name: str) -> Form:
    def form(input: Any, other: Any, *, alpha: Any = 1) -> Any:
        if alpha == 1:
            return apply(name, input, other)
        dtype = _common_dtype(input, other)
        product = apply("multiply", cast(dtype, _values(input, other)[1]), alpha)
        return apply(name, input, cast(dtype, product))

    return form


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    mode = _one_of("rounding_mode", rounding_mode, None, "floor", "trunc")
    return apply(f"{mode}_divide" if mode else "divide", input, other)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    ends = {name: end for name, end in (("clamp_min", min), ("clamp_max", max)) if end is not None}
    result = cast(_common_dtype(input, *ends.values()), _values(input, *ends.values())[0])
    for name, end in ends.items():
        result = apply(name, result, end)
    return result


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return _clamp(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _extreme(name: str) -> Form:
    def form(input: Any, other: Any) -> Any:
        if not isinstance(other, Value | list) or _first(other).is_weak:
            raise Untraceable(f"max and min take a number for an axis; write np.{name}, or clamp")
        return apply(name, input, other)

    return form


def _round(a: Any, decimals: int = 0) -> Any:
    _one_of("decimals", decimals, 0)
    return apply("round", a)


def _gelu(input: Any, *, approximate: str = "none") -> Any:
    return apply("gelu" if _one_of("approximate", approximate, "none", "tanh") == "none" else "tanh_gelu", input)


def _activation(name: str) -> Form:
    def form(input: Any, inplace: bool = False) -> Any:
        result = apply(name, input)
        return updated(input, result) if _one_of("inplace", inplace, False, True) else result

    return form


def _astype(x: Any, dtype: str, /) -> Any:
    return cast(dtype if dtype == "bfloat16" else np.dtype(dtype).name, x)


def _as(dtype: str, input: Any) -> Any:
    """PyTorch's cast, which returns a tensor itself if it has the dtype."""
    return input if _first(input).dtype == dtype and not _first(input).is_weak else cast(dtype, input)


def _to(input: Any, target: Any = None, dtype: str | None = None, *, device: Any = None) -> Any:
    if isinstance(target, Value | list):
        return _as(_first(target).dtype, input)
    if target is not None and target != DEVICE and not target.startswith(("cpu", "cuda")):
        dtype = target
    return _as(dtype, input) if dtype else input


def _full(model: Any, fill: Any, dtype: str | None) -> Any:
    """`fill` in a dtype, which is by default the model's. It has as many elements as the model."""
    filled = cast(dtype or _first(model).dtype, _values(model, fill)[1])
    return where(apply("logical_or", model, True), filled, filled)


def _like(fill: int) -> Form:
    return lambda input, *, dtype=None, device=None: _full(input, fill, dtype)


def _new_full(input: Any, size: Any, fill_value: Any, *, dtype: str | None = None, device: Any = None) -> Any:
    _one_of("size", size, ())
    return _full(_first(input), fill_value, dtype)


def _new(fill: int) -> Form:
    return lambda input, size, *, dtype=None, device=None: _new_full(input, size, fill, dtype=dtype)


def _masked_fill(input: Any, mask: Any, value: Any) -> Any:
    return where(mask, _full(input, value, None), input)


def _as_row(operand: Any) -> Row:
    if not isinstance(operand, list):
        raise Untraceable("a function works on one score; only a last axis of an array can be reduced")
    return operand


def _sum(row: Row) -> Value:
    if row[0].dtype.startswith("u") and not row[0].rules.torch_default:
        raise Untraceable("the sum of unsigned integers is a uint64; cast them to int64 first")
    return total(row, row[0].dtype if rank(row[0].dtype) == 2 else INT64)


def _logical(name: str, row: Row) -> Value:
    keeps_dtype = row[0].dtype == "uint8" and row[0].rules.torch_default
    return cast("uint8" if keeps_dtype else BOOL, reduce(partial(apply, name), row))


def _reduction(function: Callable[[Row], Value]) -> Form:
    def form(input: Any, axis: int | None = None, *, dim: int | None = None) -> Value:
        _one_of("the axis", axis if dim is None else dim, None, -1, 0)
        return function(_as_row(input))

    return form


def _dot(a: Any, b: Any, /) -> Value:
    return dot(_as_row(a), _as_row(b))


_SHARED: dict[str, Form] = {"sum": _reduction(_sum), "dot": _dot}
_SHARED |= {"any": _reduction(partial(_logical, "logical_or")), "all": _reduction(partial(_logical, "logical_and"))}
_LIKE: dict[str, Form] = {"zeros_like": _like(0), "ones_like": _like(1)}
_LIKE |= {"full_like": lambda input, fill_value, *, dtype=None, device=None: _full(input, fill_value, dtype)}

_NUMPY: dict[str, Form] = {
    **{alias: _unary(name) for alias, name in _NUMPY_UNARY.items() if alias != "abs"},
    **{alias: _binary(name) for alias, name in _NUMPY_BINARY.items() if alias != "true_divide"},
    "where": lambda condition, x, y, /: where(condition, x, y),
    "clip": _clip,
    "round": _round,
    "astype": _astype,
    "matmul": _dot,
    "erf": lambda input: apply("erf", input if _first(input).dtype == "float32" else cast("float64", input)),  # SciPy's
}
# These are PyTorch's functions and its methods alike, and have methods that work in place.
_TORCH: dict[str, Form] = {
    **{alias: _unary(name) for alias, name in _TORCH_UNARY.items()},
    **{alias: _binary(name) for alias, name in _TORCH_BINARY.items()},
    **{alias: _scaled(name) for alias, name in _named("add sub=subtract subtract").items()},
    **dict.fromkeys(("div", "divide"), _div),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "pow": lambda input, exponent: apply("power", input, exponent),
    "relu": _unary("relu"),
    "masked_fill": _masked_fill,
}
_TORCH_COPYING: dict[str, Form] = {
    **{name: _binary(name) for name in ("minimum", "maximum")},
    **{name[:3]: _extreme(name) for name in ("minimum", "maximum")},
    "clone": lambda input: cast(_first(input).dtype, input),
    "positive": lambda input: input,
    "matmul": _dot,
}
_TORCH_FUNCTIONS: dict[str, Form] = {
    "where": lambda condition, input, other: where(condition, input, other),
    "relu": _activation("relu"),
    "silu": _activation("silu"),
    "gelu": _gelu,
    "softplus": lambda input, beta=1.0, threshold=20.0: apply("softplus", input, beta, threshold),
    "log_sigmoid": _unary("logsigmoid"),
}
_METHODS: dict[str, Form] = {
    **{f"{name}_": _in_place(form) for name, form in _TORCH.items()},
    **{f"__{alias}__": _operator(name) for alias, name in (_OPERATORS | _COMPARISONS).items()},
    **{f"__r{alias}__": _reflected(_operator(name)) for alias, name in _OPERATORS.items()},
    **{f"__i{alias}__": _in_place(_operator(name)) for alias, name in _OPERATORS.items()},
    **{f"__{alias}__": _unary(name) for alias, name in _named("neg=negative abs=absolute invert").items()},
    **{alias: partial(_as, dtype) for alias, dtype in _CASTS.items()},
    "__pos__": lambda input: input if _first(input).rules.torch_default else apply("positive", input),
    "__matmul__": _dot,
    "where": lambda input, condition, other: where(condition, input, other),
    "astype": _astype,
    "to": _to,
    "type_as": lambda input, other: _as(_first(other).dtype, input),
    "new_zeros": _new(0),
    "new_ones": _new(1),
    "new_full": _new_full,
}

FORMS: dict[str, Form] = {f"np.{name}": _on_arrays(form) for name, form in (_NUMPY | _SHARED | _LIKE).items()}
FORMS |= {
    f"torch.{name}": form for name, form in (_TORCH | _TORCH_COPYING | _SHARED | _LIKE | _TORCH_FUNCTIONS).items()
}
FORMS |= {f"x.{name}": form for name, form in (_TORCH | _TORCH_COPYING | _SHARED | _METHODS).items()}
