"""Fetches a block's first keys and values into the L2 cache while the previous kernel, often the append, still runs.

That kernel may yet change the lengths and the pages that are read here. A wrong guess costs only time: any values
lead to addresses inside the cache, and everything is read again once that kernel has ended.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from fa_numba.algorithm.paged_kv import place_of
from fa_numba.algorithm.sequences import Head, head_of
from fa_numba.backends.decode.params import Params
from fa_numba.backends.decode.split_kv import cost_of, is_decoded, range_of, split_of
from fa_numba.dsl.numbers import inline, int32, uint32
from fa_numba.hardware.gmem import prefetch


def prefetcher(keys: int, d: int, d_v: int) -> Callable[[Params, int, int], None]:
    """Builds the function that prefetches one tile of `keys`. Prefetching more makes the call slower."""

    @inline
    def prefetch_tile(params: Params, head: Head, first: int) -> None:
        seq, number = head.keys, uint32(head.kv_number)
        if cuda.threadIdx.x < min(int32(keys), int32(seq.length - first)):
            token = int32(seq.start + first + cuda.threadIdx.x)
            pool, place, row, _ = place_of(params.k, seq.batch, token)
            prefetch(pool, (place, number, row), d)
            pool, place, row, _ = place_of(params.v, seq.batch, token)
            prefetch(pool, (place, number, row), d_v)

    @inline
    def prefetch_first_tile(params: Params, worker: int, first_head: int) -> None:
        shape, schedule = params.shape, params.schedule
        work = range_of(shape, schedule, worker, keys)
        start = work.start
        for sequence in range(work.sequence, shape.sequences):
            head = head_of(shape, sequence, first_head)
            cost = cost_of(schedule, head, keys)
            if start + cost > work.begin:
                split = split_of(schedule, head, keys, work, start)
                if split.steps > 0 and is_decoded(schedule, head.queries.length):
                    prefetch_tile(params, head, int32(split.first * keys))
                return
            start = int32(start + cost)

    return prefetch_first_tile
