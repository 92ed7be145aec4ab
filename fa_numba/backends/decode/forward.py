"""Decoding: a few queries against many keys, where memory's bandwidth is all that counts.

A block streams its share of one head's K and V through a ring of shared tiles, several tiles ahead of the arithmetic.
Its warps divide each tile's keys, keep a softmax each, and join them at the end. If the block had the whole sequence it
writes the output, and otherwise a part for `merge`.
"""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Real
from fa_numba.algorithm.sequences import Head, head_of
from fa_numba.algorithm.softmax import Softmax, finish_softmax, online_softmax, start_softmax
from fa_numba.algorithm.tile_ranges import TileRange
from fa_numba.backends.decode import pack_gqa as packed
from fa_numba.backends.decode.configs import WARP_ROWS, Shape
from fa_numba.backends.decode.params import DecodingCall
from fa_numba.backends.decode.prefetch import prefetcher
from fa_numba.backends.decode.split_kv import crew_of, is_balanced, is_served, piece_of, stretch_of, weight_of
from fa_numba.backends.mma.configs import Variant
from fa_numba.backends.mma.tile_io import find_pages, load_found
from fa_numba.dsl.numbers import LOG2_E, divided, float32, inline, int32, quotient, uint32
from fa_numba.hardware.cp_async import await_batches, end_batch
from fa_numba.hardware.matrices import HOPPER, Shelf
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.reduction_buffer import Lockers
from fa_numba.hardware.tiles import Tile, apply, exp2, maximum, where, zeros
from fa_numba.hardware.warps import WARP, grid_dependency_wait, warp_number
from fa_numba.runtime.program import Kernel


