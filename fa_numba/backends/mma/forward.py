"""The forward pass: O = softmax(Q K') V, for a tile of queries, streaming the keys and values past it.

Warps share the queries out, so the softmax needs nothing from another warp. There is one buffer for K and one for V:
each is filled while the other is multiplied.
"""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.mainloop import Tiling, route_of
from fa_numba.algorithm.scheduler import job_at
from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.score_tiles import Frame, boosted, dropped, kept_by_dropout, logits, view_of
from fa_numba.algorithm.softmax import exponentiate, finish_softmax, follow_peak, start_softmax
from fa_numba.backends.mma.configs import ForwardShape, Variant
from fa_numba.backends.mma.params import ForwardCall
from fa_numba.backends.mma.tile_io import column_at, load_tokens, store_tokens
from fa_numba.hardware.gmem import store_column_vector
from fa_numba.hardware.matrices import Shelf
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.warps import WARP, warp_number
from fa_numba.runtime.program import Kernel


def build(variant: Variant, shape: ForwardShape) -> Kernel:
    element, (d, d_v), capability = variant
    block_m, block_n, warp_rows, holds_q = shape.queries, shape.keys, shape.queries // shape.warps, shape.holds_q
    tiling, frame, threads = Tiling(False, block_m, block_n), Frame(False, warp_rows, block_n), WARP * shape.warps
    shelf = Shelf(element, capability)
    queries, keys, values = shelf.matrix(block_m, d), shelf.matrix(block_n, d), shelf.matrix(block_n, d_v)

    @cuda.jit
    def mma_forward(call: ForwardCall) -> None:
        job = job_at(call.order, call.geometry.queries, call.geometry.sequences, cuda.blockIdx.x, block_m)
        route = route_of(call.geometry, call.lists, tiling, job, 0)
        if job.row >= route.rows.span.length:
            return
        warp, all_q, k, v = warp_number(), queries.placed(), keys.placed(), values.placed()
        view = view_of(call.scoring, route, frame, job.row + warp_rows * warp)
        new_q = load_tokens(all_q, call.q, route.rows, job.row, threads)
        (new_q + load_tokens(k, call.k, route.columns, column_at(route, 0), threads)).wait()
        q = all_q.row_block(warp, warp_rows).read() if holds_q else all_q.row_block(warp, warp_rows)
        o = zeros(warp_rows, d_v, element)
        softmax = start_softmax(o)

        for step in range(route.walk.steps):
            new_v = load_tokens(v, call.v, route.columns, column_at(route, step), threads)
            s = matmul(q, k.T)
            new_v.wait()
            new_k = load_tokens(k, call.k, route.columns, column_at(route, step + 1), threads)
            softmax, s, shift, alpha, moved = follow_peak(softmax, logits(view, step, s, None)[0], call.unit)
            if moved:
                o = o * alpha
            softmax, weights = exponentiate(softmax, s, shift, call.unit)  # after the branch, to run beside P V
            o = matmul(v.rounded(dropped(weights, kept_by_dropout(view, step))), v, plus=o)
            new_k.wait()

        factor, lse = finish_softmax(softmax, call.unit, sink_of(call.scoring.sinks, route.head, call.unit))
        store_tokens(v.rounded(o * boosted(factor, call.scoring)), call.out, route.rows, view.row)
        if call.lse.size:
            span = route.rows.span
            store_column_vector(call.lse, (span.batch, job.head, span.start), lse, view.row, span.length)

    return Kernel(mma_forward, threads, shelf.nbytes, shape.resident_blocks)
