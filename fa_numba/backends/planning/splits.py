"""Splits each mainloop among several work tiles, where the tiles of rows alone would leave multiprocessors idle."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fa_numba.backends.planning.kernel_params import ceil_div, has_uneven_work
from fa_numba.problem import MAX_SPLITS, Problem
from fa_numba.runtime.device import Card

# Costs are in columns of a mainloop. 128 columns take about 1.4 µs on an H100, at a head size of 128.
_LEAST_SPLIT, _LEAST_WIDE_SPLIT = 512, 256
_WORK_TILE_COST = 384  # of loading the resident tile and storing a result
_MERGE_COST, _MERGE_COST_A_TILE = 384, 12


def with_splits(problem: Problem, card: Card, rows: int, *, by_keys: bool = False, resident_blocks: int = 1) -> Problem:
    """The problem with the number of splits that should end soonest, for tiles of so many rows."""
    heads, mainloops, n_rows, columns = problem.heads, 1, problem.n_q, problem.n_k
    if by_keys:
        heads, mainloops, n_rows, columns = problem.kv_heads, heads // problem.kv_heads, problem.n_k, problem.n_q
    least = _LEAST_SPLIT if max(problem.d, problem.d_v) <= 128 else _LEAST_WIDE_SPLIT
    if columns < 2 * least or not _can_split(problem):
        return problem
    if problem.cu_seqlens_q is not None:  # the likeliest mixed batch has one prompt, and otherwise single tokens
        n_rows -= problem.sequences - 1
    tiles, blocks = problem.q.shape[0] * heads * ceil_div(n_rows, rows), card.multiprocessors * resident_blocks
    if tiles >= card.multiprocessors * (1 if has_uneven_work(problem) else 2):  # short tiles fill a second wave
        return problem
    if problem.left is not None and problem.right is not None:
        columns = min(columns, problem.left + problem.right + rows)
    fewest_waves = ceil_div(tiles, blocks)
    best, least_cost = 1, fewest_waves * (mainloops * columns + _WORK_TILE_COST)
    for more_waves in (0, 1, 2):
        splits = max(1, min((fewest_waves + more_waves) * blocks // tiles, columns // least, MAX_SPLITS))
        cost = ceil_div(tiles * splits, blocks) * (mainloops * columns // splits + _WORK_TILE_COST)
        if (cost := cost + _MERGE_COST + _MERGE_COST_A_TILE * tiles) < least_cost:
            best, least_cost = splits, cost
    return replace(problem, splits=best)


def _can_split(problem: Problem) -> bool:
    """Whether the mainloops may be split.

    A sparse mask's lists of tiles cannot be. With `num_splits`, a sequence's result must not depend on the batch.
    """
    if problem.dtype == np.float64 or (problem.cache and problem.cache.splits):
        return False
    if problem.cu_seqlens_q is not None and not _surely_has_a_prompt(problem):  # the merge might have nothing to do
        return False
    return all(option is None for option in (problem.block_mask, problem.mask_mod, problem.mask, problem.bias))


def _surely_has_a_prompt(problem: Problem) -> bool:
    """Whether a packed batch on a KV cache has more queries than the decoding kernel could take."""
    return problem.cache is not None and problem.n_q > problem.skipped * problem.sequences > 0
