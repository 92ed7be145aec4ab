"""Attention as one would write it in NumPy or CuPy, for the demo and the benchmark to compare with.

Arrays are (head, token, feature).
"""

from __future__ import annotations

import math
from typing import Any


def forward(xp: Any, q: Any, k: Any, v: Any, *, causal: bool = False) -> tuple[Any, ...]:
    """The output, and the N x N weights that the backward pass needs."""
    s = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
    if causal:
        s = xp.where(xp.tri(*s.shape[1:], dtype=bool), s, s.dtype.type(-math.inf))
    p = xp.exp(s - s.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    return p @ v, p


def backward(dout: Any, q: Any, k: Any, v: Any, out: Any, p: Any) -> tuple[Any, ...]:
    ds = p * (dout @ v.swapaxes(1, 2) - (dout * out).sum(-1, keepdims=True))
    scale = 1 / math.sqrt(q.shape[-1])
    return ds @ k * scale, ds.swapaxes(1, 2) @ q * scale, p.swapaxes(1, 2) @ dout
