"""The forward pass: O = softmax(Q K') V, for a tile of queries, streaming the keys and values past it."""

from __future__ import annotations

from fa_numba.algorithm.mainloop import Tiling, mainloop_of, steps_needed
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.score_tiles import (
    ScoreContext,
    ScoreLayout,
    dropout_scaled,
    dropped,
    kept_by_dropout,
    logits,
    score_context,
)
from fa_numba.algorithm.softmax import Softmax, finish_softmax, online_softmax, start_softmax
from fa_numba.backends.hopper.configs import GROUP_ROWS, ForwardShape, Variant
from fa_numba.backends.hopper.params import Call
from fa_numba.backends.hopper.producer import Rings, SideRings, deliver_tile, staged_bias
from fa_numba.backends.hopper.warp_roles import GROUP_WARPS, WARP_ROWS, Crew, hopper_kernel
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.gmem import store_column_vector
from fa_numba.hardware.pipeline import SharedMemory
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Tile, zeros
from fa_numba.hardware.warps import WARPGROUP, Meeting, Turns
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel


def build(variant: Variant, config: ForwardShape) -> Kernel:
    element, head_dims, stages_bias, loader_registers = variant
    (d, d_v), consumers, block_n = head_dims, config.consumers, config.keys
    tiling, score_layout = Tiling(False, GROUP_ROWS * consumers, block_n), ScoreLayout(False, WARP_ROWS, block_n)
    turns, own_warps = Turns(1, consumers), Meeting(1 + consumers, WARPGROUP)

    memory = SharedMemory()
    q_tile, bias_tile = SharedTile.of(element, GROUP_ROWS, d), SharedTile.of(element, tiling.rows, block_n)
    out_bytes = SharedTile.of(element, GROUP_ROWS, d_v).nbytes  # O leaves through Q's slot
    queries = memory.ring(q_tile, config.q_stages, 1, dealt=consumers, slot_bytes=out_bytes)
    keys = memory.ring(SharedTile.of(element, block_n, d), config.stages, consumers)
    values = memory.ring(SharedTile.of(element, block_n, d_v), config.stages, consumers)
    biases = memory.ring(bias_tile, 2, GROUP_WARPS * consumers) if stages_bias else None

    @inline
    def attend(
        call: Call, rings: Rings, context: ScoreContext, q: SharedTile, group: int, steps: int
    ) -> tuple[Tile, Softmax]:
        """The unnormalised output. Each step starts its own Q K' and the previous step's P V together."""
        keys, values = rings.first.streamed, rings.second.streamed
        o = zeros(WARP_ROWS, d_v)
        softmax = start_softmax(o)
        if steps == 0:
            return o, softmax

        k = keys.acquire()
        qk = matmul(q, k.tile.T)
        bias, kept = staged_bias(rings.bias, group, block_n, False), kept_by_dropout(context, 0)
        s = qk.wait()
        k.release()
        softmax, weights, _, _ = online_softmax(softmax, logits(context, 0, s, bias)[0], call.softmax_scale)
        p = dropped(weights, kept).rounded(element)

        for step in range(1, steps):
            k = keys.acquire()
            turns.take(group)
            qk = matmul(q, k.tile.T)
            v = values.acquire()
            pv = matmul(p, v.tile, plus=o)
            turns.pass_on(group)
            bias, kept = staged_bias(rings.bias, group, block_n, False), kept_by_dropout(context, step)
            s = qk.wait(newer=1)
            k.release()
            softmax, weights, alpha, needs_rescale = online_softmax(
                softmax, logits(context, step, s, bias)[0], call.softmax_scale
            )
            o = pv.wait()
            v.release()
            p = dropped(weights, kept).rounded(element)
            if needs_rescale:
                o = o * alpha

        v = values.acquire()
        o = matmul(p, v.tile, plus=o).wait()
        v.release()
        return o, softmax

    @inline
    def sit_out(rings: Rings, group: int, step: int) -> None:
        """Pass on a step's tiles, which only the other consumers need."""
        k = rings.first.streamed.acquire()
        if step > 0:
            turns.take(group)
            turns.pass_on(group)
        staged_bias(rings.bias, group, block_n, False)
        own_warps.attend(group)  # all four must have seen a slot before one of them frees it
        k.release()
        v = rings.second.streamed.acquire()
        own_warps.attend(group)
        v.release()

    @inline
    def consume(call: Call, rings: Rings, work: WorkTile, warp: int) -> None:
        loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, 0)
        context = score_context(call.mods, loop, score_layout, work.row + WARP_ROWS * warp)
        group = warp >> 2
        steps = steps_needed(loop, work.row + GROUP_ROWS * group, GROUP_ROWS)
        q = rings.first.resident.acquire(group)
        o, softmax = attend(call, rings, context, q.tile, group, steps)
        for step in range(steps, loop.tile_range.steps):
            sit_out(rings, group, step)
        factor, lse = finish_softmax(
            softmax, call.softmax_scale, sink_of(call.mods.sinks, loop.head, call.softmax_scale)
        )
        q.tile_of_width(d_v).write((o * dropout_scaled(factor, call.mods)).rounded(element))
        q.hand_over()
        if call.lse.size:
            seq = loop.rows.seq
            store_column_vector(call.lse, (seq.batch, work.head, seq.start), lse, context.row, seq.length)

    @inline
    def deliver(call: Call, rings: Rings, work: WorkTile, _: int) -> None:
        rows = mainloop_of(call.shape, call.sparse_tiles, tiling, work, 0).rows
        for group in range(consumers):
            deliver_tile(rings.first.resident.collect(), d_v, call.first.result, rows, work.row + GROUP_ROWS * group)

    rings = Rings(SideRings(queries, keys), SideRings(None, values), biases)
    crew = Crew(consume, consumers, deliver, 1, loader_registers, turns)
    return hopper_kernel("hopper_forward", memory, rings, tiling, crew)
