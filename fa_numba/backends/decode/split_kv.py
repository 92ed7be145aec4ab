"""Shares the keys out among teams of blocks.

The sequences are laid end to end on a line, each as long as its weight, and each team takes an equal stretch of it.
The weight is a sequence's tiles of keys plus the cost of starting it, so one long sequence among short ones gets many
teams. With a fixed number of splits, that number is every sequence's weight, and a stretch is one split.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import cuda

from fa_numba.algorithm.params import ProblemShape
from fa_numba.algorithm.sequences import Head, head_of
from fa_numba.algorithm.tile_ranges import TileRange, tiles_in_window
from fa_numba.backends.decode.params import Division
from fa_numba.dsl.numbers import clamp, divided, inline, int32, quotient
from fa_numba.hardware.gmem import sum_over_lanes, sum_up_to_lane
from fa_numba.hardware.warps import WARP


class Stretch(NamedTuple):
    begin: int
    length: int
    sequence: int  # no earlier sequence reaches into it
    start: int  # of that sequence


@inline
def is_balanced(division: Division) -> bool:
    return division.splits.value == 0


@inline
def is_served(division: Division, queries: int) -> bool:
    return (queries > 0) & (queries <= division.most_queries)


@inline
def weight_of(division: Division, head: Head, keys: int) -> int:
    if not is_balanced(division):
        return division.splits.value
    steps = tiles_in_window(head.window, 0, head.window.rows, keys).steps
    return int32(steps + division.start_cost) if is_served(division, head.queries.length) else int32(0)


@inline
def stretch_of(shape: ProblemShape, division: Division, team: int, keys: int) -> Stretch:
    """Each warp measures the line for itself, with a run of sequences for each lane. That saves a launch."""
    if not is_balanced(division):
        sequence, split = divided(team, division.splits)
        return Stretch(team, int32(1), sequence, int32(team - split))
    run, own = quotient(shape.sequences + WARP - 1, WARP), int32(0)
    for sequence in range(int32(cuda.laneid * run), min(int32(cuda.laneid * run + run), shape.sequences)):
        own = int32(own + weight_of(division, head_of(shape, sequence, 0), keys))
    end, total = sum_up_to_lane(own), sum_over_lanes(own, WARP)
    length = max(quotient(total + division.teams - 1, division.teams), division.least_share)
    begin = int32(team * length)
    runs, start = int32(end <= begin), own if end <= begin else int32(0)
    return Stretch(begin, length, int32(sum_over_lanes(runs, WARP) * run), sum_over_lanes(start, WARP))


@inline
def piece_of(division: Division, head: Head, keys: int, stretch: Stretch, start: int) -> TileRange:
    """The tiles of keys that lie in a stretch, of the sequence that starts at `start`."""
    tile_range, offset = tiles_in_window(head.window, 0, head.window.rows, keys), int32(stretch.begin - start)
    first, steps = int32(offset - division.start_cost), stretch.length
    if not is_balanced(division):
        steps, _ = divided(tile_range.steps + division.splits.value - 1, division.splits)
        first = int32(offset * steps)
    first, stop = clamp(first, 0, tile_range.steps), clamp(first + steps, 0, tile_range.steps)
    return TileRange(int32(tile_range.first + first), int32(stop - first))


@inline
def crew_of(division: Division, stretch: Stretch, start: int, weight: int) -> tuple[int, int]:
    """The first team that has part of a sequence, and how many do."""
    if not is_balanced(division):
        return start, weight
    first = quotient(start, stretch.length)
    return first, int32(quotient(start + weight - 1, stretch.length) + 1 - first)
