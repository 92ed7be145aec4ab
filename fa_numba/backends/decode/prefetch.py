"""Fetches a block's first keys and values into the L2 cache while the previous kernel, often the append, still runs.

That kernel may yet change the lengths and the pages that are read here. A wrong guess costs only time: any values
lead to addresses inside the cache, and everything is read again once that kernel has ended.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from fa_numba.algorithm.paged_kv import place_of
from fa_numba.algorithm.sequences import Head, head_of
from fa_numba.backends.decode.params import DecodingCall
from fa_numba.backends.decode.split_kv import is_served, piece_of, stretch_of, weight_of
from fa_numba.dsl.numbers import inline, int32, uint32
from fa_numba.hardware.gmem import prefetch


def prefetcher(keys: int, d: int, d_v: int) -> Callable[[DecodingCall, int, int], None]:
    """For one tile of `keys`. With two tiles or more, the call was slower."""

    @inline
    def prefetch_tile(call: DecodingCall, head: Head, first: int) -> None:
        seq, number = head.keys, uint32(head.kv_number)
        if cuda.threadIdx.x < min(int32(keys), int32(seq.length - first)):
            token = int32(seq.start + first + cuda.threadIdx.x)
            pool, place, row, _ = place_of(call.k, seq.batch, token)
            prefetch(pool, (place, number, row), d)
            pool, place, row, _ = place_of(call.v, seq.batch, token)
            prefetch(pool, (place, number, row), d_v)

    @inline
    def prefetch_stretch(call: DecodingCall, team: int, first_head: int) -> None:
        shape, division = call.shape, call.division
        stretch = stretch_of(shape, division, team, keys)
        start = stretch.start
        for sequence in range(stretch.sequence, shape.sequences):
            head = head_of(shape, sequence, first_head)
            weight = weight_of(division, head, keys)
            if start + weight > stretch.begin:
                tile_range = piece_of(division, head, keys, stretch, start)
                if tile_range.steps > 0 and is_served(division, head.queries.length):
                    prefetch_tile(call, head, int32(tile_range.first * keys))
                return
            start = int32(start + weight)

    return prefetch_stretch
