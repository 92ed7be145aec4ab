"""Combines a call's masks into the lists of tiles that `tile_ranges` reads. A warp makes one list.

A state has the bit LIVE if some score may take part, and the bit HIDDEN if some score may not.
"""

from __future__ import annotations

from typing import Any

from numba import cuda

from fa_numba.algorithm.params import Array, BlockSparsity, MaskSummaries, ProblemShape, Sequences, TileSchedule
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_mods import element
from fa_numba.algorithm.sequences import Head, head_of, transposed
from fa_numba.algorithm.tile_ranges import tiles_in_window
from fa_numba.backends.helpers.configs import HIDDEN, LIVE, THREADS
from fa_numba.backends.helpers.mask_summaries import mask_mod_state
from fa_numba.backends.helpers.thread_indices import lane, own_warp
from fa_numba.dsl.numbers import inline, int32, quotient, uint32
from fa_numba.hardware.constants import EVERY_LANE, WARP
from fa_numba.hardware.warps import grid_dependency_wait, sum_over_lanes
from fa_numba.runtime.program import Kernel


def build(uses_pdl: bool) -> Kernel:
    @cuda.jit
    def list_tiles(
        sparse_tiles: Array,
        shape: ProblemShape,
        schedule: TileSchedule,
        row_seqs: Sequences,
        tile: tuple[int, int],
        by_keys: int,
        block_mask: BlockSparsity | None,
        mask_states: BlockSparsity | None,
        bias_states: BlockSparsity | None,
        summaries: MaskSummaries | None,
    ) -> None:
        """Lists the live tiles. `tile` is their size in queries and keys."""
        if uses_pdl:
            grid_dependency_wait()
        if own_warp() >= schedule.work_tiles:
            return
        rows, columns = (tile[1], tile[0]) if by_keys else tile
        sequence, number, row = work_tile_at(schedule, row_seqs, shape.sequences, int32(own_warp()), rows)
        head, entries = head_of(shape, sequence, number), sparse_tiles[sequence, number, own_warp() % schedule.tiles]
        tile_range, count = tiles_in_window(transposed(head.window) if by_keys else head.window, row, rows, columns), 0
        room, last_listed, last_live = entries.size - 1, int32(0), int32(0)
        for first_step in range(0, tile_range.steps, WARP):
            own, state = int32(tile_range.first + first_step + lane()), 0
            if first_step + lane() < tile_range.steps:
                i, j = (int32(own * columns), row) if by_keys else (row, int32(own * columns))
                last_i, last_j = min(i + tile[0], head.queries.length) - 1, min(j + tile[1], head.keys.length) - 1
                corners = i, int32(last_i), j, int32(last_j)
                state = mask_mod_state(summaries, shape, head, tile, corners)
                state = _both(state, _state_under(block_mask, head, corners, True, LIVE))
                state = _both(state, _state_under(mask_states, head, corners, False, LIVE | HIDDEN))
                state = _both(state, _state_under(bias_states, head, corners, False, LIVE))
            votes = uint32(cuda.ballot_sync(EVERY_LANE, state & LIVE))
            place = 1 + count + cuda.popc(uint32(votes & (1 << lane()) - 1))
            if state & LIVE and place <= room:
                may_run_on = place == room and own < tile_range.first + tile_range.steps - 1
                entries[place] = 2 * own + (state & HIDDEN != 0 or may_run_on)
                last_listed = own if place == room else last_listed
            if votes:
                last_live = int32(tile_range.first + first_step + WARP - 1 - cuda.clz(votes))
            count += cuda.popc(votes)
        if count > room:
            count = room + last_live - sum_over_lanes(last_listed, WARP)
        if lane() == 0:
            entries[0] = count

    return Kernel(list_tiles, THREADS, uses_pdl=uses_pdl)


@inline
def _both(first: int, second: int) -> int:
    """The state of a tile under two masks."""
    return first & second & LIVE | (first | second) & HIDDEN


@inline
def _state_under(blocks: BlockSparsity | None, head: Head, corners: Any, are_flags: bool, if_unscanned: int) -> int:
    """The state of the blocks that a tile touches. They hold states, or else flags that are true where live."""
    if blocks is None:
        return LIVE
    if not blocks.live.size:
        return if_unscanned
    state = 0
    for i in range(quotient(corners[0], blocks.queries), quotient(corners[1], blocks.queries) + 1):
        for j in range(quotient(corners[2], blocks.keys), quotient(corners[3], blocks.keys) + 1):
            own = element(blocks.live, head, int32(i), int32(j))
            state |= (LIVE if own else HIDDEN) if are_flags else int32(own)
    return state
