"""What happens to each score between the matmuls. A few neighbouring threads share each row of a tile."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numba import cuda
from numba.cuda import types

from fa_numba.algorithm.dropout import PhiloxState, keeps
from fa_numba.algorithm.paged_kv import place_of
from fa_numba.algorithm.params import Array, Dropout, PagedKv, Real, ScoreMods
from fa_numba.algorithm.scalar_softmax import weight
from fa_numba.algorithm.score_mods import biased_score, capped, sparsity_masked, through_cap
from fa_numba.algorithm.sequences import Head, SeqInfo, visible_columns
from fa_numba.algorithm.user_mods import inputs_at, through_score_mod, user_masked, user_modified
from fa_numba.dsl.numbers import by_type, cast_like, inline, int32, quotient, uint32
from fa_numba.hardware.constants import EVERY_LANE


@cuda.jit(device=True, inline="always")  # before typing, as a typed function may not return a view
def rows_of(array: Array, seq: SeqInfo, head: int, first: int) -> Array:
    """A sequence's tokens from its `first` on, in one head."""
    return array[uint32(seq.batch), uint32(head), seq.start + first : seq.start + seq.length]


@cuda.jit(device=True, inline="always")
def keys_of(array: Array, head: Head, first: int) -> Array:
    return rows_of(array, head.keys, head.kv_number, first)


class PagedRows(NamedTuple):
    """What `keys_of` gives, for a cache whose rows no view can reach."""

    cache: PagedKv
    slot: int
    head: int
    first: int
    lowest: int  # the first key that any query sees. Earlier pages may have been given to others
    shape: tuple[int, int]
    dtype: Any


@inline
def paged_keys_of(cache: PagedKv, head: Head, first: int) -> PagedRows:
    shape = head.keys.length - first, cache.pool.shape[3]
    return PagedRows(cache, head.keys.batch, head.kv_number, first, head.window.lowest, shape, cache.pool.dtype)


@by_type
def element_of(rows: Any, i: Any, j: Any) -> Any:
    if isinstance(rows, types.Array):
        return lambda rows, i, j: rows[i, j]

    def through_table(rows: Any, i: Any, j: Any) -> Any:
        pool, page, row, exists = place_of(rows.cache, rows.slot, int32(rows.first + i))
        return pool[page, uint32(rows.head), row, j] if exists and rows.first + i >= rows.lowest else pool.dtype.type(0)

    return through_table


@inline
def own_place(lanes: int) -> tuple[int, int]:
    """This thread's row, which `lanes` threads share, and its first column."""
    row = quotient(cuda.threadIdx.x, lanes)
    return uint32(row), uint32(cuda.threadIdx.x - row * lanes)


@inline
def row_max(value: Real, lanes: int) -> Real:
    for bit in range(5):
        if 1 << bit < lanes:
            value = max(value, cuda.shfl_xor_sync(EVERY_LANE, value, 1 << bit))
    return value


@inline
def row_sum(value: Real, lanes: int) -> Real:
    for bit in range(5):
        if 1 << bit < lanes:
            value += cuda.shfl_xor_sync(EVERY_LANE, value, 1 << bit)
    return value


@inline
def visible_logit(mods: ScoreMods, head: Head, product: Real, i: int, j: int) -> Real:
    """The logit of query `i` and key `j`, or -inf where the one may not see the other."""
    start, stop = visible_columns(head.window, int32(i))
    inputs = inputs_at(head, head.number, i, j)
    score = user_modified(mods, biased_score(mods, head, product, int32(i), int32(j)), inputs)
    score = user_masked(mods, sparsity_masked(mods, head, score, int32(i), int32(j)), inputs)
    return score if (start <= int32(j)) & (int32(j) < stop) else cast_like(-math.inf, score)


@inline
def after_dropout(value: Real, dropout: Dropout | None, rng: Any, i: int, j: int) -> Real:
    if dropout is None:
        return value
    return value * (dropout.scale if keeps(rng, dropout.threshold, int32(i), int32(j)) else cast_like(0, value))


class ScoreGradient(NamedTuple):
    probability: Real
    weight: Real  # of v in the output
    dlogit: Real
    dbias: Real
    dscore: Real  # the gradient of scale * q·k
    biased: Real  # the score, and b, h, p and j, as `score_mod` gets them
    inputs: Any


@inline
def softmax_gradient(
    mods: ScoreMods, head: Head, rng: PhiloxState | None, s: Real, dp: Real, L: Array, D: Array, i: int, j: int
) -> ScoreGradient:
    """One score's part in the backward pass, from s = q·k and dp = do·v."""
    query = min(uint32(i), uint32(L.size - 1))  # a row past the end has no visible logit
    score, kept = visible_logit(mods, head, s, i, j), after_dropout(cast_like(1, s), mods.dropout, rng, i, j)
    p = weight(score, L[query])
    dlogit = cast_like(0, s) if score == cast_like(-math.inf, s) else p * (kept * dp - D[query])
    biased, inputs = biased_score(mods, head, s, int32(i), int32(j)), inputs_at(head, head.number, i, j)
    dbias = through_score_mod(mods, dlogit, biased, inputs)
    dscore = through_cap(dbias, capped(s * mods.scale, mods.softcap), mods.softcap)
    return ScoreGradient(p, kept * p, dlogit, dbias, dscore, biased, inputs)
