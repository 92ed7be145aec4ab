"""The backward pass in five matmuls, for head sizes up to 128.

A block keeps 128 keys and values, with their gradients in registers, and streams Q and dO past them. It holds the
scores transposed, so that P' and dS' are already the left operands of dV and dK. Each step's share of dQ joins
float32 sums in global memory, in whatever order the blocks get there.
"""

from __future__ import annotations

from fa_numba.algorithm.mainloop import Tiling, mainloop_of, tile_on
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
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.configs import FUSED_KEYS, GROUP_ROWS, FusedShape, Variant, dq_share
from fa_numba.backends.hopper.epilogue import deliver_gradient, send_gradient
from fa_numba.backends.hopper.params import Call
from fa_numba.backends.hopper.producer import Rings, SideRings, staged_bias
from fa_numba.backends.hopper.warp_roles import GROUP_WARPS, WARP_ROWS, Crew, hopper_kernel
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.dq_accum import add_next_slot
from fa_numba.hardware.pipeline import SharedMemory
from fa_numba.hardware.smem import PANEL_COLUMNS, SharedTile
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.tma import publish_writes
from fa_numba.hardware.warps import WARPGROUP, Meeting
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel

_CONSUMERS = FUSED_KEYS // GROUP_ROWS


def build(variant: Variant, config: FusedShape) -> Kernel:
    element, head_dims, stages_bias, loader_registers = variant
    (d, d_v), block_m = head_dims, config.queries
    tiling, score_layout = Tiling(True, FUSED_KEYS, block_m), ScoreLayout(True, WARP_ROWS, block_m, adds_pairs=True)
    both_consumers = Meeting(1, _CONSUMERS * WARPGROUP)
    dq_queries = dq_share(d, block_m)
    by_features = dq_queries == block_m
    dq_floats = dq_queries * PANEL_COLUMNS

    memory = SharedMemory()
    keys, values = (memory.ring(SharedTile.of(element, FUSED_KEYS, width), 1, _CONSUMERS) for width in head_dims)
    queries = memory.ring(SharedTile.of(element, block_m, d), 2, _CONSUMERS, vectors=2)
    douts = memory.ring(SharedTile.of(element, block_m, d_v), 2, _CONSUMERS)
    score_tile = SharedTile.of(element, block_m, FUSED_KEYS)
    biases = memory.ring(score_tile, 2, GROUP_WARPS * _CONSUMERS) if stages_bias else None
    result_tile = SharedTile.of(element, GROUP_ROWS, max(head_dims))
    outbox = memory.ring(result_tile, config.outboxes, 1, dealt=_CONSUMERS, slot_bytes=4 * dq_floats)

    @inline
    def consume(call: Call, rings: Rings, work: WorkTile, warp: int) -> None:
        group = warp >> 2
        dk, dv = zeros(WARP_ROWS, d), zeros(WARP_ROWS, d_v)
        k, v = rings.first.resident.acquire(), rings.second.resident.acquire()
        own_k, own_v = k.tile.row_block(group, GROUP_ROWS), v.tile.row_block(group, GROUP_ROWS)
        last = False
        for head_in_group in range(call.shape.group):
            loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, head_in_group)
            context = score_context(call.mods, loop, score_layout, work.row + WARP_ROWS * warp)
            for step in range(loop.tile_range.steps):
                last = (head_in_group == call.shape.group - 1) & (step == loop.tile_range.steps - 1)
                q = rings.first.streamed.acquire()
                kq = matmul(own_k, q.tile.T)  # S' = K Q'
                do = rings.second.streamed.acquire()
                vdo = matmul(own_v, do.tile.T)  # dP' = V dO'
                bias, kept = staged_bias(rings.bias, group, block_m, True), kept_by_dropout(context, step)
                s, capped = logits(context, step, kq.wait(newer=1), bias)
                p = probabilities(s, call.softmax_scale, q.vector(0))
                delta = q.vector(1)
                dp = dropped(vdo.wait(), kept)
                ds = score_gradients(context, step, p, dp, delta, capped, call.dbias).rounded(element)
                v.release(last)

                all_ds = rings.exchange.next()  # dQ needs the dS of both consumers
                all_ds.panel(group).T.write(ds)  # before dV starts, or ptxas spills
                new_dv = matmul(dropped(p, kept).rounded(element), do.tile, plus=dv)  # dV += P' dO
                publish_writes()
                both_consumers.attend()
                if by_features:  # dQ' = K' dS', half for each consumer
                    new_dq = matmul(k.tile.panel(group).T, all_ds.T)
                else:
                    new_dq = matmul(k.tile.T, all_ds.row_block(group, dq_queries).T)
                dv = new_dv.wait(newer=1)
                do.release()
                new_dk = matmul(ds, q.tile, plus=dk)  # dK += dS' Q
                dq = new_dq.wait(newer=1)
                k.release(last)
                slot = rings.outbox.claim(group)
                slot.tile.write_fragment(dq)
                slot.hand_over()
                dk = new_dk.wait()
                q.release()
        if not last:
            both_consumers.attend()  # no matmul has shown that every warp has seen these slots
            k.release()
            v.release()
        send_gradient(call, call.second, work, warp, dropout_scaled(dv, call.mods), rings.outbox.claim(group))
        send_gradient(call, call.first, work, warp, dk * call.scale, rings.outbox.claim(group))

    @inline
    def deliver(call: Call, rings: Rings, work: WorkTile, group: int) -> None:
        for head_in_group in range(call.shape.group):
            loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, head_in_group)
            batch, head, first = first_statistic(call.statistics, call.shape, loop.head)
            for step in range(loop.tile_range.steps):
                row = first + tile_on(loop, step)[0] + group * (block_m // _CONSUMERS)
                add_next_slot(rings.outbox, group, call.dq_accum, call.dq_states, (batch, head, row), dq_floats)
        keys, row = mainloop_of(call.shape, call.sparse_tiles, tiling, work, 0).rows, work.row + GROUP_ROWS * group
        deliver_gradient(rings.outbox.collect(group), d_v, call.second, keys, row)
        deliver_gradient(rings.outbox.collect(group), d, call.first, keys, row)

    rings = Rings(SideRings(keys, queries), SideRings(values, douts), biases, outbox, memory.tiles(score_tile, 2))
    crew = Crew(consume, _CONSUMERS, deliver, _CONSUMERS, loader_registers)
    return hopper_kernel("hopper_backward", memory, rings, tiling, crew)
