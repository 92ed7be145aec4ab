"""flash-attn's rotary embedding, where the kernels do not apply it."""

from __future__ import annotations

from typing import Any

import numpy as np

from fa_numba.integrations.flash_attn.arguments import is_tensor
from fa_numba.runtime.foreign_arrays import adopt


def rotated_queries(q: Any, cos: Any, sin: Any, positions: Any, interleaved: bool) -> Any:
    """Returns q with all the queries of a sequence rotated at one position: an integer, or one for each sequence."""
    q, cos, sin = map(_array, (q, cos, sin))
    last, pairs = len(cos) - 1, cos.shape[1]
    # Lengths on a GPU are not checked, and must not index outside the tables.
    rows = min(positions, last) if isinstance(positions, int) else _array(positions).reshape(-1).clip(0, last)
    return rotated(q, cos[rows].reshape(-1, 1, 1, pairs), sin[rows].reshape(-1, 1, 1, pairs), interleaved)


def rotated(x: Any, cos: Any, sin: Any, interleaved: bool) -> Any:
    """Returns x with its first pairs of features rotated. The tables broadcast to those pairs."""
    result, cos, sin, pairs = _widened(x), _widened(cos), _widened(sin), cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, a * sin + b * cos
    return result.to(x.dtype) if is_tensor(x) else result.astype(x.dtype)


def _array(value: Any) -> Any:
    """Returns a tensor as it is, and anything else as an array of CuPy's or NumPy's."""
    if is_tensor(value):
        return value
    adopted = adopt("an argument", value)
    return np.asarray(value) if adopted is None else adopted[1]


def _widened(array: Any) -> Any:
    """Returns a copy in float32, or in float64 if the array has that dtype."""
    if array.dtype.itemsize < 4:
        return array.float() if is_tensor(array) else array.astype(np.float32)
    return array.clone() if is_tensor(array) else array.copy()
