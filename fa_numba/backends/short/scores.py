"""A step's logits, and its tile of the bias, which a warp keeps in registers while its steps share it."""

from __future__ import annotations

from fa_numba.algorithm.params import Array
from fa_numba.algorithm.score_mods import element
from fa_numba.algorithm.score_tiles import SavedScores, ScoreContext, inside_window, modified_scores
from fa_numba.algorithm.sequences import Head, cuts
from fa_numba.dsl.numbers import inline, widened
from fa_numba.hardware.tiles import Fragment, Tile, apply


@inline
def load_bias(context: ScoreContext) -> Tile:
    i, j = context.layout.positions(context.row, 0)
    return apply(_widened_element, context.mods.bias.values, context.loop.head, i, j)  # type: ignore[union-attr]


@inline
def _widened_element(array: Array, head: Head, i: int, j: int) -> float:
    return widened(element(array, head, i, j))


@inline
def logits(context: ScoreContext, products: Tile, bias: Fragment | None) -> tuple[Tile, SavedScores]:
    """Like `score_tiles.logits`, but the masks always apply, and queries past the sequence's end see nothing."""
    head, layout, row = context.loop.head, context.layout, context.row
    (i, j), corners = layout.positions(row, 0), layout.corners(row, 0)
    s, saved = modified_scores(context.mods, head, head.number, i, j, corners, products, True, bias)
    if row + s.rows > head.window.rows or cuts(head.window, row, s.rows, 0, s.columns):
        s = inside_window(s, head.window, i, 0)
    return s, saved
