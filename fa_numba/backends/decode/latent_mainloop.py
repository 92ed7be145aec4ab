"""The decoding kernel's loop for latent attention with many heads, which is bound by arithmetic and so uses wgmma.

Two warpgroups share 64 rows, and each keeps half of the output's features. The second computes a tile's weights and
hands them over. Meanwhile the first starts to load the next tile. An FP8 tile waits in its registers for a step, and is
widened on its way to shared memory.
"""

from __future__ import annotations

from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.sequences import Head
from fa_numba.algorithm.softmax import online_softmax, start_softmax
from fa_numba.algorithm.tile_ranges import TileRange
from fa_numba.backends.decode import pack_gqa
from fa_numba.backends.decode.mainloop import Attend
from fa_numba.backends.decode.params import Config, Params
from fa_numba.backends.mma.params import Traits
from fa_numba.backends.mma.tile_io import find_pages, has_wrong_page, load_float8_from_pages, load_from_pages
from fa_numba.dsl.numbers import divided, inline, int32
from fa_numba.hardware.constants import WARP_ROWS, WARPGROUP, WARPGROUP_WARPS
from fa_numba.hardware.cp_async import wait_for_own_copies
from fa_numba.hardware.elements import Element
from fa_numba.hardware.named_barriers import NamedBarrier
from fa_numba.hardware.reduction_buffer import ReductionBuffer
from fa_numba.hardware.smem import buffers
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.wgmma import hold, matmul


def build(traits: Traits, config: Config, reduction: ReductionBuffer) -> Attend:
    element, block_n, width = Element(traits.element, traits.capability), config.keys, reduction.columns
    layout, both = config.shared_memory(traits), NamedBarrier(1, 2 * WARPGROUP)
    q_smem, k_smem, weights_smem = buffers(element, layout, "q", "k", "weights")
    factors, held = ReductionBuffer(0, layout.regions["factors"].start), config.held
    is_float8 = traits.kv_element != traits.element

    @inline
    def load_and_sum(params: Params, head: Head, first_row: int, split: TileRange, warp: int) -> bool:
        group, o, is_wrong = params.schedule.group, zeros(WARP_ROWS, width), False
        keys, column = Tokens(head.keys, divided(head.number, group)[0]), int32(split.first * block_n)
        stop = min(int32(column + split.steps * block_n), head.keys.length)
        in_use = max(head.window.lowest, int32(0)), int32(head.keys.length - 1)
        pages = find_pages(params.k, keys, column, in_use, block_n, WARPGROUP)
        pack_gqa.load_q(q_smem.stage(), params.q, pack_gqa.packed_rows(head, group, first_row), WARPGROUP)
        if is_float8:
            loaded = load_float8_from_pages(k_smem.stage(), params.k, keys, column, stop, pages, WARPGROUP)
        for step in range(split.steps + 1):  # the first step only loads
            k, next_column = k_smem.stage(step & 1), int32(column + block_n)
            next_pages = find_pages(params.k, keys, next_column, in_use, block_n, WARPGROUP)
            if is_float8:
                loaded.widen_into(k)
                loaded = load_float8_from_pages(k, params.k, keys, next_column, stop, next_pages, WARPGROUP)
            elif column < stop:
                load_from_pages(k, params.k, keys, column, stop, pages, WARPGROUP)
            is_wrong |= (column < stop) & has_wrong_page(params.k, pages)
            if step > 0:
                both.sync()  # the weights are there
                alpha, weights = factors.vectors(warp)[0], weights_smem.stage().warp_rows().read()
                if (alpha < 1).any():
                    o = o * alpha
                o = matmul(weights, k_smem.stage(~step & 1).column_block(0, width), plus=o).wait()
            wait_for_own_copies()
            both.sync()  # the next tile has come, and both are done with this one
            pages, column = next_pages, next_column
        both.sync()  # Q has been read, even with no steps
        reduction.put_tile(2 * warp, times_v_scale(o, params.shape.cache, keys.head))
        return is_wrong

    @inline
    def score_and_sum(params: Params, head: Head, first_row: int, split: TileRange, warp: int) -> None:
        rows = pack_gqa.packed_rows(head, params.schedule.group, first_row + WARP_ROWS * warp)
        cache, kv_head = params.shape.cache, divided(head.number, rows.group)[0]
        both.sync()
        q, o = hold(q_smem.stage(), held), zeros(WARP_ROWS, width)
        softmax = start_softmax(o)
        for step in range(split.steps):
            k, column = k_smem.stage(step & 1), int32((split.first + step) * block_n)
            s = pack_gqa.packed_logits(params.mods, rows, column, times_k_scale(matmul(q, k.T).wait(), cache, kv_head))
            softmax, p, alpha, needs_rescale = online_softmax(softmax, s, params.softmax_scale)
            weights = p.rounded(element)
            weights_smem.stage().warp_rows().write(weights)
            factors.put_vectors(warp, alpha, alpha)
            both.sync()
            if needs_rescale:
                o = o * alpha
            o = matmul(weights, k.column_block(1, width), plus=o).wait()
            both.sync()
        both.sync()
        for half in range(2):
            reduction.put_vectors(2 * warp + half, softmax.row_max, softmax.row_sum)
        reduction.put_tile(2 * warp + 1, times_v_scale(o, cache, kv_head))

    @inline
    def attend(params: Params, head: Head, first_row: int, split: TileRange, warp: int) -> bool:
        """As in `mainloop`. The reduction buffer is in the order of `share_of`."""
        if warp < WARPGROUP_WARPS:
            return load_and_sum(params, head, first_row, split, warp)
        score_and_sum(params, head, first_row, split, int32(warp - WARPGROUP_WARPS))
        return False

    return attend
