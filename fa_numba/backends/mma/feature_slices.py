"""For a gradient too wide for one warp's registers, neighbouring warps share their rows.

Each of them computes those rows' scores, and sums one slice of the gradient's features.
"""

from __future__ import annotations

from typing import Any

from fa_numba.algorithm.score_tiles import SavedScores, ScoreContext, dropout_scaled, score_gradients, times_slopes
from fa_numba.dsl.numbers import inline
from fa_numba.dsl.structs import intrinsic
from fa_numba.hardware.tiles import Tile


@intrinsic
def share_of_warp(warp: Any, slices: int) -> tuple[Any, Any]:
    """The numbers of a warp's block of rows and of its slice."""
    return (warp // slices, warp % slices) if slices > 1 else (warp, 0)


@inline
def sliced_score_gradients(
    context: ScoreContext, step: int, p: Tile, dp: Tile, delta: Tile, saved: SavedScores, dbias: Any, own_slice: int
) -> Tile:
    """`score_gradients`, where only the first slice's warp adds to the gradients of the bias and of `mod_args`."""
    if own_slice == 0:
        return score_gradients(context, step, p, dp, delta, saved, dbias)
    return times_slopes(context, step, p, saved) * (dropout_scaled(dp, context.mods) - delta)
