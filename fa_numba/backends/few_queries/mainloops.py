"""The decoding kernel's two loops over a split's keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.mainloop import Mainloop, tile_on
from fa_numba.algorithm.params import HIDDEN
from fa_numba.algorithm.score_tiles import ScoreLayout, Step
from fa_numba.algorithm.softmax import online_softmax, start_softmax
from fa_numba.algorithm.tile_io import (
    column_at,
    find_pages,
    has_wrong_page,
    keys_in_use,
    load_float8_from_pages,
    load_from_pages,
)
from fa_numba.backends.few_queries import pack_gqa
from fa_numba.backends.few_queries.pack_gqa import PackedRows
from fa_numba.backends.few_queries.params import Config, Params
from fa_numba.backends.planning.mma_traits import Traits
from fa_numba.dsl.numbers import inline, int32, quotient
from fa_numba.hardware import mma, wgmma
from fa_numba.hardware.constants import WARP, WARP_ROWS, WARPGROUP, WARPGROUP_ROWS, WARPGROUP_WARPS
from fa_numba.hardware.cp_async import commit_group, wait_for_groups, wait_for_own_copies
from fa_numba.hardware.elements import Element
from fa_numba.hardware.named_barriers import NamedBarrier
from fa_numba.hardware.reduction_buffer import AllReduce, ReductionBuffer
from fa_numba.hardware.smem import buffers
from fa_numba.hardware.tiles import Tile, zeros

Attend = Callable[[Params, Mainloop, int, int], bool]


@inline
def warp_coordinates(warp: int, slices: int, key_warps: int) -> tuple[int, int, int]:
    """Which of the rows, the features and the keys a warp has."""
    row_warp, run = quotient(warp, slices * key_warps), quotient(warp, key_warps)
    return row_warp, int32(run - row_warp * slices), int32(warp - run * key_warps)


@inline
def _step_of(params: Params, loop: Mainloop, number: int, rows: PackedRows, layout: ScoreLayout, ahead: int) -> Step:
    """A warp's part of a step, which starts this many keys `ahead` in the tile."""
    column, state = tile_on(loop, number)
    return pack_gqa.packed_step(params.mods, rows, layout, int32(column + ahead), state & HIDDEN != 0)


class Scoring(NamedTuple):
    """How a step's products become logits. `step_of` starts the loads, before the matmul that `logits` follows."""

    step_of: Callable[..., Any]
    logits: Callable[..., Tile]


CONSECUTIVE_KEYS = Scoring(_step_of, pack_gqa.packed_logits)


def mainloop_for(traits: Traits, config: Config, scoring: Scoring = CONSECUTIVE_KEYS) -> Attend:
    return (with_scorer if config.has_scorer else by_warps)(traits, config, reduction_of(traits, config), *scoring)


