"""How results leave a kernel: a consumer rounds them into a stage, and a store warp writes that out by TMA.

Where several work tiles share a tile of rows, each has only a part of its gradient. Parts may cancel or overflow, so
the consumer stores them itself, in float32, and `helpers.add_heads` sums them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Array, Sequences
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.sequences import SeqInfo, seq_info_of
from fa_numba.backends.hopper.params import TmaArray
from fa_numba.backends.hopper.producer import corner_of
from fa_numba.dsl.numbers import inline, int32
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import extent_of, i32
from fa_numba.hardware.constants import WARP_ROWS
from fa_numba.hardware.elements import FLOAT32
from fa_numba.hardware.gmem import rows_from, store_rows
from fa_numba.hardware.pipeline import Stage
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.tma import store_tile


@intrinsic
def write_result(stage: Stage, result: Tile) -> None:
    """A consumer leaves its 64 rows of a result in a stage."""
    _write(stage, result, 0)
    stage.commit_result()


@inline
def write_gradient(
    stage: Stage, gradient: Tile, partials: Array, rows: Sequences, work: WorkTile, warp: int, feature_slice: int = 0
) -> None:
    """`write_result` for a gradient that may be in parts, or for one of the equal slices of its features.

    `warp` counts among the warps that share the work tile's rows.
    """
    if partials.size:
        seq = seq_info_of(rows, work.sequence)
        _store_partial(partials, seq, work.head, int32(work.row + WARP_ROWS * warp), gradient, feature_slice)
    else:
        _write(stage, gradient, feature_slice)
    stage.commit_result()


@intrinsic
def store_result(
    stage: Stage, columns: int, target: TmaArray, tokens: Tokens, row: Any, when: Any, feature: Any = 0
) -> None:
    """A store warp writes a stage's result to the `target`, from a sequence's `row` on, and releases the stage."""
    store_tile(stage.tile_of_width(columns), target.tensor_map, corner_of(target, tokens, row, feature), when)
    stage.release()


@intrinsic
def _write(stage: Stage, result: Tile, feature_slice: Any) -> None:
    tile = stage.tile_of_width(result.columns)
    tile = replace(tile, address=tile.address + i32(feature_slice) * tile.nbytes)
    tile.warp_rows().write(result.rounded(tile.element))


@intrinsic
def _store_partial(partials: Array, seq: SeqInfo, head: int, row: int, gradient: Tile, feature_slice: Any) -> None:
    rows, feature = rows_from(partials, (seq.batch, head, seq.start + row)), i32(feature_slice) * gradient.columns
    columns = extent_of(partials, 3) - feature
    store_rows(gradient.rounded(FLOAT32), lambda *at: rows(*at) + 4 * feature, i32(seq.length - row), columns)
