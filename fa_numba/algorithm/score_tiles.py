"""The score pipeline and its gradient on register tiles, for every tensor-core kernel.

The rules themselves are the scalar functions of `scores` and `dropout`. A piece that is off leaves no code.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fa_numba.algorithm import dropout, score_mods
from fa_numba.algorithm.mainloop import Route, tile_on
from fa_numba.algorithm.params import Array, Real, Scoring
from fa_numba.algorithm.sequences import cuts, visible_columns
from fa_numba.dsl.numbers import LOG2_E, float32, inline, int32, like
from fa_numba.dsl.structs import Record, primitive, scalar
from fa_numba.hardware.atomic_add import add_tile
from fa_numba.hardware.tiles import Flags, Halves, Tile, absolute, apply, exp2

_GENTLE = 0.5
# A minimax fit of tanh(t) / t - 1 in powers of t**2, good to float32 rounding for |t| <= _GENTLE.
_TANH_TERMS = tuple(map(float32, (-0.33333148, 0.13325986, -0.05305288, 0.01725682)))


@dataclass(frozen=True)
class Frame(Record):
    """The shape of a warp's score tiles."""

    by_keys: bool
    rows: int
    columns: int
    adds_pairs: bool = False  # whether the card can, to the bias's gradient

    def positions(self, row: Any, column: Any) -> tuple[Tile, Tile]:
        """The query and the key of each score."""
        numbers = Tile.row_numbers(row, self.rows), Tile.column_numbers(column, self.columns)
        return numbers[::-1] if self.by_keys else numbers


class View(NamedTuple):
    """All that a warp needs to turn its products into logits along one route."""

    scoring: Scoring
    route: Route
    frame: Frame
    row: int  # the warp's first
    slope: Real | None
    stream: dropout.Stream | None


@inline
def view_of(scoring: Scoring, route: Route, frame: Frame, row: int) -> View:
    slope = score_mods.slope_of(scoring.alibi_slopes, route.head, scoring.scale)
    return View(scoring, route, frame, int32(row), slope, dropout.stream_of(scoring.dropout, route.head))


@inline
def logits(view: View, step: int, products: Tile, bias: Halves | None) -> tuple[Tile, Tile]:
    """A step's scores with minus infinity where they are hidden, and the scores as they left the softcap.

    `bias` is given if the kernel has staged it. With no piece on, `scoring.scale` is None and the products pass
    through unscaled.
    """
    column, partly_dead = tile_on(view.route, step)
    capped = capped_tile(products, view.scoring.scale, view.scoring.softcap)
    s = _with_pieces(view, column, capped, bias)
    if partly_dead:
        s = _in_live_blocks(view, column, s)
    overhangs = _hides_spare_rows(view) and view.row + s.rows > view.route.band.rows
    if overhangs or cuts(view.route.band, view.row, s.rows, column, s.columns):
        start, stop = apply(visible_columns, view.route.band, s.numbered_rows(view.row))
        s = s.outside(start, stop, column, -math.inf)
    return s, capped


@primitive
def _hides_spare_rows(view: View) -> bool:
    """A key past the end would add to dQ. Results for a query past the end are dropped, but what padding holds in its
    bias or mask could move its warp's softmax, and so change how the other rows round.
    """
    return view.frame.by_keys or view.scoring.bias is not None or view.scoring.mask is not None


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


@primitive
def _with_pieces(view: View, column: Any, s: Tile, bias: Halves | None) -> Tile:
    scoring, head = view.scoring, view.route.head
    i, j = view.frame.positions(view.row, column)
    if scoring.alibi_slopes is not None:
        s = apply(score_mods.with_alibi, s, view.slope, head.shift, i, j)
    if scoring.bias is not None and bias is not None:
        s = apply(score_mods.biased, s, bias.widened(), scoring.bias.floor)
    elif scoring.bias is not None:
        s = apply(score_mods.with_bias, s, scoring.bias, head, i, j)
    return s if scoring.mask is None else apply(score_mods.masked, s, scoring.mask, head, i, j)


@primitive
def _in_live_blocks(view: View, column: Any, s: Tile) -> Tile:
    if view.scoring.blocks is None:
        return s
    return apply(
        score_mods.in_live_block, s, view.scoring.blocks, view.route.head, *view.frame.positions(view.row, column)
    )


@primitive
def kept_by_dropout(view: View, step: Any) -> Flags | None:
    """This needs no scores, so call it while their matmul runs."""
    if view.scoring.dropout is None:
        return None
    i, j = view.frame.positions(view.row, _column(view, step))
    words = apply(dropout.draw, view.stream, i.without_eights(), j.without_eights())
    return apply(dropout.clears, *words, view.scoring.dropout.threshold, i, j).flags()


@primitive
def dropped(tile: Tile, kept: Flags | None) -> Tile:
    return tile if kept is None else kept.keep(tile)


@primitive
def boosted(tile: Tile, scoring: Scoring) -> Tile:
    """Make up for what dropout removed."""
    return tile if scoring.dropout is None else tile * scoring.dropout.boost


@inline
def probabilities(s: Tile, unit: Real, lse: Tile) -> Tile:
    """The backward pass recomputes P from the LSE, which it holds as an exponent of two."""
    return exp2(s * (unit * like(LOG2_E, unit)) - lse)


@inline
def fine_probabilities(s: Tile, unit: Real, lse: Tile) -> Tile:
    """From the natural LSE. In float32 results, rounding a large one to another base would show."""
    return exp2((s * unit - lse) * like(LOG2_E, unit))


@primitive
def score_gradients(view: View, step: Any, p: Tile, dp: Tile, delta: Tile, capped: Tile, dbias: Array | None) -> Tile:
    """dS = P (dP - D), carried back through the softcap. The bias takes its share on the way."""
    difference = boosted(dp, view.scoring) - delta
    if dbias is not None:
        route, corner = view.route, (view.row, _column(view, step))
        limits = route.rows.span.length, route.columns.span.length
        head, frame = (route.head.sequence, route.head.number), view.frame
        add_tile(dbias, head, p * difference, corner, limits, frame.by_keys, frame.adds_pairs)
    return through_cap(view, p, capped) * difference


@primitive
def through_cap(view: View, p: Tile, capped: Tile) -> Tile:
    softcap = view.scoring.softcap
    return p if softcap is None else apply(score_mods.through_cap, p, capped, softcap)


def _column(view: View, step: Any) -> Any:
    column, _ = scalar(tile_on, view.route, step)
    return column
