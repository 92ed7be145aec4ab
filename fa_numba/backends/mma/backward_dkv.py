"""The backward pass by keys. A block keeps a tile of K and V, and streams Q and dO past it.

Usually this one kernel does all five matmuls. Its dS crosses between warps through shared memory, and each step's share
of dQ is added to dq_accum in global memory, in whatever order the blocks get there. A deterministic pass leaves dQ to
`backward_dq`, and a head too wide for two accumulators launches this kernel once for dK and once for dV.

An infinity that reaches dP, dK or dQ makes them NaN in any arithmetic, so those matmuls take their operands as finite.
"""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.key_offsets import is_flagged, sum_ds_rows, sum_weights_by_keys
from fa_numba.algorithm.mainloop import Mainloop, Tiling, mainloop_of, tile_on
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_tiles import (
    ScoreLayout,
    dropout_scaled,
    dropped,
    fine_probabilities,
    kept_by_dropout,
    logits,
    probabilities,
    score_context,
    score_gradients,
)
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.mma.dq_shares import dq_adder
from fa_numba.backends.mma.feature_slices import share_of_warp
from fa_numba.backends.mma.params import BackwardConfig, BackwardParams, Traits
from fa_numba.backends.mma.tile_io import column_at, load_tokens, store_tokens
from fa_numba.dsl.numbers import inline, int32
from fa_numba.hardware.constants import HOPPER, WARP, WARP_ROWS
from fa_numba.hardware.cp_async import PendingCopies, VectorPair
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import element_address
from fa_numba.hardware.mma import matmul, row_sums
from fa_numba.hardware.smem import Buffer, buffers
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.warps import warp_number
from fa_numba.runtime.program import Kernel


def build(traits: Traits, config: BackwardConfig) -> Kernel:
    element, (d, d_v) = Element(traits.element, traits.capability), traits.head_dims
    block_n, block_m, warps, resident_blocks, stages, holds_kv, gradients, slices = config
    adds_dq, makes_dk, makes_dv, loads_ahead = config.adds_dq, "k" in gradients, "v" in gradients, stages == 2
    warp_rows, threads, layout = config.warp_rows, WARP * warps, config.shared_memory(traits)
    k_features, v_features = d // slices, d_v // slices
    tiling = Tiling(True, block_n, block_m)
    score_layout = ScoreLayout(True, warp_rows, block_m, adds_pairs=traits.capability >= HOPPER)
    k_smem, v_smem, q_smem, dout_smem, ds_smem = buffers(element, layout, "k", "v", "q", "dout", "ds")
    statistics_smem = VectorPair(Buffer(element, layout.regions["statistics"]), block_m)
    recomputed = fine_probabilities if element.is_wide else probabilities
    add_dq = dq_adder(element, config, d) if adds_dq else None

    @inline
    def load_q_and_dout(params: BackwardParams, loop: Mainloop, step: int) -> PendingCopies:
        column, stage = column_at(loop, step), step & stages - 1
        new_q = load_tokens(q_smem.stage(stage), params.q, loop.columns, column, threads)
        new_dout = load_tokens(dout_smem.stage(stage), params.dout, loop.columns, column, threads)
        batch, head, first = first_statistic(params.statistics, params.shape, loop.head)
        lse = element_address(params.statistics.lse, (batch, head, int32(first + column)))
        delta = element_address(params.statistics.delta, (batch, head, int32(first + column)))
        return new_q + new_dout + statistics_smem.load(stage, lse, delta, int32(step) < loop.tile_range.steps)

    def kernel(params: BackwardParams) -> None:
        work = work_tile_at(params.schedule, params.shape.keys, params.shape.sequences, cuda.blockIdx.x, block_n)
        keys = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0).rows
        if work.row >= keys.seq.length:
            return
        (warp, own_slice), all_k, all_v = share_of_warp(warp_number(), slices), k_smem.stage(), v_smem.stage()
        row = int32(work.row + warp_rows * warp)
        new_k = load_tokens(all_k, params.k, keys, work.row, threads)
        (new_k + load_tokens(all_v, params.v, keys, work.row, threads) if makes_dk else new_k).wait()
        k = all_k.row_block(warp, warp_rows).read() if holds_kv else all_k.row_block(warp, warp_rows)
        if makes_dk:
            v = all_v.row_block(warp, warp_rows).read() if holds_kv else all_v.row_block(warp, warp_rows)
        dk, dv = zeros(warp_rows, k_features, element), zeros(warp_rows, v_features, element)
        offsets = params.statistics.offsets if adds_dq else None

        for head_in_group in range(params.shape.group):
            loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, head_in_group)
            context = score_context(params.mods, loop, score_layout, row)
            sums_rows = is_flagged(offsets, loop.head)
            load_q_and_dout(params, loop, 0).wait()
            for step in range(loop.tile_range.steps):
                stage = step & stages - 1
                q, dout = q_smem.stage(stage), dout_smem.stage(stage)
                if loads_ahead:
                    copies = load_q_and_dout(params, loop, step + 1)
                s, saved = logits(context, step, matmul(k, q.T), None)  # S' = K Q'
                if sums_rows:  # P is made twice, so that the branch does not part the usual one from the matmuls
                    weights = recomputed(s, params.softmax_scale, statistics_smem.read(stage, 0)).lane_total()
                    sum_weights_by_keys(offsets, loop.head, tile_on(loop, step)[0], weights)
                p = recomputed(s, params.softmax_scale, statistics_smem.read(stage, 0))
                kept = kept_by_dropout(context, step)
                if makes_dk:
                    dp = dropped(matmul(v, dout.T, finite=True), kept)  # dP' = V dO'
                if makes_dv:
                    own_dout = dout.column_block(own_slice, v_features)
                    dv = matmul(dropped(p, kept).rounded(element), own_dout, plus=dv)  # dV += P' dO
                if makes_dk:
                    delta = statistics_smem.read(stage, 1)
                    ds = score_gradients(context, step, p, dp, delta, saved, params.dbias).rounded(element)
                    if adds_dq:
                        ds_smem.stage(stage).row_block(warp, warp_rows).write(ds)
                    dk = matmul(ds, q.column_block(own_slice, k_features), plus=dk, finite=True)  # dK += dS' Q
                if loads_ahead:
                    copies.wait()
                else:  # the one stage is filled while dQ is made
                    cuda.syncthreads()
                    copies = load_q_and_dout(params, loop, step + 1)
                if adds_dq:
                    add_dq(params, loop, step, ds_smem.stage(stage), all_k, warp)  # type: ignore[misc]
                if sums_rows and warp < block_m // WARP_ROWS:
                    first = int32(tile_on(loop, step)[0] + WARP_ROWS * warp)
                    own_ds = ds_smem.stage(stage).column_block(warp, WARP_ROWS).T
                    sum_ds_rows(offsets, loop.head, first, row_sums(own_ds), 0)
                if not loads_ahead:
                    copies.wait()

        if makes_dk:
            store_tokens((dk * params.scale).rounded(element), params.dk, keys, row, own_slice * k_features)
        if makes_dv:
            store_tokens(dropout_scaled(dv, params.mods).rounded(element), params.dv, keys, row, own_slice * v_features)

    kernel.__name__ = f"mma_backward_d{gradients}"
    return Kernel(cuda.jit(kernel), threads, layout.nbytes, resident_blocks)
