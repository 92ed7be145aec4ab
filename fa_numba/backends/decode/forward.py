"""Decoding: a few queries against many keys, where only memory's bandwidth counts.

A block streams its split of one head's K and V through shared memory, several stages ahead of the arithmetic. Its warps
divide each tile's keys, keep a softmax each, and combine them at the end. If the split is the whole sequence, the block
writes the output. Otherwise it writes a partial output for `merge_splits`.

Where the output is too wide for one warp, as in latent attention, the warps divide the features instead. Each computes
its slice's part of the scores, they add those up, and each keeps its slice of the output.
"""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Real
from fa_numba.algorithm.sequences import Head, head_of
from fa_numba.algorithm.softmax import Softmax, finish_softmax, online_softmax, start_softmax
from fa_numba.algorithm.tile_ranges import TileRange
from fa_numba.backends.decode import pack_gqa
from fa_numba.backends.decode.params import Config, Params
from fa_numba.backends.decode.prefetch import prefetcher
from fa_numba.backends.decode.split_kv import cost_of, is_decoded, is_stream_k, range_of, split_of, workers_of
from fa_numba.backends.mma.params import Traits
from fa_numba.backends.mma.tile_io import find_pages, load_from_pages
from fa_numba.dsl.numbers import LOG2_E, divided, float32, inline, int32, quotient, uint32
from fa_numba.hardware.constants import HOPPER, WARP, WARP_ROWS
from fa_numba.hardware.cp_async import commit_group, wait_for_groups
from fa_numba.hardware.elements import Element
from fa_numba.hardware.mma import matmul, ordered
from fa_numba.hardware.reduction_buffer import AllReduce, ReductionBuffer
from fa_numba.hardware.smem import buffers
from fa_numba.hardware.tiles import Tile, apply, exp2, maximum, where, zeros
from fa_numba.hardware.warps import grid_dependency_wait, warp_number
from fa_numba.runtime.program import Kernel


