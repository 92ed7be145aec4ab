"""Which tiles of columns a tile of rows must visit. The others hold nothing visible, and are never loaded."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.params import Array
from fa_numba.algorithm.sequences import Band, Head
from fa_numba.dsl.numbers import inline, int32, quotient, uint32


class Walk(NamedTuple):
    """`first` is the first tile of columns or, with a block mask, the row tile whose list is walked."""

    first: int
    steps: int


@inline
def tiles_in_band(band: Band, row: int, rows: int, columns: int) -> Walk:
    """The tiles, `columns` wide, that the band crosses between `row` and `row + rows`."""
    start = max(int32(row + band.lowest), int32(0))
    stop = min(int32(min(int32(row + rows), band.rows) + band.highest), band.columns)
    first = quotient(start, columns)
    visible = (start < stop) & (int32(row) < band.rows)
    return Walk(first, int32(quotient(stop + columns - 1, columns) - first) if visible else int32(0))


@inline
def walk_of(lists: Array | None, head: Head, band: Band, row: int, rows: int, columns: int) -> Walk:
    """`band` is the head's, or its transpose.

    `lists` exists with a block mask. `lists[sequence, head, row tile]` holds a count, and then that many entries:
    twice a tile's number, plus one if some of its blocks are dead.
    """
    if lists is None:
        return tiles_in_band(band, row, rows, columns)
    tile = quotient(row, rows)
    return Walk(tile, lists[uint32(head.sequence), uint32(head.number), uint32(tile), 0])


@inline
def tile_at(lists: Array | None, head: Head, walk: Walk, step: int, columns: int) -> tuple[int, bool]:
    """The first column of a walk's tile, and whether the block mask hides part of it."""
    if lists is None:
        return int32((walk.first + step) * columns), False
    entry = lists[uint32(head.sequence), uint32(head.number), uint32(walk.first), uint32(step + 1)]
    return int32((entry >> 1) * columns), entry & 1 == 1
