"""dQ alone, with no atomic additions. A block keeps a tile of Q and dO, and streams K and V past it."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.key_offsets import is_flagged, sum_by_queries
from fa_numba.algorithm.mainloop import Mainloop, Tiling, mainloop_of
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_tiles import (
    ScoreLayout,
    dropped,
    fine_probabilities,
    kept_by_dropout,
    logits,
    probabilities,
    score_context,
    score_gradients,
)
from fa_numba.algorithm.statistics import statistics_of
from fa_numba.backends.mma.feature_slices import share_of_warp, sliced_score_gradients
from fa_numba.backends.mma.params import BackwardConfig, BackwardParams, Traits
from fa_numba.backends.mma.tile_io import column_at, load_tokens, store_tokens
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.constants import HOPPER, WARP
from fa_numba.hardware.cp_async import PendingCopies
from fa_numba.hardware.elements import Element
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.smem import buffers
from fa_numba.hardware.tiles import apply, zeros
from fa_numba.hardware.warps import warp_number
from fa_numba.runtime.program import Kernel


def build(traits: Traits, config: BackwardConfig) -> Kernel:
    element, d = Element(traits.element, traits.capability), traits.head_dims.d
    block_m, block_n, warps, resident_blocks, stages, _, _, slices = config
    warp_rows, threads, layout = config.warp_rows, WARP * warps, config.shared_memory(traits)
    features, is_sliced = d // slices, slices > 1
    tiling, loads_ahead = Tiling(False, block_m, block_n), stages == 2
    score_layout = ScoreLayout(False, warp_rows, block_n, adds_pairs=traits.capability >= HOPPER)
    q_smem, dout_smem, k_smem, v_smem = buffers(element, layout, "q", "dout", "k", "v")
    recomputed = fine_probabilities if element.is_wide else probabilities

    @inline
    def load_k_and_v(params: BackwardParams, loop: Mainloop, step: int) -> PendingCopies:
        column, stage = column_at(loop, step), step & stages - 1
        new_k = load_tokens(k_smem.stage(stage), params.k, loop.columns, column, threads)
        return new_k + load_tokens(v_smem.stage(stage), params.v, loop.columns, column, threads)

    @cuda.jit
    def mma_backward_dq(params: BackwardParams) -> None:
        work = work_tile_at(params.schedule, params.shape.queries, params.shape.sequences, cuda.blockIdx.x, block_m)
        loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0)
        if work.row >= loop.rows.seq.length:
            return
        (warp, own_slice), dq = share_of_warp(warp_number(), slices), zeros(warp_rows, features, element)
        new_q = load_tokens(q_smem.stage(), params.q, loop.rows, work.row, threads)
        (new_q + load_tokens(dout_smem.stage(), params.dout, loop.rows, work.row, threads)).wait()
        q, dout = q_smem.stage().row_block(warp, warp_rows), dout_smem.stage().row_block(warp, warp_rows)
        context = score_context(params.mods, loop, score_layout, work.row + warp_rows * warp)
        lse, delta = apply(statistics_of, params.statistics, params.shape, loop.head, dq.numbered_rows(context.row))
        sums_rows = is_flagged(params.statistics.offsets, loop.head)

        load_k_and_v(params, loop, 0).wait()
        for step in range(loop.tile_range.steps):
            k, v = k_smem.stage(step & stages - 1), v_smem.stage(step & stages - 1)
            if loads_ahead:
                copies = load_k_and_v(params, loop, step + 1)
            s, saved = logits(context, step, matmul(q, k.T), None)  # S = Q K'
            p = recomputed(s, params.softmax_scale, lse)
            kept = kept_by_dropout(context, step)
            dp = dropped(matmul(dout, v.T, finite=True), kept)  # dP = dO V'
            if is_sliced:
                ds = sliced_score_gradients(context, step, p, dp, delta, saved, params.dbias, own_slice)
            else:
                ds = score_gradients(context, step, p, dp, delta, saved, params.dbias)
            rounded = ds.rounded(element)
            if own_slice == 0 and sums_rows:
                sum_by_queries(params.statistics.offsets, loop.head, p.numbered_rows(context.row), p, rounded, delta)
            dq = matmul(rounded, k.column_block(own_slice, features), plus=dq, finite=True)  # dQ += dS K
            if not loads_ahead:
                cuda.syncthreads()
                copies = load_k_and_v(params, loop, step + 1)
            copies.wait()
        store_tokens((dq * params.scale).rounded(element), params.dq, loop.rows, context.row, own_slice * features)

    return Kernel(mma_backward_dq, threads, layout.nbytes, resident_blocks)
