"""The forward pass: O = softmax(Q K') V, for a tile of queries, streaming the keys and values past it.

Warps share the queries out, so the softmax needs nothing from another warp. There is one buffer for K and one for V:
each is filled while the other is multiplied.
"""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.mainloop import Tiling, mainloop_of
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.score_tiles import ScoreLayout, dropout_scaled, dropped, kept_by_dropout, logits, score_context
from fa_numba.algorithm.softmax import exponentiate, finish_softmax, start_softmax, update_max
from fa_numba.backends.mma.configs import ForwardShape, Variant
from fa_numba.backends.mma.params import ForwardCall
from fa_numba.backends.mma.tile_io import column_at, load_tokens, store_tokens
from fa_numba.hardware.gmem import store_column_vector
from fa_numba.hardware.matrices import Shelf
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.warps import WARP, warp_number
from fa_numba.runtime.program import Kernel


def build(variant: Variant, config: ForwardShape) -> Kernel:
    element, (d, d_v), capability = variant
    block_m, block_n, warp_rows, holds_q = config.queries, config.keys, config.queries // config.warps, config.holds_q
    tiling, score_layout, threads = (
        Tiling(False, block_m, block_n),
        ScoreLayout(False, warp_rows, block_n),
        WARP * config.warps,
    )
    shelf = Shelf(element, capability)
    queries, keys, values = shelf.matrix(block_m, d), shelf.matrix(block_n, d), shelf.matrix(block_n, d_v)

    @cuda.jit
    def mma_forward(call: ForwardCall) -> None:
        work = work_tile_at(call.schedule, call.shape.queries, call.shape.sequences, cuda.blockIdx.x, block_m)
        loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, 0)
        if work.row >= loop.rows.seq.length:
            return
        warp, all_q, k, v = warp_number(), queries.placed(), keys.placed(), values.placed()
        context = score_context(call.mods, loop, score_layout, work.row + warp_rows * warp)
        new_q = load_tokens(all_q, call.q, loop.rows, work.row, threads)
        (new_q + load_tokens(k, call.k, loop.columns, column_at(loop, 0), threads)).wait()
        q = all_q.row_block(warp, warp_rows).read() if holds_q else all_q.row_block(warp, warp_rows)
        o = zeros(warp_rows, d_v, element)
        softmax = start_softmax(o)

        for step in range(loop.tile_range.steps):
            new_v = load_tokens(v, call.v, loop.columns, column_at(loop, step), threads)
            s = matmul(q, k.T)
            new_v.wait()
            new_k = load_tokens(k, call.k, loop.columns, column_at(loop, step + 1), threads)
            softmax, s, shift, alpha, needs_rescale = update_max(
                softmax, logits(context, step, s, None)[0], call.softmax_scale
            )
            if needs_rescale:
                o = o * alpha
            softmax, weights = exponentiate(
                softmax, s, shift, call.softmax_scale
            )  # after the branch, to run beside P V
            o = matmul(v.rounded(dropped(weights, kept_by_dropout(context, step))), v, plus=o)
            new_k.wait()

        factor, lse = finish_softmax(
            softmax, call.softmax_scale, sink_of(call.mods.sinks, loop.head, call.softmax_scale)
        )
        store_tokens(v.rounded(o * dropout_scaled(factor, call.mods)), call.out, loop.rows, context.row)
        if call.lse.size:
            seq = loop.rows.seq
            store_column_vector(call.lse, (seq.batch, work.head, seq.start), lse, context.row, seq.length)

    return Kernel(mma_forward, threads, shelf.nbytes, config.resident_blocks)
