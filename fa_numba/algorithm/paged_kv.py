"""Where a KV cache keeps each token. A wrong index leads to no token."""

from __future__ import annotations

from typing import Any

from numba import types

from fa_numba.algorithm.params import Array, KvCache, PagedKv
from fa_numba.dsl.numbers import by_type, divided, inline, int32, uint32, uint64
from fa_numba.runtime.mistakes import CACHE_BATCH_IDX, CACHE_LEFTPAD, CACHE_SEQLENS


@by_type
def cache_seqlen_of(seqlens: Any, sequence: Any) -> Any:
    """The tokens that a sequence held before the call, in 64 bits."""
    if isinstance(seqlens, types.Array):
        return lambda seqlens, sequence: types.int64(seqlens[uint32(sequence)])
    return lambda seqlens, sequence: types.int64(seqlens)


@inline
def slot_of(cache: KvCache, sequence: int) -> int:
    """A sequence's slot, in 64 bits. With pages, it is the sequence's row of the page table."""
    return _entry(cache.batch_idx, sequence, sequence)


@inline
def _checked(cache: KvCache, capacity: int, sequence: int, queries: int) -> tuple[Any, Any]:
    """A sequence's slot, first token and stop, and whether each is right. As unsigned, a negative number is large."""
    slot, start = slot_of(cache, sequence), _entry(cache.leftpad, sequence, 0)
    held, appended = cache_seqlen_of(cache.seqlens, sequence), queries if cache.appended < 0 else cache.appended
    too_many = max(min(int32(capacity - appended), int32(cache.positions - queries)) + 1, 0)
    are_right = uint64(slot) < uint64(cache.slot_count), uint64(start) <= uint64(held), uint64(held) < uint64(too_many)
    return (int32(slot), int32(start), int32(held + appended)), are_right


@inline
def tokens_held(cache: KvCache, capacity: int, sequence: int, queries: int) -> tuple[int, int, int]:
    """The slot, the first token and the count of tokens, after the append. With a wrong index, there are none."""
    (slot, start, stop), (has_slot, has_start, has_stop) = _checked(cache, capacity, sequence, queries)
    return (slot, start, int32(stop - start)) if has_slot & has_start & has_stop else (int32(0), int32(0), int32(0))


@inline
def cache_mistake(cache: KvCache, capacity: int, sequence: int, queries: int) -> int:
    """What is wrong with a sequence's slot, length or left padding, or 0."""
    _, (has_slot, has_start, has_stop) = _checked(cache, capacity, sequence, queries)
    return int32(
        CACHE_BATCH_IDX if not has_slot else CACHE_SEQLENS if not has_stop else CACHE_LEFTPAD * (not has_start)
    )


@inline
def look_up(paged: PagedKv, slot: int, token: int) -> tuple[int, int]:
    """A token's page and its row in that page. A token past the page table's end gets the last page."""
    number, row = divided(token, paged.size)
    return paged.table[uint32(slot), min(uint32(number), uint32(paged.table.shape[1] - 1))], uint32(row)


@by_type
def is_in_pool(paged: Any, page: Any) -> Any:
    unsigned = uint64 if page.bitwidth > 32 else uint32
    return lambda paged, page: unsigned(page) < unsigned(paged.pool.shape[0])


@inline
def in_pool(paged: PagedKv, page: int) -> int:
    """Clamps a page number, so that its address is valid. Only a page that `is_in_pool` may be read."""
    return min(uint32(page), uint32(paged.pool.shape[0] - 1))


@by_type
def place_of(cache: Any, slot: Any, token: Any) -> Any:
    """Where an array or `PagedKv` has a token: the array, its first and third index, and whether that place exists."""
    if isinstance(cache, types.Array):
        return lambda cache, slot, token: (cache, uint32(slot), uint32(token), True)

    def through_table(cache: Any, slot: Any, token: Any) -> Any:
        page, row = look_up(cache, slot, token)
        return cache.pool, in_pool(cache, page), row, is_in_pool(cache, page)

    return through_table


@inline
def _entry(array: Array, sequence: int, default: int) -> int:
    return types.int64(array[uint32(sequence)]) if array.shape[0] else types.int64(default)
