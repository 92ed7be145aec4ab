"""dQ in the two-pass backward. A block keeps 128 queries and their dO, and streams K and V past them."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.key_offsets import is_flagged, sum_by_queries
from fa_numba.algorithm.mainloop import Tiling, mainloop_of
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.score_tiles import (
    ScoreLayout,
    dropped,
    kept_by_dropout,
    logits,
    probabilities,
    score_context,
    score_gradients,
)
from fa_numba.algorithm.statistics import statistics_of
from fa_numba.backends.hopper.epilogue import store_result, write_gradient
from fa_numba.backends.hopper.params import Params, Traits, TwoPassConfig
from fa_numba.backends.hopper.producer import load_tiles
from fa_numba.backends.hopper.warp_roles import WarpRoles, hopper_kernel
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.constants import WARP_ROWS, WARPGROUP, WARPGROUP_ROWS
from fa_numba.hardware.elements import Element
from fa_numba.hardware.named_barriers import PingPong
from fa_numba.hardware.pipeline import Pipeline, PipelineLayout
from fa_numba.hardware.tiles import apply, zeros
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel

_CONSUMERS = 2


class Smem(NamedTuple):
    q: Pipeline  # dQ leaves through its stages
    dout: Pipeline
    k: Pipeline
    v: Pipeline


def build(traits: Traits, config: TwoPassConfig) -> Kernel:
    element, (d, d_v), block_n = Element(traits.element), traits.head_dims, config.columns
    tiling, score_layout = Tiling(False, config.rows, block_n), ScoreLayout(False, WARP_ROWS, block_n, adds_pairs=True)
    ping_pong, layout = PingPong(1, _CONSUMERS), PipelineLayout(element)
    smem = Smem(
        q=layout.pipeline(WARPGROUP_ROWS, d, 1, 1, owners=_CONSUMERS),
        dout=layout.pipeline(WARPGROUP_ROWS, d_v, 1, WARPGROUP, owners=_CONSUMERS),
        k=layout.pipeline(block_n, d, 2, WARPGROUP * _CONSUMERS),
        v=layout.pipeline(block_n, d_v, config.v_stages, WARPGROUP * _CONSUMERS),
    )

    @inline
    def load_q_and_k(params: Params, smem: Smem, work: WorkTile) -> None:
        load_tiles(params, tiling, work, streamed=(smem.k, params.k), resident=(smem.q, params.q), bias=None)

    @inline
    def load_dout_and_v(params: Params, smem: Smem, work: WorkTile) -> None:
        load_tiles(params, tiling, work, streamed=(smem.v, params.v), resident=(smem.dout, params.dout), bias=None)

    @inline
    def consume(params: Params, smem: Smem, work: WorkTile, warp: int) -> None:
        consumer, dq = warp >> 2, zeros(WARP_ROWS, d)
        q, dout = smem.q.consumer_wait(consumer), smem.dout.consumer_wait(consumer)
        loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0)
        context = score_context(params.mods, loop, score_layout, work.row + WARP_ROWS * warp)
        lse, delta = apply(statistics_of, params.statistics, params.shape, loop.head, dq.numbered_rows(context.row))
        sums_rows = is_flagged(params.statistics.offsets, loop.head)
        for step in range(loop.tile_range.steps):
            k = smem.k.consumer_wait()
            ping_pong.take(consumer)
            qk = matmul(q.tile, k.tile.T)  # S = Q K'
            v = smem.v.consumer_wait()
            dout_v = matmul(dout.tile, v.tile.T)  # dP = dO V'
            ping_pong.pass_on(consumer)
            kept = kept_by_dropout(context, step)
            s, saved = logits(context, step, qk.wait(newer=1), None)
            p = probabilities(s, params.softmax_scale, lse)
            dp = dropped(dout_v.wait(), kept)
            v.release()
            ds = score_gradients(context, step, p, dp, delta, saved, params.dbias).rounded(element)
            new_dq = matmul(ds, k.tile, plus=dq)  # dQ += dS K
            if sums_rows:
                sum_by_queries(params.statistics.offsets, loop.head, p.numbered_rows(context.row), p, ds, delta)
            dq = new_dq.wait()
            k.release()
        write_gradient(q, dq * params.scale, params.partials, params.shape.queries, work, warp)
        dout.release()

    @inline
    def store_dq(params: Params, smem: Smem, work: WorkTile, _: int) -> None:
        queries = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0).rows
        for row in range(work.row, work.row + tiling.rows, WARPGROUP_ROWS):
            store_result(smem.q.result_wait(), d, params.dq, queries, row, params.head_splits == 1)

    roles = WarpRoles((load_q_and_k, load_dout_and_v), consume, store_dq, ping_pong=ping_pong)
    return hopper_kernel("hopper_backward_dq", traits, tiling, layout, smem, roles)
