"""Appends keys and values to a cache on the host, and rotates the keys and the queries. Every index has been checked.

This is a few NumPy calls for the whole batch, and so compiles nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fa_numba.backends.cpu.steps import Memory
from fa_numba.problem import FLOAT8_MAX, Append, Problem, Rotary, sum_dtype_of
from fa_numba.runtime.tensor import Tensor


class _Tokens(NamedTuple):
    """For each new token: its batch entry and its index in the array, its sequence, and its position there."""

    batch: np.ndarray
    token: np.ndarray
    sequence: np.ndarray
    position: np.ndarray


def append_to_caches(problem: Problem, append: Append, memory: Memory) -> None:
    new = _tokens_of(problem, append.k, memory)
    k, v = (memory.view(tensor)[new.batch, :, new.token] for tensor in (append.k, append.v))
    if problem.is_float8:
        k = k.astype(problem.sum_dtype)  # so that it is not rounded to 16 bits between the rotation and the division
    if append.rotary is not None:
        _rotate(k, new.position, append.rotary, memory)
    if problem.is_float8:
        k, v = map(_in_float8_range, "kv", (k, v), scales_of(problem, memory).T[..., None], append.saturates)
    if (pages := memory.get("page_table")) is not None:
        page, row = np.divmod(new.position, problem.k.shape[2])
        place = pages[new.sequence, page]
    else:
        place, row = (
            memory["cache_batch_idx"][new.sequence] if "cache_batch_idx" in memory else new.sequence,
            new.position,
        )
    memory.view(problem.k)[place, :, row], memory.view(problem.v)[place, :, row, : v.shape[2]] = k, v


def _in_float8_range(name: str, tokens: np.ndarray, scale: np.ndarray, saturates: bool) -> np.ndarray:
    """The numbers that an FP8 cache stores for some tokens, before rounding. An infinity becomes NaN."""
    if not saturates and (large := np.abs(tokens) > FLOAT8_MAX).any():
        raise ValueError(
            f"{name} holds {tokens[large][0]}, but without a scale an FP8 cache holds numbers up to {FLOAT8_MAX}, so "
            f"nothing was written; pass {name}_scale"
        )
    return np.where(np.isinf(tokens), np.nan, np.clip(tokens.astype(np.float32) / scale, -FLOAT8_MAX, FLOAT8_MAX))


def scales_of(problem: Problem, memory: Memory) -> np.ndarray:
    """An FP8 cache's scales, as (key head, 2)."""
    scales = np.ones((problem.kv_heads, 2), np.float32)
    for column, name in enumerate(("k_scale", "k_scale" if problem.is_latent else "v_scale")):
        if (scale := memory.get(name)) is not None:
            scales[:, column] = np.uint64(scale).view(np.float64) if isinstance(scale, int) else scale
    return scales


def rotate_queries(problem: Problem, rotary: Rotary, rotated: Tensor, memory: Memory) -> None:
    new = _tokens_of(problem, problem.q, memory)
    q = memory.view(problem.q)[new.batch, :, new.token]
    _rotate(q, new.position, rotary, memory)
    memory.view(rotated)[new.batch, :, new.token] = q


def _tokens_of(problem: Problem, tensor: Tensor, memory: Memory) -> _Tokens:
    if problem.cu_seqlens_q is None:
        batch, token = np.divmod(np.arange(tensor.shape[0] * tensor.shape[2]), tensor.shape[2])
        sequence, earlier = batch, token
    else:
        offsets = memory.view(problem.cu_seqlens_q)
        sequence = np.repeat(np.arange(problem.sequences), np.diff(offsets))
        token = np.arange(sequence.size)
        batch, earlier = 0 * token, token - offsets[sequence]
    held = np.broadcast_to(memory["cache_seqlens"], problem.sequences)[sequence].astype(np.int64)
    return _Tokens(batch, token, sequence, held + earlier)


def _rotate(tokens: np.ndarray, positions: np.ndarray, rotary: Rotary, memory: Memory) -> None:
    """Applies rotary embedding in place. `tokens` is (token, head, feature)."""
    real, pairs, step = sum_dtype_of(tokens.dtype), rotary.cos.shape[1], 2 if rotary.interleaved else 1
    cos, sin = (memory.view(table)[positions, None].astype(real) for table in (rotary.cos, rotary.sin))
    first, second = (tokens[..., start::step][..., :pairs] for start in (0, 1 if rotary.interleaved else pairs))
    a, b = first.astype(real), second.astype(real)
    first[...], second[...] = a * cos - b * sin, a * sin + b * cos
