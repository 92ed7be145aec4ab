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
from fa_numba.backends.few_queries.params import HELD_COLUMNS, Config, Params
from fa_numba.backends.planning.mma_traits import Traits
from fa_numba.dsl.numbers import inline, int32, quotient
from fa_numba.dsl.structs import intrinsic
from fa_numba.hardware import mma, wgmma
from fa_numba.hardware.constants import ATOM_COLUMNS, WARP, WARP_ROWS, WARPGROUP, WARPGROUP_ROWS, WARPGROUP_WARPS
from fa_numba.hardware.cp_async import commit_group, wait_for_groups, wait_for_own_copies
from fa_numba.hardware.elements import Element
from fa_numba.hardware.named_barriers import NamedBarrier
from fa_numba.hardware.reduction_buffer import AllReduce, ReductionBuffer
from fa_numba.hardware.smem import SharedTile, buffers
from fa_numba.hardware.tiles import Tile, zeros
from fa_numba.hardware.widening_loads import widen_own_rows

Attend = Callable[[Params, Mainloop, int, int], bool]
_SCORER_FEATURES = 128  # of the output. They and Q fill the scorer's registers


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

    Two warpgroups share 64 rows. The scorer keeps Q and the output's last features in its registers, and leaves each
    tile's weights beside that tile's values. The other loads the next tile, and keeps the rest of the output. The
    previous tile's weights are multiplied during the scorer's softmax.

    Each of the loader's steps has two barriers. The first comes once the scorer has started its matmul, and the second
    once the new tile and the new weights are there. Q is held by the end of step 0, and so before step 2 overwrites it.
    """
    element, block_n, (d, d_v) = Element(traits.element, traits.capability), config.keys, traits.head_dims
    layout, stages, width = config.shared_memory(traits), config.stages, d_v - _SCORER_FEATURES
    (q_smem, k_smem), both = buffers(element, layout, "q", "k"), NamedBarrier(1, 2 * WARPGROUP)
    factors, scorers = ReductionBuffer(0, layout.regions["factors"].start), NamedBarrier(2, WARPGROUP)
    is_float8, score_layout = traits.kv_element != traits.element, ScoreLayout(False, WARP_ROWS, block_n)
    half_width = width // 2
    load_k = load_float8_from_pages if is_float8 else load_from_pages
    atoms, slice_atoms = d_v // ATOM_COLUMNS, reduction.columns // ATOM_COLUMNS

    @inline
    def keys_at(step: int) -> SharedTile:
        return k_smem.stage(step - stages * quotient(step, stages)).column_block(0, d)

    @inline
    def weights_at(step: int) -> SharedTile:
        return keys_at(step).column_block(atoms, block_n)

    @inline
    def receive(step: int, is_loaded: bool) -> None:
        if is_float8:  # noqa: SIM102 - Numba drops only a branch on a constant
            if is_loaded:
                widen_own_rows(keys_at(step), WARPGROUP)
        wait_for_own_copies()

    @intrinsic
    def put_output(warp: Any, o: Tile, first_feature: int) -> None:
        for atom in range(o.columns // ATOM_COLUMNS):
            own_slice, place = divmod(first_feature // ATOM_COLUMNS + atom, slice_atoms)
            reduction.put_tile(2 * warp + own_slice, o.column_block(atom, ATOM_COLUMNS), place * ATOM_COLUMNS)

    @inline
    def load_and_sum(params: Params, loop: Mainloop, first_row: int, warp: int) -> bool:
        group, is_wrong, head, keys = params.schedule.group, False, loop.head, loop.columns
        column, stop, in_use = column_at(loop, 0), head.keys.length, keys_in_use(head)
        pages = find_pages(params.k, keys, column, in_use, block_n, WARPGROUP)
        pack_gqa.load_q(q_smem.stage(), params.q, pack_gqa.packed_rows(head, group, first_row), WARPGROUP)
        left, right = zeros(WARP_ROWS, half_width), zeros(WARP_ROWS, half_width)
        for step in range(loop.tile_range.steps + 2):  # each tile is loaded, then scored, and then summed
            is_loaded = column < stop
            if is_loaded:
                load_k(keys_at(step), params.k, keys, column, stop, pages, WARPGROUP)
                is_wrong |= has_wrong_page(params.k, pages)
            column = column_at(loop, step + 1)
            pages = find_pages(params.k, keys, column, in_use, block_n, WARPGROUP)
            if step < 2:
                receive(step, is_loaded)
                both.sync()
            else:
                alpha, weights, v = factors.vectors(warp)[0], weights_at(step - 2), keys_at(step - 2)
                if (alpha < 1).any():
                    left, right = left * alpha, right * alpha
                both.sync()  # the scorer's matmuls are ahead of these
                first = wgmma.matmul(weights, v.column_block(0, half_width), plus=left)
                second = wgmma.matmul(weights, v.column_block(1, half_width), plus=right)
                receive(step, is_loaded)
                left, right = first.wait(1), second.wait()
            both.sync()
        put_output(warp, times_v_scale(left, params.shape.cache, keys.head), 0)
        put_output(warp, times_v_scale(right, params.shape.cache, keys.head), half_width)
        return is_wrong

    @inline
    def score_and_sum(params: Params, loop: Mainloop, first_row: int, warp: int) -> None:
        rows = pack_gqa.packed_rows(loop.head, params.schedule.group, first_row + WARP_ROWS * warp)
        cache, kv_head = params.shape.cache, loop.columns.head
        both.sync()
        q, o = wgmma.hold(q_smem.stage(), HELD_COLUMNS), zeros(WARP_ROWS, _SCORER_FEATURES)
        softmax = start_softmax(o)
        for step in range(loop.tile_range.steps):
            both.sync()  # this tile has come
            k, own = keys_at(step), step_of(params, loop, step, rows, score_layout, 0)
            product = wgmma.matmul(q, k.T)
            both.sync()
            s = logits(params.mods, rows, own, times_k_scale(product.wait(), cache, kv_head))
            softmax, p, alpha, needs_rescale = online_softmax(softmax, s, params.softmax_scale)
            weights = p.rounded(element)
            scorers.sync()  # the weights may replace the last features of the keys
            weights_at(step).warp_rows().write(weights)
            factors.put_vectors(warp, alpha, alpha)
            if needs_rescale:
                o = o * alpha
            o = wgmma.matmul(weights, k.column_block(width // _SCORER_FEATURES, _SCORER_FEATURES), plus=o).wait()
            wait_for_own_copies()
        for _ in range(3):  # the rest of the loader's barriers, as it sums the last tile
            both.sync()
        for own_slice in range(2):
            reduction.put_vectors(2 * warp + own_slice, softmax.row_max, softmax.row_sum)
        put_output(warp, times_v_scale(o, cache, kv_head), width)

    @inline
    def attend(params: Params, loop: Mainloop, first_row: int, warp: int) -> bool:
        """As in `by_warps`. The reduction buffer is in the order of `warp_coordinates`."""
        if warp < WARPGROUP_WARPS:
            return load_and_sum(params, loop, first_row, warp)
        score_and_sum(params, loop, first_row, int32(warp - WARPGROUP_WARPS))
        return False

    return attend
