"""Appends keys and values to a cache, and rotates the keys and the queries. A warp takes one head of one token."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numba import cuda
from numba.cuda import types

from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.mistakes import has_wrong_offsets, mistake_in, overlaps_neighbours, report
from fa_numba.algorithm.paged_kv import cache_seqlen_of, place_of, slot_of
from fa_numba.algorithm.params import Array, ProblemShape, Real, Rotation
from fa_numba.algorithm.sequences import owner_of
from fa_numba.backends.helpers.configs import THREADS
from fa_numba.backends.helpers.thread_indices import lane, row_among
from fa_numba.dsl.numbers import by_type, clamp, float32, inline, int32, narrowed, uint32, widened
from fa_numba.hardware.constants import WARP
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.problem import FLOAT8_MAX
from fa_numba.runtime.mistakes import K_SCALE, PAGE_TABLE, K
from fa_numba.runtime.program import Kernel


class Float8Range(NamedTuple):
    """How numbers become those of an FP8 cache. Other caches ignore it."""

    scale: Real
    most: Real  # that a number may be. Without a scale from the caller, that is the largest that FP8 holds


def build(uses_pdl: bool) -> Kernel:
    @cuda.jit
    def append(
        rows: tuple[int, int, int],  # batch, the heads of k, v and `rotated` end to end, and tokens
        shape: ProblemShape,
        rotation: Rotation,
        saturates: tuple[int, int],
        mistakes: int,
        k: Array,
        v: Array,
        k_cache: Any,
        v_cache: Any,
        q: Array,
        rotated: Array,
    ) -> None:
        if uses_pdl:
            grid_dependency_wait()
        exists, (batch, head, token) = row_among(rows)
        if not exists:
            return
        b, h, t, kv_heads = uint32(batch), uint32(head), uint32(token), uint32(k.shape[1])
        sequence, i = owner_of(shape, shape.queries.offsets, int32(b), int32(t))
        if i < 0:
            return
        level = cache_seqlen_of(shape.cache.seqlens, sequence)
        if h >= 2 * kv_heads:
            if t < q.shape[2]:
                own = b, uint32(h - 2 * kv_heads), t
                _rotate(rotated[own], q[own], rotation, level + i, Float8Range(float32(1), float32(math.inf)))
            return
        # A sequence with a wrong index appends nothing. The kernels that follow report it.
        offsets, tokens = shape.queries.offsets, shape.queries.tokens
        is_wrong = overlaps_neighbours(offsets, tokens, sequence) | has_wrong_offsets(offsets, tokens, sequence)
        if t >= k.shape[2] or is_wrong or mistake_in(shape, sequence):
            return
        slot, is_v = int32(slot_of(shape.cache, sequence)), h >= kv_heads
        most = float32(math.inf if saturates[int32(is_v)] else FLOAT8_MAX)
        if is_v:
            h, (pool, place, row, has_place) = uint32(h - kv_heads), place_of(v_cache, slot, int32(level + i))
            into = Float8Range(times_v_scale(float32(1), shape.cache, h), most)
            fits = not has_place or _copy(pool[place, h, row], v[b, h, t], 0, into)
        else:
            pool, place, row, has_place = place_of(k_cache, slot, int32(level + i))
            into = Float8Range(times_k_scale(float32(1), shape.cache, h), most)
            fits = not has_place or _rotate(pool[place, h, row], k[b, h, t], rotation, level + i, into)
        if not (has_place and fits):
            report(mistakes, (K_SCALE if most > FLOAT8_MAX else K) + is_v if has_place else PAGE_TABLE, sequence)

    return Kernel(append, THREADS, uses_pdl=uses_pdl)


@inline
def _rotate(target: Array, source: Array, rotation: Rotation, position: int, into: Float8Range) -> bool:
    """Copies one head of one token, and applies rotary embedding to its first features. False for a mistake."""
    pairs, row, fits = int32(rotation.cos.shape[1]), uint32(clamp(position, 0, rotation.cos.shape[0] - 1)), True
    for pair in range(lane(), pairs, WARP):
        first = uint32(2 * pair if rotation.interleaved else pair)
        second = uint32(first + (1 if rotation.interleaved else pairs))
        a, b = widened(source[first]), widened(source[second])
        cos, sin = widened(rotation.cos[row, uint32(pair)]), widened(rotation.sin[row, uint32(pair)])
        fits &= _store(target, first, a * cos - b * sin, into) & _store(target, second, a * sin + b * cos, into)
    return fits & _copy(target, source, 2 * pairs, into)


@inline
def _copy(target: Array, source: Array, start: int, into: Float8Range) -> bool:
    """Copies the features from `start` on. Four loads are in flight at once, since a decoding step waits for this."""
    held, size, fits = cuda.local.array(4, source.dtype), source.shape[0], True
    for first in range(start + lane(), size, 4 * WARP):
        for turn in range(4):
            held[turn] = source[uint32(min(first + turn * WARP, size - 1))]
        for turn in range(4):
            if first + turn * WARP < size:
                fits &= _store(target, uint32(first + turn * WARP), held[turn], into)
    return fits


@by_type
def _store(target: Any, feature: Any, value: Any, into: Any) -> Any:
    """Stores a number or an element. False for a mistake, which is stored as NaN. So is an infinity in FP8."""

    def in_float8(target: Any, feature: Any, value: Any, into: Any) -> bool:
        number = widened(value)
        fits = (into.scale > 0) & (into.scale < math.inf) & (not abs(number) > into.most)
        scaled = float32(number) / into.scale if fits and not math.isinf(number) else float32(math.nan)
        target[feature] = narrowed(scaled, target)
        return fits

    def unchanged(target: Any, feature: Any, value: Any, into: Any) -> bool:
        target[feature] = value
        return True

    def rounded(target: Any, feature: Any, value: Any, into: Any) -> bool:
        target[feature] = narrowed(value, target)
        return True

    return in_float8 if target.dtype == types.int8 else unchanged if value == target.dtype else rounded
