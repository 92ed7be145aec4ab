"""The score pipeline and its gradient on register tiles, for every tensor-core kernel.

The rules themselves are the scalar functions of `scores` and `dropout`. A piece that is off leaves no code.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fa_numba.algorithm import dropout, score_mods
from fa_numba.algorithm.mainloop import Mainloop, tile_on
from fa_numba.algorithm.params import Array, Real, ScoreMods
from fa_numba.algorithm.sequences import cuts, visible_columns
from fa_numba.dsl.numbers import LOG2_E, cast_like, float32, inline, int32
from fa_numba.dsl.structs import Struct, intrinsic, scalar
from fa_numba.hardware.atomic_add import add_tile
from fa_numba.hardware.tiles import Flags, Halves, Tile, absolute, apply, exp2

_GENTLE = 0.5
# A minimax fit of tanh(t) / t - 1 in powers of t**2, good to float32 rounding for |t| <= _GENTLE.
_TANH_TERMS = tuple(map(float32, (-0.33333148, 0.13325986, -0.05305288, 0.01725682)))


@dataclass(frozen=True)
class ScoreLayout(Struct):
    """The shape of a warp's score tiles."""

    by_keys: bool
    rows: int
    columns: int
    adds_pairs: bool = False  # whether the card can, to the bias's gradient

    def positions(self, row: Any, column: Any) -> tuple[Tile, Tile]:
        """The query and the key of each score."""
        numbers = Tile.row_numbers(row, self.rows), Tile.column_numbers(column, self.columns)
        return numbers[::-1] if self.by_keys else numbers


class ScoreContext(NamedTuple):
    """All that a warp needs to turn its products into logits along one route."""

    mods: ScoreMods
    loop: Mainloop
    score_layout: ScoreLayout
    row: int  # the warp's first
    slope: Real | None
    rng: dropout.PhiloxState | None


@inline
def score_context(mods: ScoreMods, loop: Mainloop, score_layout: ScoreLayout, row: int) -> ScoreContext:
    slope = score_mods.slope_of(mods.alibi_slopes, loop.head, mods.scale)
    return ScoreContext(mods, loop, score_layout, int32(row), slope, dropout.philox_state_of(mods.dropout, loop.head))


@inline
def logits(context: ScoreContext, step: int, products: Tile, bias: Halves | None) -> tuple[Tile, Tile]:
    """A step's scores with minus infinity where they are hidden, and the scores as they left the softcap.

    `bias` is given if the kernel has staged it. With no piece on, `scoring.scale` is None and the products pass
    through unscaled.
    """
    column, partly_dead = tile_on(context.loop, step)
    capped = capped_tile(products, context.mods.scale, context.mods.softcap)
    s = _with_pieces(context, column, capped, bias)
    if partly_dead:
        s = _in_live_blocks(context, column, s)
    overhangs = _hides_spare_rows(context) and context.row + s.rows > context.loop.window.rows
    if overhangs or cuts(context.loop.window, context.row, s.rows, column, s.columns):
        start, stop = apply(visible_columns, context.loop.window, s.numbered_rows(context.row))
        s = s.outside(start, stop, column, -math.inf)
    return s, capped


@intrinsic
def _hides_spare_rows(context: ScoreContext) -> bool:
    """A key past the end would add to dQ. Results for a query past the end are dropped, but what padding holds in its
    bias or mask could move its warp's softmax, and so change how the other rows round.
    """
    return context.score_layout.by_keys or context.mods.bias is not None or context.mods.mask is not None


@inline
def capped_tile(products: Tile, scale: Real | None, softcap: Real | None) -> Tile:
    if scale is None:
        return products
    if softcap is None:
        return products * scale
    # The hardware's tanh is too coarse, and the library's is slow. Most scores are far under their cap.
    if products.is_float64 or (absolute(products).lane_max() * abs(scale) > softcap * float32(_GENTLE)).any():
        return apply(score_mods.capped, products * scale, softcap)
    t = products * (scale / softcap)
    u, (c1, c2, c3, c4) = t * t, _TANH_TERMS
    return t * (softcap + u * (softcap * c1 + u * (softcap * c2 + u * (softcap * c3 + u * (softcap * c4)))))


@intrinsic
def _with_pieces(context: ScoreContext, column: Any, s: Tile, bias: Halves | None) -> Tile:
    mods, head = context.mods, context.loop.head
    i, j = context.score_layout.positions(context.row, column)
    if mods.alibi_slopes is not None:
        s = apply(score_mods.with_alibi, s, context.slope, head.shift, i, j)
    if mods.bias is not None and bias is not None:
        s = apply(score_mods.biased, s, bias.widened(), mods.bias.floor)
    elif mods.bias is not None:
        s = apply(score_mods.with_bias, s, mods.bias, head, i, j)
    return s if mods.mask is None else apply(score_mods.masked, s, mods.mask, head, i, j)


@intrinsic
def _in_live_blocks(context: ScoreContext, column: Any, s: Tile) -> Tile:
    if context.mods.blocks is None:
        return s
    return apply(
        score_mods.in_live_block,
        s,
        context.mods.blocks,
        context.loop.head,
        *context.score_layout.positions(context.row, column),
    )


@intrinsic
def kept_by_dropout(context: ScoreContext, step: Any) -> Flags | None:
    """This needs no scores, so call it while their matmul runs."""
    if context.mods.dropout is None:
        return None
    i, j = context.score_layout.positions(context.row, _column(context, step))
    words = apply(dropout.draw, context.rng, i.without_eights(), j.without_eights())
    return apply(dropout.clears, *words, context.mods.dropout.threshold, i, j).flags()


@intrinsic
def dropped(tile: Tile, kept: Flags | None) -> Tile:
    return tile if kept is None else kept.keep(tile)


@intrinsic
def dropout_scaled(tile: Tile, mods: ScoreMods) -> Tile:
    """Make up for what dropout removed."""
    return tile if mods.dropout is None else tile * mods.dropout.scale


@inline
def probabilities(s: Tile, softmax_scale: Real, lse: Tile) -> Tile:
    """The backward pass recomputes P from the LSE, which it holds as an exponent of two."""
    return exp2(s * (softmax_scale * cast_like(LOG2_E, softmax_scale)) - lse)


@inline
def fine_probabilities(s: Tile, softmax_scale: Real, lse: Tile) -> Tile:
    """From the natural LSE. In float32 results, rounding a large one to another base would show."""
    return exp2((s * softmax_scale - lse) * cast_like(LOG2_E, softmax_scale))


@intrinsic
def score_gradients(
    context: ScoreContext, step: Any, p: Tile, dp: Tile, delta: Tile, capped: Tile, dbias: Array | None
) -> Tile:
    """dS = P (dP - D), carried back through the softcap. The bias takes its share on the way."""
    difference = dropout_scaled(dp, context.mods) - delta
    if dbias is not None:
        loop, corner = context.loop, (context.row, _column(context, step))
        limits = loop.rows.seq.length, loop.columns.seq.length
        head, score_layout = (loop.head.sequence, loop.head.number), context.score_layout
        add_tile(dbias, head, p * difference, corner, limits, score_layout.by_keys, score_layout.adds_pairs)
    return through_cap(context, p, capped) * difference


@intrinsic
def through_cap(context: ScoreContext, p: Tile, capped: Tile) -> Tile:
    softcap = context.mods.softcap
    return p if softcap is None else apply(score_mods.through_cap, p, capped, softcap)


def _column(context: ScoreContext, step: Any) -> Any:
    column, _ = scalar(tile_on, context.loop, step)
    return column
