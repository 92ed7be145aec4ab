"""dK and dV in the two-pass backward. A block keeps 128 keys and values, and streams Q and dO past them.

With `backward_dq`, it takes seven matmuls where the fused kernel takes five. In return nothing is added in global
memory, so the result is the same on every run, and no consumer needs registers for a third gradient.
"""

from __future__ import annotations

from collections.abc import Callable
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
    score_gradients,
)
from fa_numba.backends.hopper.epilogue import store_result, write_gradient
from fa_numba.backends.hopper.params import Params, Traits, TwoPassConfig
from fa_numba.backends.hopper.producer import load_tiles
from fa_numba.backends.hopper.warp_roles import WarpRoles, hopper_kernel
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.constants import WARP_ROWS, WARPGROUP, WARPGROUP_ROWS
from fa_numba.hardware.elements import Element
from fa_numba.hardware.named_barriers import PingPong
from fa_numba.hardware.pipeline import Pipeline, PipelineLayout
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel

_CONSUMERS = 2


class Smem(NamedTuple):
    k: Pipeline  # dK leaves through its stages
    v: Pipeline  # and dV through these
    q: Pipeline  # with the LSE and D
    dout: Pipeline


def key_producers(tiling: Tiling) -> tuple[Callable[..., None], Callable[..., None]]:
    """The producers of a backward kernel that keeps K and V."""

    @inline
    def load_k_and_q(params: Params, smem: Smem, work: WorkTile) -> None:
        load_tiles(params, tiling, work, streamed=(smem.q, params.q), resident=(smem.k, params.k), bias=None)

    @inline
    def load_v_and_dout(params: Params, smem: Smem, work: WorkTile) -> None:
        load_tiles(params, tiling, work, streamed=(smem.dout, params.dout), resident=(smem.v, params.v), bias=None)

    return load_k_and_q, load_v_and_dout


def build(traits: Traits, config: TwoPassConfig) -> Kernel:
    element, (d, d_v), block_m = Element(traits.element), traits.head_dims, config.columns
    tiling, score_layout = Tiling(True, config.rows, block_m), ScoreLayout(True, WARP_ROWS, block_m)
    ping_pong, layout = PingPong(1, _CONSUMERS), PipelineLayout(element)
    smem = Smem(
        k=layout.pipeline(WARPGROUP_ROWS, d, 1, 1, owners=_CONSUMERS),
        v=layout.pipeline(WARPGROUP_ROWS, d_v, 1, 1, owners=_CONSUMERS),
        q=layout.pipeline(block_m, d, 2, WARPGROUP * _CONSUMERS, vectors=2),
        dout=layout.pipeline(block_m, d_v, 2, WARPGROUP * _CONSUMERS),
    )

    @inline
    def consume(params: Params, smem: Smem, work: WorkTile, warp: int) -> None:
        consumer, dk, dv = warp >> 2, zeros(WARP_ROWS, d), zeros(WARP_ROWS, d_v)
        k, v = smem.k.consumer_wait(consumer), smem.v.consumer_wait(consumer)
        for head_in_group in range(params.shape.group):
            loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, head_in_group)
            context = score_context(params.mods, loop, score_layout, work.row + WARP_ROWS * warp)
            for step in range(loop.tile_range.steps):
                q = smem.q.consumer_wait()
                ping_pong.take(consumer)
                kq = matmul(k.tile, q.tile.T)  # S' = K Q'
                dout = smem.dout.consumer_wait()
                v_dout = matmul(v.tile, dout.tile.T)  # dP' = V dO'
                ping_pong.pass_on(consumer)
                kept = kept_by_dropout(context, step)
                s, saved = logits(context, step, kq.wait(newer=1), None)
                p = probabilities(s, params.softmax_scale, q.vector(0))
                delta = q.vector(1)
                dp = dropped(v_dout.wait(), kept)
                ds = score_gradients(context, step, p, dp, delta, saved, None).rounded(element)
                new_dv = matmul(dropped(p, kept).rounded(element), dout.tile, plus=dv)  # dV += P' dO
                new_dk = matmul(ds, q.tile, plus=dk)  # dK += dS' Q
                dv = new_dv.wait(newer=1)
                dout.release()
                dk = new_dk.wait()
                q.release_after_reads()
        write_gradient(k, dk * params.scale, params.dk_partials, params.shape.keys, work, warp)
        write_gradient(v, dropout_scaled(dv, params.mods), params.dv_partials, params.shape.keys, work, warp)

    @inline
    def store_gradients(params: Params, smem: Smem, work: WorkTile, _: int) -> None:
        keys = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0).rows
        for row in range(work.row, work.row + tiling.rows, WARPGROUP_ROWS):
            store_result(smem.k.result_wait(), d, params.dk, keys, row, params.head_splits == 1)
            store_result(smem.v.result_wait(), d_v, params.dv, keys, row, params.head_splits == 1)

    roles = WarpRoles(key_producers(tiling), consume, store_gradients, ping_pong=ping_pong)
    return hopper_kernel("hopper_backward_dkv", traits, tiling, layout, smem, roles)
