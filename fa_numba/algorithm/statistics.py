"""Where the backward pass keeps each query's statistics."""

from __future__ import annotations

from fa_numba.algorithm.params import ProblemShape, Real, Statistics
from fa_numba.algorithm.scheduler import first_tile
from fa_numba.algorithm.sequences import Head
from fa_numba.dsl.numbers import inline, int32, uint32


@inline
def first_statistic(statistics: Statistics, shape: ProblemShape, head: Head) -> tuple[int, int, int]:
    """The index of a head's first query in the arrays of `statistics`."""
    tile = first_tile(shape.queries.offsets, head.queries, head.sequence, statistics.query_block)
    return head.queries.batch, head.number, int32(tile * statistics.query_block)


@inline
def statistics_of(statistics: Statistics, shape: ProblemShape, head: Head, i: int) -> tuple[Real, Real]:
    """The LSE and D of query `i`. Past the sequence's end they mean nothing."""
    batch, number, first = first_statistic(statistics, shape, head)
    index = uint32(batch), uint32(number), min(uint32(first + i), uint32(statistics.lse.shape[2] - 1))
    return statistics.lse[index], statistics.delta[index]
