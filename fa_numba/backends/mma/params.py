"""The one argument of a kernel."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.params import Array, ProblemShape, Real, ScoreMods, Statistics, TileSchedule


class ForwardCall(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real  # a logit over a score: the scale, unless the score pipeline applies it
    schedule: TileSchedule
    sparse_tiles: Array | None
    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array  # has no tokens if nobody wants it


class Side(NamedTuple):
    """The backward pass multiplies a resident tile by a stream of tiles, on each of two sides."""

    resident: Array
    streamed: Array
    result: Array  # has the rows of the resident tile; unused if the sweep has no such gradient


class BackwardCall(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real
    schedule: TileSchedule
    sparse_tiles: Array | None
    scale: Real
    first: Side
    second: Side
    statistics: Statistics
    dq_accum: Array | None
    dbias: Array | None
