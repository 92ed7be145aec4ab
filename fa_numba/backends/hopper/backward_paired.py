"""dK and dV for heads so wide that a consumer's registers hold only one of them.

Two consumers share 64 keys, and each does two of a step's four matmuls:

| Keeps | Computes | Sums |
|---|---|---|
| K | P', from K Q', which it passes to the other | dV = P' dO |
| V | dP' = V dO', and from it dS' | dK = dS' Q |
"""

from __future__ import annotations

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
    through_cap,
)
from fa_numba.backends.hopper.configs import GROUP_ROWS, Sweep, Variant
from fa_numba.backends.hopper.epilogue import deliver_gradient, send_gradient
from fa_numba.backends.hopper.params import Call
from fa_numba.backends.hopper.producer import Rings, SideRings
from fa_numba.backends.hopper.warp_roles import GROUP_WARPS, WARP_ROWS, Crew, hopper_kernel
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.pipeline import SharedMemory
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel


def build(variant: Variant, sweep: Sweep) -> Kernel:
    element, head_dims, _, loader_registers = variant
    (d, d_v), block_m = head_dims, sweep.columns
    tiling, score_layout = Tiling(True, GROUP_ROWS, block_m), ScoreLayout(True, WARP_ROWS, block_m)

    memory = SharedMemory()
    result_bytes = SharedTile.of(
        element, GROUP_ROWS, max(head_dims)
    ).nbytes  # dV leaves through K's slot, dK through V's
    keys, values = (
        memory.ring(SharedTile.of(element, GROUP_ROWS, w), 1, 1, slot_bytes=result_bytes) for w in head_dims
    )
    queries = memory.ring(SharedTile.of(element, block_m, d), sweep.stages[0], 2 * GROUP_WARPS, vectors=2)
    douts = memory.ring(SharedTile.of(element, block_m, d_v), sweep.stages[1], 2)
    passed = memory.ring(SharedTile.of(element, block_m, 2 * GROUP_ROWS), 2, GROUP_WARPS)  # twice as wide, for float32

    @inline
    def sum_dv(call: Call, rings: Rings, work: WorkTile, warp: int) -> None:
        dv = zeros(WARP_ROWS, d_v)
        k = rings.first.resident.acquire()
        for head_in_group in range(call.shape.group):
            loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, head_in_group)
            context = score_context(call.mods, loop, score_layout, work.row + WARP_ROWS * warp)
            for step in range(loop.tile_range.steps):
                q = rings.first.streamed.acquire()
                kq = matmul(k.tile, q.tile.T)
                kept, lse = kept_by_dropout(context, step), q.vector(0)
                s, capped = logits(context, step, kq.wait(), None)
                q.release_by_warp()
                p = probabilities(s, call.softmax_scale, lse)
                do = rings.second.streamed.acquire()
                new_dv = matmul(dropped(p, kept).rounded(element), do.tile, plus=dv)
                slot = rings.outbox.claim()
                slot.tile.write_fragment(through_cap(context, p, capped))
                slot.hand_over()
                dv = new_dv.wait()
                do.release()
        send_gradient(call, call.second, work, warp, dropout_scaled(dv, call.mods), k)

    @inline
    def sum_dk(call: Call, rings: Rings, work: WorkTile, warp: int) -> None:
        dk = zeros(WARP_ROWS, d)
        v = rings.second.resident.acquire()
        for head_in_group in range(call.shape.group):
            loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, head_in_group)
            context = score_context(call.mods, loop, score_layout, work.row + WARP_ROWS * warp)
            for step in range(loop.tile_range.steps):
                do = rings.second.streamed.acquire()
                vdo = matmul(v.tile, do.tile.T)
                q = rings.first.streamed.acquire()
                kept, delta = kept_by_dropout(context, step), q.vector(1)
                slot = rings.outbox.collect()
                p = slot.tile.read_fragment(block_m)
                slot.release_by_warp()
                dp = dropped(vdo.wait(), kept)
                do.release()
                ds = p * (dropout_scaled(dp, call.mods) - delta)
                dk = matmul(ds.rounded(element), q.tile, plus=dk).wait()
                q.release_by_warp()
        send_gradient(call, call.first, work, warp, dk * call.scale, v)

    @inline
    def consume(call: Call, rings: Rings, work: WorkTile, warp: int) -> None:
        if warp < GROUP_WARPS:
            sum_dv(call, rings, work, warp)
        else:
            sum_dk(call, rings, work, warp - GROUP_WARPS)

    @inline
    def deliver(call: Call, rings: Rings, work: WorkTile, courier: int) -> None:
        rows = mainloop_of(call.shape, call.sparse_tiles, tiling, work, 0).rows
        if courier == 0:
            deliver_gradient(rings.first.resident.collect(), d_v, call.second, rows, work.row)
        else:
            deliver_gradient(rings.second.resident.collect(), d, call.first, rows, work.row)

    rings = Rings(SideRings(keys, queries), SideRings(values, douts), outbox=passed)
    crew = Crew(consume, 2, deliver, 2, loader_registers)
    return hopper_kernel("hopper_backward_paired", memory, rings, tiling, crew)
