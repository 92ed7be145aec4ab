"""The scales of an FP8 cache. Kernels multiply the stored numbers, and apply the scales to the products."""

from __future__ import annotations

from typing import Any

from numba import types

from fa_numba.algorithm.params import KvCache
from fa_numba.dsl.numbers import by_type, float32, float64, uint32, uint64


@by_type
def times_k_scale(value: Any, cache: Any, kv_head: Any) -> Any:
    """Multiplies a score, or a tile of them, by K's scale if it has one. `cache` is that of a `ProblemShape`."""
    if not _has_scales(cache):
        return lambda value, cache, kv_head: value
    return lambda value, cache, kv_head: value * _of_head(cache.scales[0], kv_head)


@by_type
def times_v_scale(value: Any, cache: Any, kv_head: Any) -> Any:
    """Multiplies an output, or a tile of it, by V's scale if it has one."""
    if not _has_scales(cache):
        return lambda value, cache, kv_head: value
    return lambda value, cache, kv_head: value * _of_head(cache.scales[1], kv_head)


@by_type
def _of_head(scale: Any, kv_head: Any) -> Any:
    if isinstance(scale, types.Array):
        return lambda scale, kv_head: scale[uint32(kv_head)]
    return lambda scale, kv_head: float32(uint64(scale).view(float64))


def _has_scales(cache: Any) -> bool:
    return bool(len(cache) and len(cache[KvCache._fields.index("scales")]))
