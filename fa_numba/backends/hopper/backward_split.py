"""The backward pass in two sweeps, each of which owns the gradients that it writes.

Recomputing S and dP costs seven matmuls where the fused kernel needs five. In return nothing is added in
global memory, so the result is the same on every run, and no consumer needs registers for a third gradient.

The sweeps mirror each other. With A and B resident, and X and Y streamed:

| Rows | A, B | X, Y | S | dP | dS X | P Y |
|---|---|---|---|---|---|---|
| queries | Q, dO | K, V | A X' | B Y' | dQ | |
| keys | K, V | Q, dO | A X' | B Y' | dK | dV |
"""

from __future__ import annotations

from fa_numba.algorithm.mainloop import Tiling, heads_per_work_tile, mainloop_of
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
from fa_numba.algorithm.statistics import statistics_of
from fa_numba.backends.hopper.configs import GROUP_ROWS, Sweep, Variant
from fa_numba.backends.hopper.epilogue import deliver_gradient, send_gradient
from fa_numba.backends.hopper.params import Call
from fa_numba.backends.hopper.producer import Rings, SideRings
from fa_numba.backends.hopper.warp_roles import GROUP_WARPS, WARP_ROWS, Crew, hopper_kernel
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.pipeline import SharedMemory
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import apply, zeros
from fa_numba.hardware.warps import Turns
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel

_CONSUMERS = 2


def build(variant: Variant, sweep: Sweep) -> Kernel:
    element, head_dims, _, loader_registers = variant
    (d, d_v), by_keys = head_dims, sweep.gradients == "kv"
    tiling, turns = Tiling(by_keys, sweep.rows, sweep.columns), Turns(1, _CONSUMERS)
    score_layout = ScoreLayout(by_keys, WARP_ROWS, sweep.columns, adds_pairs=True)

    memory = SharedMemory()
    a_tile, b_tile = (SharedTile.of(element, GROUP_ROWS, width) for width in head_dims)
    x_tile, y_tile = (SharedTile.of(element, sweep.columns, width) for width in head_dims)
    # Results leave through the resident slots: dS X through A's, and P Y through B's.
    a_ring = memory.ring(a_tile, 1, 1, dealt=_CONSUMERS)
    b_ring = memory.ring(b_tile, 1, 1 if by_keys else GROUP_WARPS, dealt=_CONSUMERS)
    x_ring = memory.ring(x_tile, sweep.stages[0], GROUP_WARPS * _CONSUMERS, vectors=2 * by_keys)
    y_ring = memory.ring(y_tile, sweep.stages[1], _CONSUMERS)

    @inline
    def consume(call: Call, rings: Rings, work: WorkTile, warp: int) -> None:
        group = warp >> 2
        ds_x, p_y = zeros(WARP_ROWS, d), zeros(WARP_ROWS, d_v)
        a, b = rings.first.resident.acquire(group), rings.second.resident.acquire(group)
        for head_in_group in range(heads_per_work_tile(call.shape, tiling)):
            loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, head_in_group)
            context = score_context(call.mods, loop, score_layout, work.row + WARP_ROWS * warp)
            if not by_keys:
                own = apply(statistics_of, call.statistics, call.shape, loop.head, ds_x.numbered_rows(context.row))
            for step in range(loop.tile_range.steps):
                x = rings.first.streamed.acquire()
                turns.take(group)
                ax = matmul(a.tile, x.tile.T)
                y = rings.second.streamed.acquire()
                by = matmul(b.tile, y.tile.T)
                turns.pass_on(group)
                kept = kept_by_dropout(context, step)
                s, capped = logits(context, step, ax.wait(newer=1), None)
                p = probabilities(s, call.softmax_scale, x.vector(0) if by_keys else own[0])
                delta = x.vector(1) if by_keys else own[1]
                dp = dropped(by.wait(), kept)
                y.release(not by_keys)
                ds = score_gradients(context, step, p, dp, delta, capped, call.dbias).rounded(element)
                if by_keys:
                    new_p_y = matmul(dropped(p, kept).rounded(element), y.tile, plus=p_y)
                new_ds_x = matmul(ds, x.tile, plus=ds_x)
                if by_keys:
                    p_y = new_p_y.wait(newer=1)
                    y.release()
                ds_x = new_ds_x.wait()
                x.release_by_warp()  # each warp read the statistics for itself
        if by_keys:
            send_gradient(call, call.first, work, warp, ds_x * call.scale, a)
            send_gradient(call, call.second, work, warp, dropout_scaled(p_y, call.mods), b)
        else:
            a.tile.write((ds_x * call.scale).rounded(element))
            a.hand_over()
            b.release_by_warp()

    @inline
    def deliver(call: Call, rings: Rings, work: WorkTile, _: int) -> None:
        rows = mainloop_of(call.shape, call.sparse_tiles, tiling, work, 0).rows
        for row in range(work.row, work.row + tiling.rows, GROUP_ROWS):
            deliver_gradient(rings.first.resident.collect(), d, call.first, rows, row)
            if by_keys:
                deliver_gradient(rings.second.resident.collect(), d_v, call.second, rows, row)

    rings = Rings(SideRings(a_ring, x_ring), SideRings(b_ring, y_ring))
    crew = Crew(consume, _CONSUMERS, deliver, 1, loader_registers, turns)
    return hopper_kernel(f"hopper_backward_d{sweep.gradients}", memory, rings, tiling, crew)
