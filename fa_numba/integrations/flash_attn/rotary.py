"""flash-attn's rotary embedding of queries, for a call that is neither causal nor windowed."""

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
    result = _widened(q)
    cos, sin = (_widened(table[rows]).reshape(-1, 1, 1, pairs) for table in (cos, sin))
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, a * sin + b * cos
    return result.to(q.dtype) if is_tensor(q) else result.astype(q.dtype)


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
