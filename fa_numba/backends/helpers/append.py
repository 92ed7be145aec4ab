"""Appends keys and values to a cache, and rotates the keys and the queries. A warp takes one head of one token."""

from __future__ import annotations

from typing import Any

from numba import cuda
from numba.cuda import types

from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.paged_kv import cache_seqlen_of, place_of, slot_of
from fa_numba.algorithm.params import Array, ProblemShape, Real, Rotation
from fa_numba.algorithm.sequences import owner_of
from fa_numba.backends.helpers.configs import THREADS
from fa_numba.backends.helpers.thread_indices import lane, row_among
from fa_numba.dsl.numbers import by_type, clamp, float32, inline, int32, narrowed, uint32, widened
from fa_numba.hardware.constants import WARP
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.runtime.program import Kernel


def build(uses_pdl: bool) -> Kernel:
    @cuda.jit
    def append(
        rows: tuple[int, int, int],  # batch, the heads of k, v and `rotated` end to end, and tokens
        shape: ProblemShape,
        rotation: Rotation,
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
                _rotate(rotated[own], q[own], rotation, level + i, float32(1))
            return
        slot, has_slot = slot_of(shape.cache, sequence)
        if t >= k.shape[2] or not has_slot or level < 0 or level >= shape.keys.tokens - i:
            return
        if h < kv_heads:
            pool, place, row, has_place = place_of(k_cache, slot, int32(level + i))
            if has_place:
                _rotate(pool[place, h, row], k[b, h, t], rotation, level + i, times_k_scale(float32(1), shape.cache, h))
        else:
            pool, place, row, has_place = place_of(v_cache, slot, int32(level + i))
            if has_place:
                h = uint32(h - kv_heads)
                _copy(pool[place, h, row], v[b, h, t], 0, times_v_scale(float32(1), shape.cache, h))

    return Kernel(append, THREADS, uses_pdl=uses_pdl)


@inline
def _rotate(target: Array, source: Array, rotation: Rotation, position: int, scale: Real) -> None:
    """Copies one head of one token, and applies rotary embedding to its first features."""
    pairs, row = int32(rotation.cos.shape[1]), uint32(clamp(position, 0, rotation.cos.shape[0] - 1))
    for pair in range(lane(), pairs, WARP):
        first = uint32(2 * pair if rotation.interleaved else pair)
        second = uint32(first + (1 if rotation.interleaved else pairs))
        a, b = widened(source[first]), widened(source[second])
        cos, sin = widened(rotation.cos[row, uint32(pair)]), widened(rotation.sin[row, uint32(pair)])
        target[first] = _stored(a * cos - b * sin, target, scale)
        target[second] = _stored(a * sin + b * cos, target, scale)
    _copy(target, source, 2 * pairs, scale)


@inline
def _copy(target: Array, source: Array, start: int, scale: Real) -> None:
    """Copies the features from `start` on. Four loads are in flight at once, since a decoding step waits for this."""
    held, size = cuda.local.array(4, source.dtype), source.shape[0]
    for first in range(start + lane(), size, 4 * WARP):
        for turn in range(4):
            held[turn] = source[uint32(min(first + turn * WARP, size - 1))]
        for turn in range(4):
            if first + turn * WARP < size:
                target[uint32(first + turn * WARP)] = _stored(held[turn], target, scale)


@by_type
def _stored(value: Any, target: Any, scale: Any) -> Any:
    """A number or an element, as an element of the target. Only an FP8 target has a scale."""
    if target.dtype == types.int8:
        return lambda value, target, scale: narrowed(float32(widened(value)) / scale, target)
    if value == target.dtype:
        return lambda value, target, scale: value
    return lambda value, target, scale: narrowed(value, target)
