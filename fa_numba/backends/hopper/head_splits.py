"""Splits a group of query heads among several work tiles of the backward pass, where there are too few for the card.

A work tile of keys otherwise serves the whole group. Partial dK and dV pass through memory in float32.
"""

from __future__ import annotations

from dataclasses import replace

from fa_numba.backends.hopper.params import FUSED_KEYS
from fa_numba.backends.planning.kernel_params import ceil_div, has_uneven_work
from fa_numba.backends.planning.splits import with_splits
from fa_numba.hardware.constants import WARPGROUP_ROWS
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

_WAVES, _UNEVEN_WAVES = 3, 12  # work tiles that a multiprocessor needs, so that all end at about the same time
# Costs are in queries of a mainloop. 32 queries take about 1 µs on Hopper, at a head size of 128.
_WORK_TILE_COST = 96  # of loading K and V, and storing their gradients
_PARTIAL_COST = 256  # of storing a work tile's float32 parts instead, and reading them back
_SUM_COST = 256  # of starting the kernels that add the parts


def with_backward_splits(problem: Problem, card: Card) -> Problem:
    """The problem as the backward pass divides it, by heads and then by queries. Its k and v are only shapes."""
    heads = problem.kv_heads * _head_splits(problem, card)
    k, v = (replace(tensor, shape=(tensor.shape[0], heads, *tensor.shape[2:])) for tensor in (problem.k, problem.v))
    return with_splits(replace(problem, k=k, v=v), card, FUSED_KEYS, by_keys=True)


def _head_splits(problem: Problem, card: Card) -> int:
    """Into how many equal parts to split each group, so that the pass ends soonest."""
    group, is_uneven = problem.heads // problem.kv_heads, has_uneven_work(problem)
    tiles = problem.k.shape[0] * problem.kv_heads * ceil_div(problem.n_k, FUSED_KEYS)
    if group == 1 or tiles >= (_UNEVEN_WAVES if is_uneven else _WAVES) * card.multiprocessors:
        return 1
    queries = problem.n_q
    if problem.cu_seqlens_q is not None:  # a guess at the longest sequence
        queries = min(queries, 2 * queries // problem.sequences)
    if problem.left is not None and problem.right is not None:
        queries = min(queries, problem.left + problem.right + FUSED_KEYS)

    def cost(splits: int) -> int:
        longest = ceil_div(queries, WARPGROUP_ROWS) * WARPGROUP_ROWS * (group // splits)
        each, once = (_WORK_TILE_COST + _PARTIAL_COST, _SUM_COST) if splits > 1 else (_WORK_TILE_COST, 0)
        if not is_uneven:
            return ceil_div(tiles * splits, card.multiprocessors) * (longest + each) + once
        # As under a causal mask, the mean is half the longest. A long work tile that starts late leaves a tail.
        shared_out = tiles * splits * (longest // 2 + each) // card.multiprocessors + longest // 4
        return max(shared_out, longest + each) + once

    return min((splits for splits in range(1, group + 1) if group % splits == 0), key=cost)
