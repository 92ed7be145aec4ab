"""The forward pass: O = softmax(Q K') V. A block keeps a tile of queries, and streams the keys and values past it.

Each warp has its own queries, so the softmax needs nothing from another warp. There is one buffer for K and one for V:
each is filled while the other is multiplied. On dual numbers, the same code is the JVP.
"""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.final_rows import normalised, store_lse
from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.long_sums import long_sums, room_for
from fa_numba.algorithm.mainloop import Mainloop, Tiling, mainloop_of
from fa_numba.algorithm.partial_outputs import store_split
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_tiles import (
    ScoreLayout,
    dropped,
    kept_by_dropout,
    logits,
    score_context,
    start_step,
)
from fa_numba.algorithm.softmax import exponentiate, headroom_for, start_softmax, update_max
from fa_numba.algorithm.tile_io import StagedBias, column_at, keys_in_use, load_tokens, store_tokens
from fa_numba.backends.mma.params import ForwardConfig, ForwardParams
from fa_numba.backends.planning.mma_traits import Traits
from fa_numba.dsl.numbers import float32, inline
from fa_numba.hardware.constants import WARP
from fa_numba.hardware.cp_async import PendingCopies
from fa_numba.hardware.elements import Element
from fa_numba.hardware.mma import matmul, ordered
from fa_numba.hardware.smem import buffers
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.warps import warp_number
from fa_numba.runtime.program import Kernel


def build(traits: Traits, config: ForwardConfig) -> Kernel:
    element, d_v = Element(traits.element, traits.capability), traits.head_dims.d_v
    block_m, block_n, warps, resident_blocks, holds_q = config
    warp_rows, threads, layout = block_m // warps, WARP * warps, config.shared_memory(traits)
    tiling, score_layout = Tiling(False, block_m, block_n), ScoreLayout(False, warp_rows, block_n)
    kv_element = Element(traits.kv_element, traits.capability)
    (q_smem,), (k_smem, v_smem) = buffers(element, layout, "q"), buffers(kv_element, layout, "k", "v")
    bias = StagedBias.in_region(traits, layout, score_layout, threads)
    is_dual, headroom = element.is_dual, headroom_for(element)
    (after_step, at_end), room_size = long_sums(element), room_for(warp_rows, d_v)

    @inline
    def load_k_and_bias(params: ForwardParams, loop: Mainloop, row: int, step: int) -> PendingCopies:
        column = column_at(loop, step)
        new_k = load_tokens(k_smem.stage(), params.k, loop.columns, column, threads, keys_in_use(loop.head))
        return new_k + bias.load(0, params.mods, loop.head, row, column)

    @cuda.jit
    def mma_forward(params: ForwardParams) -> None:
        work = work_tile_at(params.schedule, params.shape.queries, params.shape.sequences, cuda.blockIdx.x, block_m)
        loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0)
        if work.row >= loop.rows.seq.length:
            return
        warp, all_q, k, v, scale = warp_number(), q_smem.stage(), k_smem.stage(), v_smem.stage(), params.softmax_scale
        context = score_context(params.mods, loop, score_layout, work.row + warp_rows * warp)
        new_q, in_use = load_tokens(all_q, params.q, loop.rows, work.row, threads), keys_in_use(loop.head)
        (new_q + load_k_and_bias(params, loop, work.row, 0)).wait()
        q = all_q.row_block(warp, warp_rows).read() if holds_q else all_q.row_block(warp, warp_rows)
        o = zeros(warp_rows, d_v, element)
        softmax, room = start_softmax(o), cuda.local.array(room_size, float32)

        for number in range(loop.tile_range.steps):
            step = start_step(context, number, bias.read(0, warp))
            new_v = load_tokens(v, params.v, loop.columns, step.column, threads, in_use)
            s = times_k_scale(matmul(q, k.T), params.shape.cache, loop.head.kv_number)
            new_v.wait()
            new_k = load_k_and_bias(params, loop, work.row, number + 1)
            softmax, s, shift, alpha, needs_rescale = update_max(softmax, logits(context, step, s)[0], scale, headroom)
            if needs_rescale:
                o = o * alpha
            softmax, weights = exponentiate(softmax, s, shift, scale)  # after the branch, to run beside P V
            o = matmul(dropped(weights, kept_by_dropout(context, step)).rounded(element), v, plus=o)
            o, softmax = after_step(room, number, o, softmax, scale)
            new_k.wait()

        o, softmax = at_end(room, loop.tile_range.steps, o, softmax, scale)
        o = times_v_scale(ordered(o, kv_element), params.shape.cache, loop.head.kv_number)
        if not is_dual and params.partials.size:
            store_split(params.partials, params.shape, work, context, o, softmax, scale)
            return
        out, lse = normalised(context, o, softmax, scale, params.tangents)
        store_tokens(out.rounded(element), params.out, loop.rows, context.row)
        store_lse(params.lse, context, work.head, lse)

    return Kernel(mma_forward, threads, layout.nbytes, resident_blocks)
