"""`backward_dkv` for heads so wide that a consumer's registers hold only one of dK and dV.

Two consumers share 64 keys, and each does two of a step's four matmuls:

| Keeps | Computes | Sums |
|---|---|---|
| K | P', from K Q', which it passes to the other | dV = P' dO |
| V | dP' = V dO', and from it dS' | dK = dS' Q |
"""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.mainloop import Tiling, mainloop_of
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.score_tiles import (
    ScoreLayout,
    dropout_scaled,
    dropped,
    kept_by_dropout,
    logits,
    probabilities,
    score_context,
    times_slopes,
)
from fa_numba.backends.hopper.backward_dkv import key_producers
from fa_numba.backends.hopper.epilogue import store_result, write_gradient
from fa_numba.backends.hopper.params import Params, Traits, TwoPassConfig
from fa_numba.backends.hopper.warp_roles import WarpRoles, hopper_kernel
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.constants import WARP_ROWS, WARPGROUP, WARPGROUP_ROWS, WARPGROUP_WARPS
from fa_numba.hardware.elements import Element
from fa_numba.hardware.pipeline import Pipeline, PipelineLayout
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.tma import fence_async_proxy
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel


class Smem(NamedTuple):
    k: Pipeline  # dV leaves through its stage
    v: Pipeline  # and dK through this one
    q: Pipeline  # with the LSE and D
    dout: Pipeline
    p: Pipeline


def build(traits: Traits, config: TwoPassConfig) -> Kernel:
    element, (d, d_v), block_m = Element(traits.element), traits.head_dims, config.columns
    tiling, score_layout = Tiling(True, WARPGROUP_ROWS, block_m), ScoreLayout(True, WARP_ROWS, block_m)
    layout = PipelineLayout(element)
    result_bytes = layout.tile_bytes(WARPGROUP_ROWS, max(d, d_v))
    smem = Smem(
        k=layout.pipeline(WARPGROUP_ROWS, d, 1, 1, least_bytes=result_bytes),
        v=layout.pipeline(WARPGROUP_ROWS, d_v, 1, 1, least_bytes=result_bytes),
        q=layout.pipeline(block_m, d, 2, 2 * WARPGROUP, vectors=2),
        dout=layout.pipeline(block_m, d_v, 2, 2 * WARPGROUP),
        p=layout.pipeline(block_m, 2 * WARPGROUP_ROWS, 2, WARPGROUP),  # twice as wide, for float32
    )

    @inline
    def sum_dv(params: Params, smem: Smem, work: WorkTile, warp: int) -> None:
        dv, k = zeros(WARP_ROWS, d_v), smem.k.consumer_wait()
        for head_in_group in range(params.shape.group):
            loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, head_in_group)
            context = score_context(params.mods, loop, score_layout, work.row + WARP_ROWS * warp)
            for step in range(loop.tile_range.steps):
                q = smem.q.consumer_wait()
                kq = matmul(k.tile, q.tile.T)
                kept, lse = kept_by_dropout(context, step), q.vector(0)
                s, saved = logits(context, step, kq.wait(), None)
                q.release_after_reads()
                p = probabilities(s, params.softmax_scale, lse)
                dout = smem.dout.consumer_wait()
                new_dv = matmul(dropped(p, kept).rounded(element), dout.tile, plus=dv)
                stage = smem.p.producer_acquire()
                stage.tile.write_accumulators(times_slopes(context, step, p, saved))
                fence_async_proxy()  # nothing needs its ordering, but the pass is 4% faster with it
                stage.commit_result()
                dv = new_dv.wait()
                dout.release()
        write_gradient(k, dropout_scaled(dv, params.mods), params.dv_partials, params.shape.keys, work, warp)

    @inline
    def sum_dk(params: Params, smem: Smem, work: WorkTile, warp: int) -> None:
        dk, v = zeros(WARP_ROWS, d), smem.v.consumer_wait()
        for head_in_group in range(params.shape.group):
            loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, head_in_group)
            context = score_context(params.mods, loop, score_layout, work.row + WARP_ROWS * warp)
            for step in range(loop.tile_range.steps):
                dout = smem.dout.consumer_wait()
                v_dout = matmul(v.tile, dout.tile.T)
                q = smem.q.consumer_wait()
                kept, delta = kept_by_dropout(context, step), q.vector(1)
                stage = smem.p.result_wait()
                p = stage.tile.read_accumulators(block_m)
                stage.release()
                dp = dropped(v_dout.wait(), kept)
                dout.release()
                ds = p * (dropout_scaled(dp, params.mods) - delta)
                dk = matmul(ds.rounded(element), q.tile, plus=dk).wait()
                q.release_after_reads()
        write_gradient(v, dk * params.scale, params.dk_partials, params.shape.keys, work, warp)

    @inline
    def consume(params: Params, smem: Smem, work: WorkTile, warp: int) -> None:
        if warp < WARPGROUP_WARPS:
            sum_dv(params, smem, work, warp)
        else:
            sum_dk(params, smem, work, warp - WARPGROUP_WARPS)

    @inline
    def store_gradients(params: Params, smem: Smem, work: WorkTile, store_warp: int) -> None:
        keys = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0).rows
        if store_warp == 0:
            store_result(smem.k.result_wait(), d_v, params.dv, keys, work.row, params.head_splits == 1)
        else:
            store_result(smem.v.result_wait(), d, params.dk, keys, work.row, params.head_splits == 1)

    roles = WarpRoles(key_producers(tiling), consume, store_gradients, store_warps=2)
    return hopper_kernel("hopper_backward_paired", traits, tiling, layout, smem, roles)