def build(traits: Traits, config: Config) -> Kernel:
    element, (d, d_v) = Element(traits.element, traits.capability), traits.head_dims
    block_m, block_n, key_warps, stages, resident_blocks, slices, is_latent = config
    kv_element, depth, width = Element(traits.kv_element, traits.capability), d // slices, d_v // slices
    threads, warp_keys, uses_pdl = WARP * config.warps, block_n // key_warps, traits.capability >= HOPPER
    lead, pending, warp_features = stages - 1, stages - 2, 16 * math.ceil(width / 16 / key_warps)
    layout, reduction = config.shared_memory(traits), ReductionBuffer(width)
    (q_smem,), over_slices = buffers(element, layout, "q"), AllReduce(layout.regions["scores"].start, slices)
    k_smem, v_smem = buffers(kv_element, layout, "k", "k" if is_latent else "v")
    prefetch_first_tile = prefetcher(block_n, d, d_v)

    @inline
    def share_of(warp: int) -> tuple[int, int, int]:
        """Which of the rows, the features and the keys a warp has."""
        row_warp, run = quotient(warp, slices * key_warps), quotient(warp, key_warps)
        return row_warp, int32(run - row_warp * slices), int32(warp - run * key_warps)

    @inline
    def attend(params: Params, head: Head, first_row: int, split: TileRange, warp: int) -> None:
        """Leaves this warp's softmax and unnormalised output in the reduction buffer."""
        group, cache, (row_warp, own_slice, key_warp) = params.schedule.group, params.shape.cache, share_of(warp)
        rows = pack_gqa.packed_rows(head, group, first_row + WARP_ROWS * row_warp)
        keys, column = Tokens(head.keys, divided(head.number, group)[0]), int32(split.first * block_n)
        stop = min(int32(column + split.steps * block_n), head.keys.length)
        pages = find_pages(params.k, keys, column, block_n, threads)
        pack_gqa.load_q(q_smem.stage(), params.q, pack_gqa.packed_rows(head, group, first_row), threads).add_to_group()
        q, o = q_smem.stage().row_block(row_warp, WARP_ROWS).column_block(own_slice, depth), zeros(WARP_ROWS, width)
        softmax, stage = start_softmax(o), int32(0)

        for step in range(split.steps + lead):  # the first steps only load
            if step >= lead:
                wait_for_groups(element, pending)  # the oldest tile has come, and all are done with the one before
            # A step early, and ahead of this step's copies, since loads return in order.
            next_pages = find_pages(params.k, keys, int32(column + block_n), block_n, threads)
            if column < stop:
                new_k = load_from_pages(k_smem.stage(stage), params.k, keys, column, stop, pages, threads)
                if is_latent:
                    new_k.add_to_group()
                else:
                    new_v = load_from_pages(v_smem.stage(stage), params.v, keys, column, stop, pages, threads)
                    (new_k + new_v).add_to_group()
            commit_group(element)
            column, stage = int32(column + block_n), int32(0) if stage == lead else int32(stage + 1)
            if step >= lead and rows.remaining > 0:
                k = k_smem.stage(stage).row_block(key_warp, warp_keys).column_block(own_slice, depth)
                v = v_smem.stage(stage).row_block(key_warp, warp_keys).column_block(own_slice, width)
                first_key = int32(column - stages * block_n + key_warp * warp_keys)
                products = times_k_scale(over_slices.summed(warp, matmul(q, k.T)), cache, keys.head)
                s = pack_gqa.packed_logits(params.mods, rows, first_key, products)
                softmax, weights, alpha, needs_rescale = online_softmax(softmax, s, params.softmax_scale)
                if needs_rescale:
                    o = o * alpha
                o = matmul(weights.rounded(element), v, plus=o)
            pages = next_pages

        wait_for_groups(element, 0)
        reduction.put(warp, softmax.row_max, softmax.row_sum, times_v_scale(ordered(o, kv_element), cache, keys.head))

    @inline
    def combine(first_warp: int, feature: int, softmax_scale: Real) -> tuple[Softmax, Tile]:
        """Some features of the output, over the keys of all the warps that have these rows."""
        o = zeros(WARP_ROWS, warp_features)
        row_max, row_sum = o.per_row(-math.inf), o.per_row(0)
        for other in range(key_warps):
            row_max = maximum(row_max, reduction.vectors(first_warp + other)[0])
        for other in range(key_warps):
            own_max, own_sum = reduction.vectors(first_warp + other)
            alpha = exp2((own_max - where(row_max > -math.inf, row_max, 0)) * (softmax_scale * float32(LOG2_E)))
            row_sum = row_sum + own_sum * alpha
            o = o + reduction.tile(first_warp + other, feature, warp_features) * alpha
        return Softmax(row_max, row_max, row_max, row_sum), o

    @inline
    def epilogue(params: Params, head: Head, first_row: int, partial: int, is_whole: bool, warp: int) -> None:
        (row_warp, own_slice, key_warp), scale = share_of(warp), params.softmax_scale
        rows = pack_gqa.packed_rows(head, params.schedule.group, first_row + WARP_ROWS * row_warp)
        feature = int32(own_slice * width + key_warp * warp_features)
        if rows.remaining <= 0 or feature >= d_v:
            return
        softmax, o = combine(int32(warp - key_warp), int32(key_warp * warp_features), scale)
        numbers, stores_row = o.numbered_rows(0), (feature == 0) & (cuda.threadIdx.x & 3 == 0)
        if is_whole:
            factor, lse = finish_softmax(
                softmax, scale, apply(pack_gqa.row_sink, params.mods.sinks, rows, numbers, scale)
            )
            pack_gqa.store_output(params.out, rows, feature, (o * factor).rounded(element))
            if stores_row and params.lse.size:
                apply(pack_gqa.store_lse, params.lse, rows, numbers, lse)
        else:
            row_sum = softmax.row_sum.row_sum()
            pack_gqa.store_partial(params.partials, partial, rows, feature, o)
            if stores_row:
                apply(pack_gqa.store_softmax, params.partials, partial, rows, numbers, softmax.row_max * scale, row_sum)

    @cuda.jit
    def decode(params: Params) -> None:
        shape, schedule, warp = params.shape, params.schedule, warp_number()
        # A worker's blocks run side by side and read the same tokens, which lie together in memory.
        pair = quotient(cuda.blockIdx.x, schedule.row_tiles)
        worker = quotient(pair, schedule.kv_heads)
        first_row = int32((cuda.blockIdx.x - pair * schedule.row_tiles) * block_m)
        first_head = int32((pair - worker * schedule.kv_heads) * shape.group)
        if uses_pdl:
            prefetch_first_tile(params, worker, first_head)
            if is_stream_k(schedule):
                grid_dependency_wait()
        work = range_of(shape, schedule, worker, block_n)
        sequence, start = work.sequence, work.start
        while sequence < shape.sequences and start < work.begin + work.length:
            if uses_pdl:
                grid_dependency_wait()  # as late as can be, so that all the setting up overlaps the previous kernel
            head = head_of(shape, sequence, first_head)
            cost = cost_of(schedule, head, block_n)
            if start + cost > work.begin and is_decoded(schedule, head.queries.length):
                attend(params, head, first_row, split_of(schedule, head, block_n, work, start), warp)
                cuda.syncthreads()
                first_worker, workers = workers_of(schedule, work, start, cost)
                epilogue(params, head, first_row, int32(sequence + worker), workers == 1, warp)
                if (
                    is_stream_k(schedule)
                    and worker == first_worker
                    and (first_head | first_row | cuda.threadIdx.x) == 0
                ):
                    entry = params.sequence_workers[uint32(sequence)]
                    entry[0], entry[1] = first_worker, workers
                cuda.syncthreads()
            sequence, start = int32(sequence + 1), int32(start + cost)

    return Kernel(decode, threads, layout.nbytes, resident_blocks, uses_pdl)
