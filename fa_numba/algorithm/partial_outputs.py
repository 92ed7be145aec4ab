"""The epilogue of a forward kernel whose keys are split. `helpers/merge_splits.py` finishes the softmax."""

from __future__ import annotations

from typing import Any

from fa_numba.algorithm.params import Array, ProblemShape, Real
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.score_tiles import ScoreContext, dropout_scaled
from fa_numba.algorithm.softmax import Softmax
from fa_numba.dsl.numbers import divided, inline, int32
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import address_of, extent_of, i32, select
from fa_numba.hardware.elements import FLOAT32
from fa_numba.hardware.gmem import store_rows
from fa_numba.hardware.tiles import Tile


@inline
def store_split(
    partials: Array,
    shape: ProblemShape,
    work: WorkTile,
    context: ScoreContext,
    o: Tile,
    softmax: Softmax,
    scale: Real,
    feature: int | None = None,
) -> None:
    """A warp stores its unnormalised output, or its slice from `feature` on. After it come row_max and row_sum."""
    head, (_, split) = context.loop.head, divided(work.head, shape.splits)
    seq = head.queries
    index = int32(seq.batch * (shape.splits.value + 1) + split)
    o, row_max, row_sum = dropout_scaled(o, context.mods), softmax.row_max * scale, softmax.row_sum.row_sum()
    corner = head.number, seq.start + context.row, index, feature
    _store(partials, corner, seq.start + seq.length, o, row_max, row_sum)


@intrinsic
def _store(partials: Array, corner: Any, rows: Any, o: Tile, row_max: Tile, row_sum: Tile) -> None:
    if not o.is_float64:  # which is never split
        both = Tile(tuple(sum(parts, ()) for parts in zip(o.values, row_max.values, row_sum.values, strict=True)))
        (head, row, index, feature), columns = corner, i32(both.columns)
        if feature is None:
            feature = 0
        else:
            columns = select(extent_of(partials, 3) - feature > both.columns, o.columns, columns)
        store_rows(
            both.rounded(FLOAT32),
            lambda own, ahead: address_of(partials, head, own + ahead + row, index, feature),
            i32(rows) - row,
            columns,
        )
