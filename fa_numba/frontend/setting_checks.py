"""Checks of the options that are not arrays.

Each takes the option's name and value, and returns the value in a hashable form, in which equal values mean the same.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fa_numba.problem import MAX_LENGTH, MAX_SPLITS

_WIDEST = 2**40  # of a window: wider than any sequence, and well within int64
_INTEGER = (int, np.integer)
_REAL = (float, int, np.floating, np.integer)
_LEAST_SCALE, _MOST_SCALE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def is_integer(value: Any) -> bool:
    return isinstance(value, _INTEGER) and not isinstance(value, bool)


def is_real(value: Any) -> bool:
    return isinstance(value, _REAL) and not isinstance(value, bool)


def check_scale(name: str, value: float) -> None:
    if not _LEAST_SCALE <= value <= _MOST_SCALE:
        raise ValueError(f"{name} must be positive and finite in float32, not {value}")


def seed_bits(seed: int) -> int:
    """The seed as an unsigned 64-bit number. A negative seed has the bits that it would have in an int64 array."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must fit 64 bits, and {seed} does not")
    return seed % 2**64


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def finite(name: str, value: Any) -> float:
    if not is_real(value):
        raise TypeError(f"{name} must be a Python or NumPy number, not {value!r}")
    if abs(value) > sys.float_info.max if isinstance(value, int) else not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def softcap(name: str, value: Any) -> float:
    if (cap := finite(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, or None for no cap, not {value}")
    return cap


def rate(name: str, value: Any) -> float:
    if not 0 <= (rate := finite(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and under 1, not {value}")
    return rate


def window(name: str, value: Any) -> tuple[int | None, int | None]:
    match value:
        case (left, right) if (left is None or is_integer(left)) and (right is None or is_integer(right)):
            if (left or 0) < 0 or (right or 0) < 0:
                raise ValueError(f"{name} has a negative side in {value!r}; use None to leave a side open")
            left, right = (None if side is None else min(int(side), _WIDEST) for side in (left, right))
            return left, right
    raise TypeError(f"{name} must be a pair (left, right), each an integer or None, not {value!r}")


def length_hint(name: str, value: Any) -> bool:
    """Checks `max_seqlen_*`, and drops its value: work is divided on the device, so no plan depends on it."""
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return True


def splits(name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")
    if not 1 <= value <= MAX_SPLITS:
        raise ValueError(f"{name} must be from 1 to {MAX_SPLITS}, or None to leave the choice open, not {value}")
    return int(value)


def key_block(name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 1 <= value <= MAX_LENGTH:
        raise ValueError(f"{name} must be from 1 to {MAX_LENGTH}, not {value}")
    return int(value)


def mask_shape(name: str, value: Any) -> tuple[int, ...]:
    if not (isinstance(value, list | tuple) and len(value) == 4 and all(map(is_integer, value))):
        raise TypeError(f"{name} must be four integers, (batch, heads, queries, keys), not {value!r}")
    if not all(0 <= extent <= MAX_LENGTH for extent in value):
        raise ValueError(f"{name} must have extents from 0 to {MAX_LENGTH}, not {value!r}")
    return tuple(map(int, value))


def one_of(*choices: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")

    return check
