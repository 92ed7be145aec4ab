"""Inverts the lists by a counting sort, so that each block of keys knows the queries that chose it.

The kernel runs once for each of three stages. Queries arrive roughly in order, since blocks start in order.
"""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.key_lists import key_list_of, query_at
from fa_numba.algorithm.params import KeyLists, ProblemShape
from fa_numba.algorithm.scheduler import first_tile
from fa_numba.algorithm.sequences import Head
from fa_numba.backends.chosen_keys.params import ALLOCATE, COUNT, InverseLists
from fa_numba.backends.helpers.configs import THREADS
from fa_numba.backends.helpers.thread_indices import lane, own_warp
from fa_numba.dsl.numbers import divided, inline, int32, uint32
from fa_numba.hardware.constants import WARP
from fa_numba.runtime.program import Kernel


@inline
def span_of(inverse: InverseLists, shape: ProblemShape, lists: KeyLists, head: Head, entry: int) -> int:
    """A block's row of `InverseLists.spans`."""
    block = first_tile(shape.keys.offsets, head.keys, head.sequence, lists.block.value) + entry
    return uint32((head.keys.batch * lists.entries.shape[1] + head.kv_number) * inverse.blocks + block)


def build() -> Kernel:
    @cuda.jit
    def invert_lists(shape: ProblemShape, lists: KeyLists, inverse: InverseLists, stage: int) -> None:
        """A warp takes a list, except that a thread allocates a block's room."""
        spans, (batches, kv_heads, tokens, entries) = inverse.spans, lists.entries.shape
        if stage == ALLOCATE:
            block = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
            if block < spans.shape[0] - 1:
                spans[block, 0] = spans[block, 1] = cuda.atomic.add(spans, (spans.shape[0] - 1, 1), spans[block, 1])
            return
        if own_warp() >= batches * kv_heads * tokens:
            return
        head, i = query_at(shape, lists, int32(own_warp()))
        if i < 0:
            return
        keys = key_list_of(lists, head, i)
        start, _ = divided(max(keys.start, int32(0)), lists.block)
        stop, _ = divided(keys.stop + lists.block.value - 1, lists.block)
        for number in range(lane(), entries, WARP):
            entry = lists.entries[keys.place][uint32(number)]
            if start <= entry < stop:
                place = cuda.atomic.add(spans, (span_of(inverse, shape, lists, head, int32(entry)), 1), 1)
                if stage != COUNT:
                    inverse.queries[uint32(place)] = i

    return Kernel(invert_lists, THREADS)