def build(variant: Variant, config: Shape) -> Kernel:
    element, (d, d_v), capability = variant
    block_m, block_n, key_warps, stages, resident_blocks = config
    threads, warp_keys, lead, uses_pdl = WARP * config.warps, block_n // key_warps, stages - 1, capability >= HOPPER
    pending, warp_features = lead - 1, 16 * math.ceil(d_v / 16 / key_warps)
    shelf, lockers = Shelf(element, capability), Lockers(d_v)  # the lockers reuse the tiles' memory
    queries, keys, values = (
        shelf.matrix(block_m, d),
        shelf.matrix(block_n, d, stages),
        shelf.matrix(block_n, d_v, stages),
    )
    prefetch_stretch = prefetcher(block_n, d, d_v)

    @inline
    def attend(call: DecodingCall, head: Head, first_row: int, tile_range: TileRange, warp: int) -> None:
        """Leaves this warp's softmax and unnormalised output in its locker."""
        group, row_warp = call.division.group, quotient(warp, key_warps)
        share, rows = (
            int32(warp - row_warp * key_warps),
            packed.rows_from(head, group, first_row + WARP_ROWS * row_warp),
        )
        tokens, column = Tokens(head.keys, divided(head.number, group)[0]), int32(tile_range.first * block_n)
        stop = min(int32(column + tile_range.steps * block_n), head.keys.length)
        pages = find_pages(keys, call.k, tokens, column, threads)
        packed.load_queries(queries.placed(), call.q, packed.rows_from(head, group, first_row), threads).join_batch()
        q, o = queries.placed().row_block(row_warp, WARP_ROWS), zeros(WARP_ROWS, d_v)
        softmax, stage = start_softmax(o), int32(0)

        for turn in range(tile_range.steps + lead):
            if turn >= lead:
                await_batches(keys, pending)  # the oldest tile has come, and every warp is done with the one before
            # A turn early, and ahead of this turn's copies: loads return in order.
            next_pages = find_pages(keys, call.k, tokens, int32(column + block_n), threads)
            if column < stop:
                new_k = load_found(keys.placed(stage), call.k, tokens, column, stop, pages, threads)
                (new_k + load_found(values.placed(stage), call.v, tokens, column, stop, pages, threads)).join_batch()
            end_batch(keys)
            column, stage = int32(column + block_n), int32(0) if stage == lead else int32(stage + 1)
            if turn >= lead and rows.remaining > 0:
                k, v = keys.placed(stage).row_block(share, warp_keys), values.placed(stage).row_block(share, warp_keys)
                s = packed.logits(call.mods, rows, int32(column - stages * block_n + share * warp_keys), matmul(q, k.T))
                softmax, weights, alpha, needs_rescale = online_softmax(softmax, s, call.softmax_scale)
                if needs_rescale:
                    o = o * alpha
                o = matmul(v.rounded(weights), v, plus=o)
            pages = next_pages

        await_batches(keys, 0)
        lockers.put(warp, softmax.row_max, softmax.row_sum, o)

    @inline
    def join(first_warp: int, feature: int, softmax_scale: Real) -> tuple[Softmax, Tile]:
        """Some features of the output, over the keys of all the warps that have these rows."""
        o = zeros(WARP_ROWS, warp_features)
        top, row_sum = o.per_row(-math.inf), o.per_row(0)
        for other in range(key_warps):
            top = maximum(top, lockers.vectors(first_warp + other)[0])
        for other in range(key_warps):
            row_max, own_total = lockers.vectors(first_warp + other)
            alpha = exp2((row_max - where(top > -math.inf, top, 0)) * (softmax_scale * float32(LOG2_E)))
            row_sum, o = (
                row_sum + own_total * alpha,
                o + lockers.tile(first_warp + other, feature, warp_features) * alpha,
            )
        return Softmax(top, top, top, row_sum), o

    @inline
    def deliver(call: DecodingCall, head: Head, first_row: int, slot: int, is_whole: bool, warp: int) -> None:
        row_warp = quotient(warp, key_warps)
        rows = packed.rows_from(head, call.division.group, first_row + WARP_ROWS * row_warp)
        feature = int32((warp - row_warp * key_warps) * warp_features)
        if rows.remaining <= 0 or feature >= d_v:
            return
        softmax, o = join(int32(row_warp * key_warps), feature, call.softmax_scale)
        numbers, speaks_for_row = o.numbered_rows(0), (feature == 0) & (cuda.threadIdx.x & 3 == 0)
        if is_whole:
            sinks = apply(packed.sink_of, call.mods.sinks, rows, numbers, call.softmax_scale)
            factor, lse = finish_softmax(softmax, call.softmax_scale, sinks)
            packed.store_output(call.out, rows, feature, o * factor, values)
            if speaks_for_row and call.lse.size:
                apply(packed.store_lse, call.lse, rows, numbers, lse)
        else:
            row_sum = softmax.row_sum.row_sum()
            packed.store_part(call.parts, slot, rows, feature, o)
            if speaks_for_row:
                apply(
                    packed.store_statistics,
                    call.parts,
                    slot,
                    rows,
                    numbers,
                    softmax.row_max * call.softmax_scale,
                    row_sum,
                )

    @cuda.jit
    def decode(call: DecodingCall) -> None:
        shape, division, warp = call.shape, call.division, warp_number()
        # A team's blocks run side by side and read the same tokens, which lie together in memory.
        pair = quotient(cuda.blockIdx.x, division.row_tiles)
        team = quotient(pair, division.kv_heads)
        first_row = int32((cuda.blockIdx.x - pair * division.row_tiles) * block_m)
        first_head = int32((pair - team * division.kv_heads) * shape.group)
        if uses_pdl:
            prefetch_stretch(call, team, first_head)
            if is_balanced(division):
                grid_dependency_wait()
        stretch = stretch_of(shape, division, team, block_n)
        sequence, start = stretch.sequence, stretch.start
        while sequence < shape.sequences and start < stretch.begin + stretch.length:
            if uses_pdl:
                grid_dependency_wait()  # as late as can be, so that all the setting up overlaps the previous kernel
            head = head_of(shape, sequence, first_head)
            weight = weight_of(division, head, block_n)
            if start + weight > stretch.begin and is_served(division, head.queries.length):
                attend(call, head, first_row, piece_of(division, head, block_n, stretch, start), warp)
                cuda.syncthreads()
                first_team, teams = crew_of(division, stretch, start, weight)
                deliver(call, head, first_row, int32(sequence + team), teams == 1, warp)
                if is_balanced(division) and team == first_team and (first_head | first_row | cuda.threadIdx.x) == 0:
                    call.crews[uint32(sequence), 0], call.crews[uint32(sequence), 1] = first_team, teams
                cuda.syncthreads()
            sequence, start = int32(sequence + 1), int32(start + weight)

    return Kernel(decode, threads, max(shelf.nbytes, config.warps * lockers.bytes_each), resident_blocks, uses_pdl)
