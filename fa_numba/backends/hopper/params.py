"""The one argument of a Hopper kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.algorithm.params import Array, ProblemShape, Real, ScoreMods, Statistics, TileSchedule

Unused = Any  # None, in a kernel that has no use for the field
RAGGED_ROWS = 2**30  # see `sources.source`


class Source(NamedTuple):
    """An array as the copy engine sees it. A step is 0 along an axis that is broadcast."""

    tensor_map: Any
    head_step: int
    batch_step: int
    ragged: int | None  # RAGGED_ROWS, when tiles must stop at the end of their sequence


class Side(NamedTuple):
    """A kernel multiplies a resident tile by a stream of tiles, on one side or on two."""

    resident: Source | None
    streamed: Source
    result: Source | None  # has the rows of the resident tile
    sharing: int  # jobs' heads for each resident head
    parts: Array | Unused  # unless it is empty, it takes the result in float32: see `gradients`


class Call(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real  # a logit over a score: the scale, unless the score pipeline applies it
    scale: Real
    schedule: TileSchedule
    counter: Array  # hands out jobs of uneven size; if it is empty, they go round the blocks
    sparse_tiles: Array | None
    first: Side
    second: Side
    bias: Source | None  # if it is staged in shared memory
    statistics: Statistics | Unused
    lse: Array | Unused = None  # has no tokens if nobody wants it
    dq_accum: Array | Unused = None
    dq_states: Array | Unused = None  # see `hardware.sums`
    dbias: Array | Unused = None
