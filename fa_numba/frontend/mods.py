"""The options `score_mod`, `mask_mod`, `mod_args` and `mod_grads`.

Each call traces its functions. From then on the graphs are settings, and each of `mod_args` is an argument of its own.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from fa_numba.runtime.device import DEVICE_OF
from fa_numba.runtime.foreign_arrays import adopt, is_foreign
from fa_numba.tracing.graph import FLOAT32, FLOAT64, Graph
from fa_numba.tracing.recording import NUMBERS
from fa_numba.tracing.tracer import trace

FUNCTIONS = ("score_mod", "mask_mod")
_float_bits, _as_word = struct.Struct("d").pack, struct.Struct("Q").unpack


class NumberBits(int):
    """A number of `mod_args` as the 64 bits that a kernel gets: those of a float64, or of an int64."""


def argument_name(name: str) -> str:
    """What the front end, its errors and its plans call an entry of `mod_args`."""
    return f"mod_args[{name!r}]"


def score_dtype(q: Any) -> str:
    """The dtype of the scores that a function gets, from the queries of any library."""
    dtype = getattr(q, "dtype", None)
    return FLOAT64 if isinstance(q, (list, tuple)) or getattr(dtype, "itemsize", 0) == 8 else FLOAT32


def traced(options: Mapping[str, Any], q: Any) -> dict[str, Any]:
    """The options with graphs for functions, and with only those `mod_args` that are read or differentiated.

    Tracing them again changes nothing.
    """
    given = options.get("mod_args")
    if given is not None and type(given) is not dict and not isinstance(given, Mapping):
        raise TypeError(f"mod_args must be a dict of arrays and numbers by name, not {type(given).__name__}")
    mod_args = {name: _array_or_number(name, value) for name, value in given.items()} if given else {}
    result = dict(options)
    used: list[str] = []
    for option in FUNCTIONS:
        if (function := options.get(option)) is not None:
            if type(function) is not Graph:
                result[option] = trace(option, function, mod_args, score=score_dtype(q))
            used += result[option].arguments
    if (wanted := options.get("mod_grads")) is not None:
        result["mod_grads"] = _checked_names(wanted, mod_args)
        used += wanted
    if mod_args and options.get("score_mod") is None and options.get("mask_mod") is None:
        raise ValueError("mod_args is for score_mod and mask_mod, but both are None; pass one or drop mod_args")
    # Another library's array stays as it came, so that the call knows to keep it alive.
    result["mod_args"] = {name: given[name] if given and is_foreign(given[name]) else mod_args[name] for name in used}
    return result


def flattened(options: Mapping[str, Any], q: Any) -> dict[str, Any]:
    """The traced options, with each of `mod_args` under its `argument_name`."""
    result = traced(options, q)
    for name, value in result.pop("mod_args").items():
        result[argument_name(name)] = bits_of(value) if isinstance(value, NUMBERS) else value
    return result


def _array_or_number(name: str, value: Any) -> Any:
    if type(value) in DEVICE_OF or isinstance(value, (*NUMBERS, np.ndarray)):
        return value
    if (adopted := adopt(argument_name(name), value)) is not None:
        return adopted[1]
    if hasattr(value, "shape") and hasattr(value, "dtype"):  # as `explain` takes for a named GPU
        return value
    if not hasattr(value, "__array__") and not isinstance(value, list | tuple):
        raise TypeError(f"{argument_name(name)} must be an array or a number, not {type(value).__name__}")
    return np.asarray(value)


def bits_of(number: Any) -> NumberBits:
    is_float = isinstance(number.item() if isinstance(number, np.generic) else number, float)
    return NumberBits(_as_word(_float_bits(number))[0] if is_float else int(number) % 2**64)


def _checked_names(names: Any, mod_args: Mapping[str, Any]) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"mod_grads must be a list of names from mod_args, not {names!r:.60}")
    for name in names:
        if name not in mod_args:
            raise ValueError(f"mod_grads names {name!r}, but mod_args has only {sorted(mod_args)}")
        if isinstance(mod_args[name], NUMBERS):
            raise TypeError(f"mod_grads names {name!r}, which is a number; pass it as an array with no axes")
    return tuple(dict.fromkeys(names))
