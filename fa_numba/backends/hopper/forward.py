"""The forward pass: O = softmax(Q K') V. A block keeps a tile of queries, and streams the keys and values past it.

Each consumer has 64 of the queries. Its softmax runs beside its own P V, and beside the other consumers' matmuls.
Where several query heads of a group share a work tile, the consumers take one head after another.
An output too wide for a consumer's registers has a work tile for each slice of V, and both compute the scores.
Under a mask of small blocks, each consumer has its own list of tiles, and a stage holds a tile for each.
On dual numbers, the same code is the JVP.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import cuda

from fa_numba.algorithm.final_rows import normalised, store_lse
from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.long_sums import long_sums, room_for
from fa_numba.algorithm.mainloop import Tiling, Tokens, half_of, mainloop_of, steps_needed
from fa_numba.algorithm.partial_outputs import store_split
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.score_tiles import (
    ScoreContext,
    ScoreLayout,
    dropped,
    kept_by_dropout,
    logits,
    score_context,
    start_step,
)
from fa_numba.algorithm.sequences import seq_info_of
from fa_numba.algorithm.softmax import headroom_for, online_softmax, start_softmax
from fa_numba.algorithm.tile_ranges import shared_steps
from fa_numba.backends.hopper.params import ForwardConfig, Params, Traits
from fa_numba.backends.hopper.skeleton import (
    WarpRoles,
    bias_pipeline,
    hopper_kernel,
    load_tiles,
    load_tiles_by_halves,
    read_bias,
    store_result,
    write_result,
)
from fa_numba.dsl.numbers import divided, float32, inline, int32, quotient
from fa_numba.hardware.constants import HOPPER_SHARED_BYTES, WARP_ROWS, WARPGROUP, WARPGROUP_ROWS
from fa_numba.hardware.elements import Element
from fa_numba.hardware.named_barriers import PingPong
from fa_numba.hardware.pairs import split_weights
from fa_numba.hardware.pipeline import Pipeline, PipelineLayout
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.wgmma import hold, matmul
from fa_numba.runtime.program import Kernel


class Smem(NamedTuple):
    q: Pipeline  # O leaves through its stages
    k: Pipeline
    v: Pipeline
    bias: Pipeline | None


def build(traits: Traits, config: ForwardConfig) -> Kernel:
    consumers, block_n, stages, held, heads, slices, lists = config
    element, d, d_v = Element(traits.element), traits.head_dims.d, traits.head_dims.d_v // slices
    tiling, score_layout = Tiling(False, config.queries, block_n, lists), ScoreLayout(False, WARP_ROWS, block_n)
    ping_pong, readers = PingPong(1, consumers), WARPGROUP * consumers
    consumers_a_head, load = consumers // heads, load_tiles if lists == 1 else load_tiles_by_halves
    is_dual, has_pairs, headroom = element.is_dual, element.is_wide, headroom_for(element)
    (after_step, at_end), room_size = long_sums(element), room_for(WARP_ROWS, d_v)

    layout = PipelineLayout(element, header_kib=4 if has_pairs and block_n > 64 else 3)  # for the scales
    k_smem, v_smem = (layout.pipeline(lists * block_n, width, stages, readers) for width in (d, d_v))
    # With two stages, the next work tile's Q arrives while this one's O leaves.
    q_bytes = layout.tile_bytes(WARPGROUP_ROWS, max(d, d_v))
    bias_bytes = 2 * config.queries * block_n * Element(traits.staged_bias).nbytes if traits.staged_bias else 0
    q_stages = 2 if layout.nbytes + bias_bytes + 2 * consumers * q_bytes <= HOPPER_SHARED_BYTES else 1
    q_smem = layout.pipeline(WARPGROUP_ROWS, d, q_stages, 1, owners=consumers, least_bytes=q_bytes)
    bias_smem = bias_pipeline(layout, traits, tiling, readers)

    @inline
    def first_feature(work: WorkTile) -> int:
        """Where a work tile's slice of V and O starts."""
        return int32((work.head & 1) * d_v) if slices > 1 else int32(0)

    @inline
    def own_work_tile(params: Params, work: WorkTile, consumer: int) -> tuple[WorkTile, int]:
        """The work tile of a consumer's own head, and its number among that head's consumers."""
        if slices > 1:
            work = WorkTile(work.sequence, int32(work.head >> 1), work.row)
        if heads == 1:
            return work, consumer
        (number, split), ahead = divided(work.head, params.shape.splits), quotient(consumer, consumers_a_head)
        head = int32((number * heads + ahead) * params.shape.splits.value + split)
        return WorkTile(work.sequence, head, work.row), int32(consumer - ahead * consumers_a_head)

    @inline
    def load_q_and_k(params: Params, smem: Smem, work: WorkTile) -> None:
        work, _ = own_work_tile(params, work, 0)
        load(params, tiling, work, streamed=(smem.k, params.k), resident=(smem.q, params.q), bias=smem.bias)

    @inline
    def load_v(params: Params, smem: Smem, work: WorkTile) -> None:
        feature, (work, _) = first_feature(work), own_work_tile(params, work, 0)
        load(params, tiling, work, streamed=(smem.v, params.v), resident=None, bias=None, feature=feature)

    @inline
    def own_part(tile: SharedTile, step: int, shared: int, consumer: int) -> SharedTile:
        """A consumer's tile in a stage. The first `shared` steps have one for all."""
        return tile.row_block(consumer if lists > 1 and step >= shared else 0, block_n)

    @inline
    def attend(params: Params, smem: Smem, context: ScoreContext, q_tile: SharedTile, consumer: int, steps: int) -> Any:
        """The unnormalised output and its softmax. Each step starts its Q K' and the previous step's P V together."""
        o, scale = zeros(WARP_ROWS, d_v, element), params.softmax_scale
        softmax, room = start_softmax(o), cuda.local.array(room_size, float32)
        if steps == 0:
            return o, softmax

        loop = context.loop
        shared = shared_steps(loop.sparse_tiles, loop.head, loop.tile_range) if lists > 1 else steps
        q, k = hold(q_tile, held), smem.k.consumer_wait()
        qk = matmul(q, own_part(k.tile, 0, shared, consumer).T)
        step = start_step(context, 0, read_bias(smem.bias, consumer, False))
        kept = kept_by_dropout(context, step)
        s = times_k_scale(qk.wait(), params.shape.cache, loop.head.kv_number)
        k.release()
        softmax, weights, _, _ = online_softmax(softmax, logits(context, step, s)[0], scale, headroom)
        p = dropped(weights, kept).rounded(element)

        for number in range(1, steps):
            if has_pairs:  # before the turn, and before S takes its registers
                v = smem.v.consumer_wait()
                p_in_pairs = split_weights(p, v.tile)
            k = smem.k.consumer_wait()
            ping_pong.take(consumer)
            qk = matmul(q, own_part(k.tile, number, shared, consumer).T)
            if not has_pairs:
                v = smem.v.consumer_wait()
            pv = matmul(p_in_pairs if has_pairs else p, own_part(v.tile, number - 1, shared, consumer), plus=o)
            ping_pong.pass_on(consumer)
            step = start_step(context, number, read_bias(smem.bias, consumer, False))
            kept = kept_by_dropout(context, step)
            s = times_k_scale(qk.wait(newer=1), params.shape.cache, loop.head.kv_number)
            k.release()
            softmax, weights, alpha, needs_rescale = online_softmax(
                softmax, logits(context, step, s)[0], scale, headroom
            )
            o = pv.wait()
            v.release()
            p = dropped(weights, kept).rounded(element)
            if needs_rescale:
                o = o * alpha
            o, softmax = after_step(room, number, o, softmax, scale)

        v = smem.v.consumer_wait()
        o = matmul(p, own_part(v.tile, steps - 1, shared, consumer), plus=o).wait()
        v.release()
        o, softmax = at_end(room, steps, o, softmax, scale)
        return times_v_scale(o, params.shape.cache, loop.head.kv_number), softmax

    @inline
    def drain(smem: Smem, consumer: int, step: int) -> None:
        """Releases a step's tiles, which only the other consumers need."""
        k = smem.k.consumer_wait()
        if step > 0:
            ping_pong.take(consumer)
            ping_pong.pass_on(consumer)
        read_bias(smem.bias, consumer, False)
        k.release()
        smem.v.consumer_wait().release()

    @inline
    def consume(params: Params, smem: Smem, work: WorkTile, warp: int) -> None:
        consumer, feature = warp >> 2, first_feature(work)
        work, in_head = own_work_tile(params, work, consumer)
        loop, row = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0), work.row + WARPGROUP_ROWS * in_head
        all_steps = loop.tile_range.steps
        if lists > 1:
            loop, all_steps = half_of(loop, consumer), max(all_steps, half_of(loop, 1).tile_range.steps)
        context = score_context(params.mods, loop, score_layout, row + WARP_ROWS * (warp & 3))
        steps = steps_needed(loop, row, WARPGROUP_ROWS)
        q = smem.q.consumer_wait(consumer)
        o, softmax = attend(params, smem, context, q.tile, consumer, steps)
        for step in range(steps, all_steps):
            drain(smem, consumer, step)
        if not is_dual and params.partials.size:
            q.commit_result()  # with nothing in it
            own = feature if slices > 1 else None
            store_split(params.partials, params.shape, work, context, o, softmax, params.softmax_scale, own)
            return
        out, lse = normalised(context, o, softmax, params.softmax_scale, params.tangents)
        write_result(q, out)
        store_lse(params.lse, context, work.head, lse)

    @inline
    def store_out(params: Params, smem: Smem, work: WorkTile, _: int) -> None:
        queries, feature = seq_info_of(params.shape.queries, work.sequence), first_feature(work)
        for consumer in range(consumers):
            own, in_head = own_work_tile(params, work, consumer)
            row = work.row + WARPGROUP_ROWS * in_head
            store_result(
                smem.q.result_wait(), d_v, params.out, Tokens(queries, own.head), row, params.parts == 1, feature
            )

    roles = WarpRoles((load_q_and_k, load_v), consume, store_out, consumers, ping_pong=ping_pong)
    return hopper_kernel("hopper_forward", traits, tiling, layout, Smem(q_smem, k_smem, v_smem, bias_smem), roles)
