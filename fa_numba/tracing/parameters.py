"""Which of `mod_args` a function takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

INPUTS = {"score_mod": ("score", "b", "h", "p", "j"), "mask_mod": ("b", "h", "p", "j")}
_REMEMBERED = 1024
_known: dict[Any, tuple[tuple[str, bool], ...]] = {}


def names_taken(option: str, function: Callable[..., Any], available: Collection[str]) -> list[str]:
    """The names in `available` that the function's later parameters have. `option` is "score_mod" or "mask_mod"."""
    names = []
    for name, is_required in _later_parameters(option, function):
        if name in available:
            names.append(name)
        elif is_required:
            usage = f"{option}({', '.join(INPUTS[option])}, ...)"
            raise TypeError(f"{option} has a parameter {name!r}, which mod_args lacks; it is called as {usage}")
    return names


def _later_parameters(option: str, function: Callable[..., Any]) -> tuple[tuple[str, bool], ...]:
    """`inspect` takes 10 µs, so its answer is kept under the function's code, which a new lambda shares."""
    if type(function) is not FunctionType or function.__dict__:  # a wrapper's signature is not its code's
        return _inspected(option, function)
    key = option, function.__code__, len(function.__defaults__ or ()), *(function.__kwdefaults__ or ())
    if (parameters := _known.get(key)) is None:
        if len(_known) >= _REMEMBERED:
            _known.clear()
        parameters = _known[key] = _inspected(option, function)
    return parameters


def _inspected(option: str, function: Callable[..., Any]) -> tuple[tuple[str, bool], ...]:
    usage = f"{option} must be a function of ({', '.join(INPUTS[option])}) and any of mod_args"
    if not callable(function):
        raise TypeError(f"{usage}, not {type(function).__name__}")
    signature = inspect.signature(function)
    try:
        bound = signature.bind_partial(*INPUTS[option]).arguments
    except TypeError:
        raise TypeError(f"{usage}, but it takes {signature}") from None
    named = (each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return tuple((each.name, each.default is each.empty) for each in named if each.name not in bound)
