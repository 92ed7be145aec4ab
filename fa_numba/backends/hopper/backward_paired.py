"""dK and dV for heads so wide that a consumer's registers hold only one of them.

Two consumers share 64 keys, and each does two of a step's four matmuls:

| Keeps | Computes | Sums |
|---|---|---|
| K | P', from K Q', which it passes to the other | dV = P' dO |
| V | dP' = V dO', and from it dS' | dK = dS' Q |
"""

from __future__ import annotations

from fa_numba.algorithm.mainloop import Tiling, route_of
from fa_numba.algorithm.scheduler import Job
from fa_numba.algorithm.score_tiles import (
    Frame,
    boosted,
    dropped,
    kept_by_dropout,
    logits,
    probabilities,
    through_cap,
    view_of,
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
    element, widths, _, loader_registers = variant
    (d, d_v), block_m = widths, sweep.columns
    tiling, frame = Tiling(True, GROUP_ROWS, block_m), Frame(True, WARP_ROWS, block_m)

    memory = SharedMemory()
    result_bytes = SharedTile.of(element, GROUP_ROWS, max(widths)).nbytes  # dV leaves through K's slot, dK through V's
    keys, values = (memory.ring(SharedTile.of(element, GROUP_ROWS, w), 1, 1, slot_bytes=result_bytes) for w in widths)
    queries = memory.ring(SharedTile.of(element, block_m, d), sweep.stages[0], 2 * GROUP_WARPS, vectors=2)
    douts = memory.ring(SharedTile.of(element, block_m, d_v), sweep.stages[1], 2)
    passed = memory.ring(SharedTile.of(element, block_m, 2 * GROUP_ROWS), 2, GROUP_WARPS)  # twice as wide, for float32

    @inline
    def sum_dv(call: Call, rings: Rings, job: Job, warp: int) -> None:
        dv = zeros(WARP_ROWS, d_v)
        k = rings.first.resident.acquire()
        for member in range(call.geometry.group):
            route = route_of(call.geometry, call.lists, tiling, job, member)
            view = view_of(call.scoring, route, frame, job.row + WARP_ROWS * warp)
            for step in range(route.walk.steps):
                q = rings.first.streamed.acquire()
                kq = matmul(k.tile, q.tile.T)
                kept, lse = kept_by_dropout(view, step), q.vector(0)
                s, capped = logits(view, step, kq.wait(), None)
                q.release_by_warp()
                p = probabilities(s, call.unit, lse)
                do = rings.second.streamed.acquire()
                new_dv = matmul(dropped(p, kept).rounded(element), do.tile, plus=dv)
                slot = rings.outbox.claim()
                slot.tile.write_fragment(through_cap(view, p, capped))
                slot.hand_over()
                dv = new_dv.wait()
                do.release()
        send_gradient(call, call.second, job, warp, boosted(dv, call.scoring), k)

    @inline
    def sum_dk(call: Call, rings: Rings, job: Job, warp: int) -> None:
        dk = zeros(WARP_ROWS, d)
        v = rings.second.resident.acquire()
        for member in range(call.geometry.group):
            route = route_of(call.geometry, call.lists, tiling, job, member)
            view = view_of(call.scoring, route, frame, job.row + WARP_ROWS * warp)
            for step in range(route.walk.steps):
                do = rings.second.streamed.acquire()
                vdo = matmul(v.tile, do.tile.T)
                q = rings.first.streamed.acquire()
                kept, delta = kept_by_dropout(view, step), q.vector(1)
                slot = rings.outbox.collect()
                p = slot.tile.read_fragment(block_m)
                slot.release_by_warp()
                dp = dropped(vdo.wait(), kept)
                do.release()
                ds = p * (boosted(dp, call.scoring) - delta)
                dk = matmul(ds.rounded(element), q.tile, plus=dk).wait()
                q.release_by_warp()
        send_gradient(call, call.first, job, warp, dk * call.scale, v)

    @inline
    def consume(call: Call, rings: Rings, job: Job, warp: int) -> None:
        if warp < GROUP_WARPS:
            sum_dv(call, rings, job, warp)
        else:
            sum_dk(call, rings, job, warp - GROUP_WARPS)

    @inline
    def deliver(call: Call, rings: Rings, job: Job, courier: int) -> None:
        rows = route_of(call.geometry, call.lists, tiling, job, 0).rows
        if courier == 0:
            deliver_gradient(rings.first.resident.collect(), d_v, call.second, rows, job.row)
        else:
            deliver_gradient(rings.second.resident.collect(), d, call.first, rows, job.row)

    rings = Rings(SideRings(keys, queries), SideRings(values, douts), outbox=passed)
    crew = Crew(consume, 2, deliver, 2, loader_registers)
    return hopper_kernel("hopper_backward_paired", memory, rings, tiling, crew)
