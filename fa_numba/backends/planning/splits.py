"""Splits each mainloop among several work tiles, where the tiles of rows alone would leave multiprocessors idle."""

from __future__ import annotations

import numpy as np

from fa_numba.backends.planning.kernel_params import ceil_div, has_uneven_work
from fa_numba.backends.planning.main_kernel import Division
from fa_numba.problem import MAX_SPLITS, Problem
from fa_numba.runtime.device import Card

# Costs are in columns of a mainloop. 128 columns take about 1.4 µs on an H100, at a head size of 128.
_LEAST_SPLIT, _LEAST_WIDE_SPLIT = 512, 256
_WORK_TILE_COST = 384  # of loading the resident tile and storing a result
_MERGE_COST, _MERGE_COST_A_TILE = 384, 12


def with_splits(
    division: Division, problem: Problem, card: Card, rows: int, *, by_keys: bool = False, resident_blocks: int = 1
) -> Division:
    """The division with the number of splits that should end soonest, for tiles of this many rows."""
    (heads, kv_heads), mainloops, n_rows, columns = division.heads_of(problem), 1, problem.n_q, problem.n_k
    if by_keys:
        heads, mainloops, n_rows, columns = kv_heads, heads // kv_heads, problem.n_k, problem.n_q
    least = _LEAST_SPLIT if max(problem.d, problem.d_v) <= 128 else _LEAST_WIDE_SPLIT
    if columns < 2 * least or not _can_split(problem, division):
        return division
    if problem.cu_seqlens_q is not None:  # the likeliest mixed batch has one prompt, and otherwise single tokens
        n_rows -= problem.sequences - 1
    tiles, blocks = problem.q.shape[0] * heads * ceil_div(n_rows, rows), card.multiprocessors * resident_blocks
    if tiles >= card.multiprocessors * (1 if has_uneven_work(problem) else 2):  # short tiles fill a second wave
        return division
    if problem.left is not None and problem.right is not None:
        columns = min(columns, problem.left + problem.right + rows)
    fewest_waves = ceil_div(tiles, blocks)
    best, least_cost = 1, fewest_waves * (mainloops * columns + _WORK_TILE_COST)
    for more_waves in (0, 1, 2):
        splits = max(1, min((fewest_waves + more_waves) * blocks // tiles, columns // least, MAX_SPLITS))
        cost = ceil_div(tiles * splits, blocks) * (mainloops * columns // splits + _WORK_TILE_COST)
        if (cost := cost + _MERGE_COST + _MERGE_COST_A_TILE * tiles) < least_cost:
            best, least_cost = splits, cost
    return division._replace(splits=best)


def _can_split(problem: Problem, division: Division) -> bool:
    """Whether the mainloops may be split. With `num_splits`, a sequence's result must not depend on the batch."""
    if problem.dtype == np.float64 or (problem.cache and problem.cache.splits):
        return False
    if not problem.cu_seqlens_q:
        return True
    # A packed batch should have a prompt, or the merge has nothing to do. Drafts of equal lengths divide evenly.
    decoded = division.decoded_up_to * problem.sequences
    is_uneven = problem.n_q % problem.sequences > 0
    return bool(problem.cache and decoded and problem.n_q > (decoded // 2 if is_uneven else decoded))