def reduction_of(traits: Traits, config: Config) -> ReductionBuffer:
    return ReductionBuffer(traits.head_dims.d_v // config.slices)


def by_warps(traits: Traits, config: Config, reduction: ReductionBuffer, step_of: Any, logits: Any) -> Attend:
    """Streams K and V through shared memory, several stages ahead. Warps divide a tile's keys, and keep a softmax each.

    Where the output is too wide for one warp, as in latent attention, the warps divide the features instead. Each
    computes its slice's part of the scores, they add those up, and each keeps its slice of the output.
    """
    element, kv_element = (Element(name, traits.capability) for name in (traits.element, traits.kv_element))
    _, block_n, key_warps, stages, _, slices, is_latent, *_ = config
    depth, width = (size // slices for size in traits.head_dims)
    threads, warp_keys, lead, pending = WARP * config.warps, block_n // key_warps, stages - 1, stages - 2
    layout, score_layout = config.shared_memory(traits), ScoreLayout(False, WARP_ROWS, warp_keys)
    (q_smem,), over_slices = buffers(element, layout, "q"), AllReduce(layout.regions["scores"].start, slices)
    k_smem, v_smem = buffers(kv_element, layout, "k", "k" if is_latent else "v")
    uses_wgmma = config.uses_wgmma
    matmul, q_rows = (wgmma.warpgroup_matmul, WARPGROUP_ROWS) if uses_wgmma else (mma.matmul, WARP_ROWS)

    @inline
    def attend(params: Params, loop: Mainloop, first_row: int, warp: int) -> bool:
        """Leaves this warp's softmax and unnormalised output in the reduction buffer. True if it met a wrong page."""
        group, cache, head, keys = params.schedule.group, params.shape.cache, loop.head, loop.columns
        row_warp, own_slice, key_warp = warp_coordinates(warp, slices, key_warps)
        rows = pack_gqa.packed_rows(head, group, first_row + WARP_ROWS * row_warp)
        column, stop, in_use = column_at(loop, 0), head.keys.length, keys_in_use(head)
        pages = find_pages(params.k, keys, column, in_use, block_n, threads)
        pack_gqa.load_q(q_smem.stage(), params.q, pack_gqa.packed_rows(head, group, first_row), threads).add_to_group()
        q = q_smem.stage().row_block(quotient(row_warp, q_rows // WARP_ROWS), q_rows).column_block(own_slice, depth)
        o = zeros(WARP_ROWS, width)
        softmax, stage, is_wrong = start_softmax(o), int32(0), False

        for step in range(loop.tile_range.steps + lead):  # the first steps only load
            oldest = int32(0) if stage == lead else int32(stage + 1)
            if step >= lead:  # the oldest tile has come, and all are done with the one before
                wait_for_groups(element, pending, uses_wgmma)
            # A step early, and ahead of this step's copies, since loads return in order.
            next_column = column_at(loop, step + 1)
            next_pages = find_pages(params.k, keys, next_column, in_use, block_n, threads)
            if column < stop:
                new_k = load_from_pages(k_smem.stage(stage), params.k, keys, column, stop, pages, threads)
                if is_latent:
                    new_k.add_to_group()
                else:
                    new_v = load_from_pages(v_smem.stage(stage), params.v, keys, column, stop, pages, threads)
                    (new_k + new_v).add_to_group()
                is_wrong |= has_wrong_page(params.k, pages)
            commit_group(element)
            column, stage = next_column, oldest
            if step >= lead and (uses_wgmma or rows.remaining > 0):
                k = k_smem.stage(stage).row_block(key_warp, warp_keys).column_block(own_slice, depth)
                v = v_smem.stage(stage).row_block(key_warp, warp_keys).column_block(own_slice, width)
                own = step_of(params, loop, step - lead, rows, score_layout, key_warp * warp_keys)
                products = times_k_scale(over_slices.summed(warp, matmul(q, k.T)), cache, keys.head)
                s = logits(params.mods, rows, own, products)
                softmax, weights, alpha, needs_rescale = online_softmax(softmax, s, params.softmax_scale)
                if needs_rescale:
                    o = o * alpha
                o = matmul(weights.rounded(element), v, plus=o)
            pages = next_pages

        wait_for_groups(element, 0)
        reduction.put_vectors(warp, softmax.row_max, softmax.row_sum)
        reduction.put_tile(warp, times_v_scale(mma.ordered(o, kv_element), cache, keys.head))
        return is_wrong

    return attend


def with_scorer(traits: Traits, config: Config, reduction: ReductionBuffer, step_of: Any, logits: Any) -> Attend:
    """For latent attention with many heads, which is bound by arithmetic.

    Two warpgroups share 64 rows, and each keeps half of the output's features. The second computes a tile's weights
    and hands them over. Meanwhile the first starts to load the next tile. An FP8 tile waits in its registers for a
    step, and is widened on its way to shared memory.
    """
    element, block_n, width = Element(traits.element, traits.capability), config.keys, reduction.columns
    layout, both = config.shared_memory(traits), NamedBarrier(1, 2 * WARPGROUP)
    q_smem, k_smem, weights_smem = buffers(element, layout, "q", "k", "weights")
    factors, held = ReductionBuffer(0, layout.regions["factors"].start), config.held
    is_float8, score_layout = traits.kv_element != traits.element, ScoreLayout(False, WARP_ROWS, block_n)

    @inline
    def load_and_sum(params: Params, loop: Mainloop, first_row: int, warp: int) -> bool:
        group, o, is_wrong = params.schedule.group, zeros(WARP_ROWS, width), False
        head, keys = loop.head, loop.columns
        column, stop, in_use = column_at(loop, 0), head.keys.length, keys_in_use(head)
        pages = find_pages(params.k, keys, column, in_use, block_n, WARPGROUP)
        pack_gqa.load_q(q_smem.stage(), params.q, pack_gqa.packed_rows(head, group, first_row), WARPGROUP)
        if is_float8:
            loaded = load_float8_from_pages(k_smem.stage(), params.k, keys, column, stop, pages, WARPGROUP)
        for step in range(loop.tile_range.steps + 1):  # the first step only loads
            k, next_column = k_smem.stage(step & 1), column_at(loop, step + 1)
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
                o = wgmma.matmul(weights, k_smem.stage(~step & 1).column_block(0, width), plus=o).wait()
            wait_for_own_copies()
            both.sync()  # the next tile has come, and both are done with this one
            pages, column = next_pages, next_column
        both.sync()  # Q has been read, even with no steps
        reduction.put_tile(2 * warp, times_v_scale(o, params.shape.cache, keys.head))
        return is_wrong

    @inline
    def score_and_sum(params: Params, loop: Mainloop, first_row: int, warp: int) -> None:
        rows = pack_gqa.packed_rows(loop.head, params.schedule.group, first_row + WARP_ROWS * warp)
        cache, kv_head = params.shape.cache, loop.columns.head
        both.sync()
        q, o = wgmma.hold(q_smem.stage(), held), zeros(WARP_ROWS, width)
        softmax = start_softmax(o)
        for step in range(loop.tile_range.steps):
            k, own = k_smem.stage(step & 1), step_of(params, loop, step, rows, score_layout, 0)
            s = logits(params.mods, rows, own, times_k_scale(wgmma.matmul(q, k.T).wait(), cache, kv_head))
            softmax, p, alpha, needs_rescale = online_softmax(softmax, s, params.softmax_scale)
            weights = p.rounded(element)
            weights_smem.stage().warp_rows().write(weights)
            factors.put_vectors(warp, alpha, alpha)
            both.sync()
            if needs_rescale:
                o = o * alpha
            o = wgmma.matmul(weights, k.column_block(1, width), plus=o).wait()
            both.sync()
        both.sync()
        for half in range(2):
            reduction.put_vectors(2 * warp + half, softmax.row_max, softmax.row_sum)
        reduction.put_tile(2 * warp + 1, times_v_scale(o, cache, kv_head))

    @inline
    def attend(params: Params, loop: Mainloop, first_row: int, warp: int) -> bool:
        """As in `by_warps`. The reduction buffer is in the order of `warp_coordinates`."""
        if warp < WARPGROUP_WARPS:
            return load_and_sum(params, loop, first_row, warp)
        score_and_sum(params, loop, first_row, int32(warp - WARPGROUP_WARPS))
        return False

    return attend
