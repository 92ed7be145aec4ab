"""Where a KV cache keeps each token. Indices on the device are unchecked, so each is clamped before use."""

from __future__ import annotations

from typing import Any

from numba import types

from fa_numba.algorithm.params import Array, KvCache, PagedKv
from fa_numba.dsl.numbers import by_type, clamp, divided, inline, int32, uint32, uint64


@by_type
def cache_seqlen_of(seqlens: Any, sequence: Any) -> Any:
    """The tokens that a sequence held before the call, in 64 bits."""
    if isinstance(seqlens, types.Array):
        return lambda seqlens, sequence: types.int64(seqlens[uint32(sequence)])
    return lambda seqlens, sequence: types.int64(seqlens)


@inline
def slot_of(cache: KvCache, sequence: int) -> tuple[int, bool]:
    """A sequence's slot, and whether that slot exists. With pages, it is the sequence's row of the page table."""
    slot = _entry(cache.batch_idx, sequence, sequence)
    exists = uint64(slot) < uint64(cache.slot_count)
    return int32(slot) if exists else int32(0), exists


@inline
def tokens_held(cache: KvCache, capacity: int, sequence: int, queries: int) -> tuple[int, int, int]:
    """The slot, the first token and the count of tokens, after the append."""
    slot, exists = slot_of(cache, sequence)
    appended = queries if cache.appended < 0 else cache.appended
    stop = min(int32(clamp(cache_seqlen_of(cache.seqlens, sequence), 0, capacity) + appended), capacity)
    start = clamp(_entry(cache.leftpad, sequence, 0), 0, stop)
    return slot, start, int32(stop - start) if exists else int32(0)


@inline
def look_up(paged: PagedKv, slot: int, token: int) -> tuple[int, int]:
    """A token's page and its row in that page. A token past the page table's end gets the last page."""
    number, row = divided(token, paged.size)
    return paged.table[uint32(slot), min(uint32(number), uint32(paged.table.shape[1] - 1))], uint32(row)


@inline
def in_pool(paged: PagedKv, page: int) -> int:
    """Clamps a page number, so that it is safe to read."""
    return min(uint32(page), uint32(paged.pool.shape[0] - 1))


@by_type
def place_of(cache: Any, slot: Any, token: Any) -> Any:
    """Where an array or `PagedKv` has a token: the array, its first and third index, and whether that place exists."""
    if isinstance(cache, types.Array):
        return lambda cache, slot, token: (cache, uint32(slot), uint32(token), True)

    def through_table(cache: Any, slot: Any, token: Any) -> Any:
        page, row = look_up(cache, slot, token)
        return cache.pool, in_pool(cache, page), row, uint64(page) < uint64(cache.pool.shape[0])

    return through_table


@inline
def _entry(array: Array, sequence: int, default: int) -> int:
    return types.int64(array[uint32(sequence)]) if array.shape[0] else types.int64(default)
