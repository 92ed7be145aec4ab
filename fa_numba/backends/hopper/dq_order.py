"""When the fused backward kernel can be deterministic, and the order of its work tiles then.

Tiles of keys add to a tile of dQ in turn, from the last to the first. They also start in that order, so a work tile
waits only for one that is under way. Under a causal mask, that one begins at later queries, and so is already ahead.
"""

from __future__ import annotations

from fa_numba.algorithm.params import TileSchedule
from fa_numba.backends.hopper.params import FUSED_KEYS
from fa_numba.backends.planning.kernel_params import ceil_div, in_l2_groups
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

_LEAST_QUERIES = 1024  # a shorter work tile would draw the next one while it still waits, and so hold that up too
_LEAST_WAVES = 4  # the first wave's work tiles start together, and each must fall behind the one before


def is_faster_than_two_passes(problem: Problem, card: Card, queries: int) -> bool:
    """Whether blocks would seldom wait for their turn, with so many `queries` a step."""
    pairs = problem.sequences * problem.kv_heads
    if problem.left is not None or problem.n_q < _LEAST_QUERIES or pairs < _heads_at_once(problem, card, queries):
        return False
    return bool(pairs * ceil_div(problem.n_k, FUSED_KEYS) >= _LEAST_WAVES * card.multiprocessors)


def ordered(schedule: TileSchedule, problem: Problem, card: Card, queries: int) -> TileSchedule:
    """The schedule with the last keys first."""
    heads = _heads_at_once(problem, card, queries)
    return in_l2_groups(schedule._replace(backwards=1, batch_first=0), heads, heads)


def _heads_at_once(problem: Problem, card: Card, queries: int) -> int:
    """How many heads' work tiles must alternate, for those of one head to start at least a step apart."""
    steps = ceil_div(problem.n_q, queries) * (problem.heads // problem.kv_heads)
    return ceil_div(card.multiprocessors, steps)
