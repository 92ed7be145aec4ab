"""Numbers the work tiles of a mixed batch's prompts: the packed sequences that the decoding kernel does not take.

`scheduler` gives every packed sequence a spare tile, and here most of those would be empty. So a warp first counts the
prompts' tiles, which saves a launch. Lane n counts sequences n, n + 32 and so on, and their tiles are numbered in that
order. In any other call there are no counts, and these functions give what `scheduler` gives.
"""

from __future__ import annotations

from typing import Any

from numba import cuda

from fa_numba.algorithm.params import Sequences, TileSchedule
from fa_numba.algorithm.scheduler import WorkTile, position_at, work_tile_at
from fa_numba.algorithm.sequences import seq_info_of
from fa_numba.dsl.numbers import clamp, inline, int32, quotient
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.hardware.constants import WARP
from fa_numba.hardware.lane_table import LaneTable, SharedLaneTable
from fa_numba.hardware.warps import sum_up_to_lane

TileCounts = LaneTable | SharedLaneTable | None  # in one head, the tiles of each lane and the lanes before it


@intrinsic
def count_tiles(seqs: Any, sequences: Any, rows: Any, shared: SharedLaneTable | None) -> TileCounts:
    """Counts the prompts' tiles. A whole warp calls this, and reads the result together unless it is `shared`."""
    if not len(seqs.decoded_up_to.type):
        return None
    counts = sum_up_to_lane(scalar(_tiles_of_lane, seqs, sequences, rows))
    return LaneTable(counts) if shared is None else shared.filled(counts)


@inline
def work_tile_count(schedule: TileSchedule, counts: TileCounts) -> int:
    if counts is None:
        return schedule.work_tiles
    return int32(schedule.heads * _tiles_in_head(schedule, counts))


@inline
def counted_tile_at(
    schedule: TileSchedule, counts: TileCounts, seqs: Sequences, sequences: int, number: int, rows: int
) -> WorkTile:
    """The work tile with this number. From `work_tile_count` on, that is a tile past its sequence's end."""
    if counts is None:
        return work_tile_at(schedule, seqs, sequences, number, rows)
    tiles = _tiles_in_head(schedule, counts)
    if number >= int32(schedule.heads * tiles):
        return WorkTile(int32(0), int32(0), seqs.tokens)
    _, head, tile = position_at(schedule, tiles, number)
    sequence, first, lanes = int32(0), int32(0), int32(WARP // 2)
    while lanes:  # a binary search for the lane that counted this tile
        count = counts.at(int32(sequence + lanes - 1))
        if count <= tile:
            sequence, first = int32(sequence + lanes), count
        lanes = int32(lanes >> 1)
    tile = int32(tile - first)
    while sequence < sequences:
        own = _tiles_of(seqs, sequence, rows)
        if tile < own:
            return WorkTile(sequence, head, int32(tile * rows))
        sequence, tile = int32(sequence + WARP), int32(tile - own)
    return WorkTile(int32(0), int32(0), seqs.tokens)


@inline
def _tiles_in_head(schedule: TileSchedule, counts: Any) -> int:
    """One head's tiles, capped at the schedule's: wrong offsets can make sequences overlap, and so have more."""
    return clamp(counts.at(WARP - 1), 0, schedule.tiles)


@inline
def _tiles_of_lane(seqs: Sequences, sequences: int, rows: int) -> int:
    tiles = int32(0)
    for sequence in range(int32(cuda.laneid), sequences, int32(WARP)):
        tiles = int32(tiles + _tiles_of(seqs, sequence, rows))
    return tiles


@inline
def _tiles_of(seqs: Sequences, sequence: int, rows: int) -> int:
    return quotient(seq_info_of(seqs, sequence).length + rows - 1, rows)
