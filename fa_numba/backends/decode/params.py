"""The one argument of the decoding kernel and of its merge."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.algorithm.params import Array, Divisor, ProblemShape, Real, ScoreMods


class Division(NamedTuple):
    """How the work is shared out: see `shares`."""

    teams: int
    kv_heads: int  # a team has a block for each of these and each tile of rows
    row_tiles: int
    group: Divisor  # rows for each query
    most_queries: int  # a sequence with more is left to a prefill kernel
    splits: Divisor  # of each sequence, or 0 to balance the teams by the sequences' lengths
    start_cost: int  # in tiles of keys, like the next
    least_share: int


class DecodingCall(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real  # a logit over a score
    division: Division
    q: Array
    k: Any  # an array, or `Paged`
    v: Any
    out: Array
    lse: Array  # has no tokens if nobody wants it
    parts: Array  # (head, query, sequence + team, feature): an unnormalised output, then its reference and its total
    crews: Array  # (sequence, 2): the first of the teams that share a sequence, and their number, when balanced
